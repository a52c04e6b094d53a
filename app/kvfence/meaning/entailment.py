"""A model that reads two texts together, and says whether one follows from the other."""

from dataclasses import dataclass

import orjson

from kvfence.errors import ConfigError
from kvfence.meaning.deberta import MAX_TOKENS, Deberta, is_deberta_v3
from kvfence.meaning.runtime import first_file, loading
from kvfence.upstream.tokenizer import Tokenizer

_KIND = "a DeBERTa-v3 model for natural language inference"
_LABELS = ("entailment", "contradiction")
# A probability, chosen on benchmarks/data/development_pairs.csv with the default model.
_SURE = 0.7


@dataclass(frozen=True, slots=True)
class Odds:
    entailment: float
    contradiction: float


class EntailmentModel:
    """Blocking and thread-safe. It keeps nothing of one pair for the next."""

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
        """A rare word is read in pieces, and so resembles any word with the same pieces."""
        return len(self._tokenizer.ids(word, special=False)) == 1

    def are_equivalent(self, one: str, other: str) -> bool:
        """Each follows from the other, by the mean of both readings. Texts too long to be read together are not."""
        forth = self.read(one, other)
        if forth is None or (forth.entailment + 1) / 2 < _SURE:  # no second reading could make up for it
            return False
        back = self.read(other, one)
        return back is not None and (forth.entailment + back.entailment) / 2 >= _SURE

    def conflict(self, one: str, other: str) -> bool:
        """Either rules the other out. Texts too long to be read together may."""
        return any(
            not (odds := self.read(*pair)) or odds.contradiction >= _SURE for pair in ((one, other), (other, one))
        )

    def read(self, premise: str, hypothesis: str) -> Odds | None:
        """None for more than the model reads."""
        ids = self._tokenizer.ids(premise) + self._tokenizer.ids(hypothesis)[1:]  # [CLS] premise [SEP] hypothesis [SEP]
        if len(ids) > MAX_TOKENS:
            return None
        return Odds(*self._network.probabilities(ids)[self._places].tolist())
