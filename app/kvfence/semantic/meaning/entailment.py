"""A model that reads two texts together, and says whether one follows from the other."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from kvfence.errors import ConfigError
from kvfence.semantic.meaning.deberta import MAX_TOKENS, Deberta, is_deberta_v3
from kvfence.semantic.meaning.runtime import first_file, loading
from kvfence.upstream.tokenizer import Tokenizer

_KIND = "a DeBERTa-v3 model for natural language inference"
_LABELS = ("entailment", "contradiction")


class Reading(NamedTuple):
    """Of a premise and a hypothesis."""

    entailment: float
    contradiction: float
    pooled: list[float]
    """The vector that the model's own verdict is read from."""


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
            self.identity = self._network.identity
            self.read([("A model that loads", "may still fail to run.")])

    def knows(self, word: str) -> bool:
        """Returns True if the word is one token. A rare word is split, and so resembles words with the same pieces."""
        return len(self._tokenizer.ids(word, special=False)) == 1

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[Reading] | None:
        """Takes premises and hypotheses. Returns None if a pair is over MAX_TOKENS."""
        # [CLS] premise [SEP] hypothesis [SEP]
        texts = [self._tokenizer.ids(premise) + self._tokenizer.ids(hypothesis)[1:] for premise, hypothesis in pairs]
        if max(map(len, texts)) > MAX_TOKENS:
            return None
        probabilities, pooled = self._network.classify(texts)
        return list(map(Reading, *probabilities[:, self._places].T.tolist(), pooled.tolist()))
