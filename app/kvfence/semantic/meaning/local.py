"""A sentence model in ONNX form, run in this process."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from kvfence.errors import ConfigError
from kvfence.semantic.meaning.runtime import first_file, loading, new_session
from kvfence.upstream.tokenizer import Tokenizer

_KIND = "a sentence model exported to ONNX"
_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
# Sentence models are trained on short texts, and blur longer ones well before their positions run out.
_MAX_TOKENS = 256


class LocalEmbedder:
    """A sentence embedder. Calls block, and are thread-safe."""

    def __init__(self, model: str) -> None:
        with loading(_KIND):
            tokenizer = first_file(model, "tokenizer.json", kind=_KIND)
            weights = first_file(model, *_WEIGHTS, kind=_KIND)
            self._tokenizer, self._session = Tokenizer(tokenizer), new_session(weights)
            self._inputs = [given.name for given in self._session.get_inputs()]
            outputs = [output.name for output in self._session.get_outputs()]
            self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
            self._max_tokens = min(_MAX_TOKENS, _config(model, "tokenizer_config.json").get("model_max_length", 512))
            self._pools_first = bool(_config(model, "1_Pooling/config.json").get("pooling_mode_cls_token"))
            self.identity = hashlib.sha256(_digest(weights) + _digest(tokenizer) + bytes([self._pools_first])).digest()
            self.embed("A model that loads may still fail to run.")

    def embed(self, text: str) -> NDArray[np.float32] | None:
        """Returns a unit vector, or None for overlong text: truncation would match texts that only start alike."""
        ids = np.array([self._tokenizer.ids(text)], dtype=np.int64)
        if ids.size > self._max_tokens:
            return None
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        outputs = self._session.run([self._output], {name: known[name] for name in self._inputs})
        vector = np.asarray(outputs[0][0], np.float32)
        if vector.ndim == 2:  # The model gave a vector for each token.
            vector = vector[0] if self._pools_first else vector.mean(axis=0)
        return vector / (float(vector @ vector) ** 0.5 or 1.0)


def _config(model: str, name: str) -> Any:
    try:
        return orjson.loads(first_file(model, name, kind=_KIND).read_bytes())
    except ConfigError:
        return {}


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
