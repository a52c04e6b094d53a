"""A sentence model in ONNX form, run in this process."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from kvfence.errors import ConfigError
from kvfence.upstream.hub import model_file

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
# Sentence models are trained on short texts, and blur longer ones well before their positions run out.
_MAX_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Reading:
    """Unit vectors for a text, and for each of its words in that context."""

    vector: "NDArray[np.float32]"
    words: "Sequence[NDArray[np.float32]]"
    is_whole: Sequence[bool]
    """The word is one token in the model's vocabulary."""

    def likeness(self, place: int, other: "Reading", other_place: int) -> float:
        return float(self.words[place] @ other.words[other_place])


class LocalEmbedder:
    """Blocking and thread-safe. A ConfigError continues the words "embedder.model"."""

    def __init__(self, model: str) -> None:
        try:
            import onnxruntime
            from tokenizers import Tokenizer

            tokenizer, weights = _first_file(model, "tokenizer.json"), _first_file(model, *_WEIGHTS)
        except ImportError:
            raise ConfigError("needs the semantic extra; run `pip install '.[semantic]'` in the checkout") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer)).compile()
            self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])
            self._inputs = [given.name for given in self._session.get_inputs()]
            outputs = [output.name for output in self._session.get_outputs()]
            self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
            self._token_output = next((out.name for out in self._session.get_outputs() if len(out.shape) == 3), None)
            self._opening = self._ids("a").index(self._ids("a", special=False)[0])  # tokens such as [CLS]
            self._max_tokens = min(_MAX_TOKENS, _config(model, "tokenizer_config.json").get("model_max_length", 512))
            self._pools_first = bool(_config(model, "1_Pooling/config.json").get("pooling_mode_cls_token"))
            self.identity = hashlib.sha256(_digest(weights) + _digest(tokenizer) + bytes([self._pools_first])).digest()
            self.embed("A model that loads may still fail to run.")
        except Exception as error:  # onnxruntime's errors share no other base
            raise ConfigError(
                f"has files that cannot be run as a sentence model ({type(error).__name__}); fetch them again"
            ) from None

    def embed(self, text: str) -> "NDArray[np.float32] | None":
        """A unit vector. None for more than the model reads: cut short, texts with one opening would match."""
        ids = self._ids(text)
        if len(ids) > self._max_tokens:
            return None
        output = self._run(ids, self._output)
        return self._pooled(output) if output.ndim == 2 else _unit(output)

    def read(self, words: Sequence[str]) -> Reading | None:
        """One run of the model. None for more than it reads, or if it gives no vector for each token."""
        ids = self._ids(" ".join(words))
        if len(ids) > self._max_tokens or not self._token_output:
            return None
        # The tokenizer gives no offsets, so each word's tokens are counted, with the space that some models include.
        sizes = [len(self._ids(f" {word}" if place else word, special=False)) for place, word in enumerate(words)]
        tokens = self._run(ids, self._token_output)
        inner = tokens[self._opening :]
        spans = [inner[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
        vectors = [_unit(span.sum(axis=0)) for span in spans]
        return Reading(self._pooled(tokens), vectors, [size == 1 for size in sizes])

    def _ids(self, text: str, *, special: bool = True) -> list[int]:
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(text, add_special_tokens=special, padding=None, truncation=None).ids)

    def _run(self, tokens: list[int], output: str) -> "NDArray[np.float32]":
        import numpy as np

        ids = np.array([tokens], dtype=np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return np.asarray(self._session.run([output], {name: known[name] for name in self._inputs})[0][0], np.float32)

    def _pooled(self, tokens: "NDArray[np.float32]") -> "NDArray[np.float32]":
        return _unit(tokens[0] if self._pools_first else tokens.mean(axis=0))


def _unit(vector: "NDArray[np.float32]") -> "NDArray[np.float32]":
    """A word that the tokenizer drops has a zero vector, which is like nothing."""
    return vector / (float(vector @ vector) ** 0.5 or 1.0)


def _first_file(model: str, *names: str) -> Path:
    # Some mirrors of the hub refuse a file that does not exist, so a refusal counts only if every name fails.
    refusal = None
    for name in names:
        try:
            if path := model_file(model, name):
                return path
        except ConfigError as error:
            refusal = error
    raise refusal or ConfigError(f"has no {' or '.join(names)}; name a sentence model exported to ONNX")


def _config(model: str, name: str) -> Any:
    try:
        return orjson.loads(_first_file(model, name).read_bytes())
    except ConfigError:
        return {}


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
