"""A model that reads two texts together, and says whether one follows from the other."""

from dataclasses import dataclass

import orjson

from kvfence.errors import ConfigError
from kvfence.semantic.meaning.deberta import MAX_TOKENS, Deberta, is_deberta_v3
from kvfence.semantic.meaning.runtime import first_file, loading
from kvfence.upstream.tokenizer import Tokenizer

_KIND = "a DeBERTa-v3 model for natural language inference"
_LABELS = ("entailment", "contradiction")
# The probability from which the model's verdict counts, tuned for the default model on the development pairs.
_MIN_PROBABILITY = 0.7


@dataclass(frozen=True, slots=True)
class Probabilities:
    entailment: float
    contradiction: float


class EntailmentModel:
    """An NLI model. Calls block, are thread-safe, and keep no state between pairs."""

    def __init__(self, model: str) -> None:
        with loading(_KIND):
            config = orjson.loads(first_file(model, "config.json", kind=_KIND).read_bytes())
            labels = {str(label).lower(): int(place) for place, label in config.get("id2label", {}).items()}
            if not is_deberta_v3(config) or not labels.keys() >= set(_LABELS):
                raise ConfigError(f"is not {_KIND}, with the labels {' and '.join(_LABELS)}")
            self._places = [labels[label] for label in _LABELS]
            self._tokenizer = Tokenizer(first_file(model, "tokenizer.json", kind=_KIND))
            self._network = Deberta(config, first_file(model, "model.safetensors", kind=_KIND))
            self.read("A model that loads", "may still fail to run.")

    def knows(self, word: str) -> bool:
        """Returns True if the word is one token. A rare word is split, and so resembles words with the same pieces."""
        return len(self._tokenizer.ids(word, special=False)) == 1

    def are_equivalent(self, one: str, other: str) -> bool:
        """Returns True if the mean entailment of both directions is high enough. Overlong pairs give False."""
        forward = self.read(one, other)
        # The reverse reading is skipped if even a perfect score would leave the mean too low.
        if forward is None or (forward.entailment + 1) / 2 < _MIN_PROBABILITY:
            return False
        back = self.read(other, one)
        return back is not None and (forward.entailment + back.entailment) / 2 >= _MIN_PROBABILITY

    def conflict(self, one: str, other: str) -> bool:
        """Returns True if either text contradicts the other, or if the pair is too long for the model."""
        return any(
            not (odds := self.read(*pair)) or odds.contradiction >= _MIN_PROBABILITY
            for pair in ((one, other), (other, one))
        )

    def read(self, premise: str, hypothesis: str) -> Probabilities | None:
        """Returns None if the pair is over MAX_TOKENS."""
        ids = self._tokenizer.ids(premise) + self._tokenizer.ids(hypothesis)[1:]  # [CLS] premise [SEP] hypothesis [SEP]
        if len(ids) > MAX_TOKENS:
            return None
        return Probabilities(*self._network.probabilities(ids)[self._places].tolist())
