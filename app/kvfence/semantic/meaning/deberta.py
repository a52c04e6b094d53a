"""A DeBERTa-v3 classifier, run by ONNX Runtime from the checkpoint as it is published, with no export and no torch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto
from onnx.parser import parse_model
from safetensors import safe_open

from kvfence.semantic.meaning.runtime import new_session

MAX_TOKENS = 128
"""Up to this distance each relative position has its own vector; longer inputs would need position bucketing."""

_POSITIONS = "deberta.encoder.rel_embeddings.weight"
_ROWS_PER_READ = 4096

# A quoted name with dots is a tensor of the checkpoint. `distance` holds, for each two tokens, a row of `positions`.
# Several texts lie end to end, and `apart` keeps the tokens of one from attending to another's.
_MODEL = Template("""
<ir_version: 10, opset_import: ["": 20, "block": 1]>
classifier (float[N, W] words, int64[H, N, N] distance, float[N, N] apart, int64[B] firsts)
    => (float[B, L] probabilities, float[B, W] active) {
    heads = Constant <value_ints = [0, $heads, -1]> ()
    scale = Constant <value_float = $scale> ()
    x0 = block.Norm(words, "deberta.embeddings.LayerNorm.weight", "deberta.embeddings.LayerNorm.bias")
    positions = block.Norm("$positions", "deberta.encoder.LayerNorm.weight", "deberta.encoder.LayerNorm.bias")
    $layers
    opening = Gather(x$depth, firsts)
    pooled = block.Linear(opening, "pooler.dense.weight", "pooler.dense.bias")
    active = Gelu(pooled)
    logits = block.Linear(active, "classifier.weight", "classifier.bias")
    probabilities = Softmax(logits)
}

<domain: "block", opset_import: ["": 20]>
Linear (x, weight, bias) => (y) { y = Gemm <transB = 1> (x, weight, bias) }

<domain: "block", opset_import: ["": 20]>
Norm (x, weight, bias) => (y) { y = LayerNormalization <epsilon = $epsilon> (x, weight, bias) }

<domain: "block", opset_import: ["": 20]>
Heads (x, weight, bias, heads) => (y) {
    flat = Gemm <transB = 1> (x, weight, bias)
    split = Reshape(flat, heads)
    y = Transpose <perm = [1, 0, 2]> (split)
}

<domain: "block", opset_import: ["": 20]>
Dots (rows, columns) => (y) {
    turned = Transpose <perm = [0, 2, 1]> (columns)
    y = MatMul(rows, turned)
}

<domain: "block", opset_import: ["": 20, "block": 1]>
Attend (x, positions, distance, apart, heads, scale, wq, bq, wk, bk, wv, bv) => (y) {
    query = block.Heads(x, wq, bq, heads)
    key = block.Heads(x, wk, bk, heads)
    value = block.Heads(x, wv, bv, heads)
    position_query = block.Heads(positions, wq, bq, heads)
    position_key = block.Heads(positions, wk, bk, heads)
    content = block.Dots(query, key)
    to_every_position = block.Dots(query, position_key)
    from_every_position = block.Dots(position_query, key)
    to_position = GatherElements <axis = 2> (to_every_position, distance)
    from_position = GatherElements <axis = 1> (from_every_position, distance)
    scores = Sum(content, to_position, from_position, apart)
    scaled = Mul(scores, scale)
    attention = Softmax(scaled)
    mixed = MatMul(attention, value)
    by_token = Transpose <perm = [1, 0, 2]> (mixed)
    y = Flatten(by_token)
}

<domain: "block", opset_import: ["": 20, "block": 1]>
AddNorm (x, change, weight, bias, norm_weight, norm_bias) => (y) {
    projected = block.Linear(change, weight, bias)
    total = Add(x, projected)
    y = block.Norm(total, norm_weight, norm_bias)
}
""")


def _layer(number: int) -> str:
    def tensors(*parts: str) -> str:
        layer = f"deberta.encoder.layer.{number}"
        return ", ".join(f'"{layer}.{part}.{kind}"' for part in parts for kind in ("weight", "bias"))

    projections = tensors(*(f"attention.self.{role}_proj" for role in ("query", "key", "value")))
    return f"""
    a{number} = block.Attend(x{number}, positions, distance, apart, heads, scale, {projections})
    b{number} = block.AddNorm(x{number}, a{number}, {tensors("attention.output.dense", "attention.output.LayerNorm")})
    c{number} = block.Linear(b{number}, {tensors("intermediate.dense")})
    d{number} = Gelu(c{number})
    x{number + 1} = block.AddNorm(b{number}, d{number}, {tensors("output.dense", "output.LayerNorm")})
    """


def _graph(config: dict[str, Any]) -> ModelProto:
    heads, depth = int(config["num_attention_heads"]), int(config["num_hidden_layers"])
    text = _MODEL.substitute(
        heads=heads,
        scale=(3 * config["hidden_size"] / heads) ** -0.5,
        epsilon=float(config["layer_norm_eps"]),
        positions=_POSITIONS,
        depth=depth,
        layers="".join(map(_layer, range(depth))),
    )
    return parse_model(text)


def is_deberta_v3(config: dict[str, Any]) -> bool:
    """Tells version 3 from version 2, which has the same `model_type` but extra components."""
    wanted = {"model_type": "deberta-v2", "position_buckets": 2 * MAX_TOKENS, "share_att_key": True}
    return all(config.get(key) == value for key, value in wanted.items()) and not config.get("conv_kernel_size")


class Deberta:
    """A DeBERTa-v3 classifier. Calls block, and are thread-safe."""

    def __init__(self, config: dict[str, Any], checkpoint: Path) -> None:
        model, self._heads = _graph(config), int(config["num_attention_heads"])
        wanted = {name for node in model.graph.node for name in node.input if "." in name}
        with safe_open(checkpoint, "numpy") as tensors:
            self._words = _load_float16(tensors.get_slice("deberta.embeddings.word_embeddings.weight"))
            weights = {name: np.asarray(tensors.get_tensor(name), np.float32) for name in wanted}
        self.identity = hashlib.sha256(weights["classifier.weight"].tobytes()).digest()
        middle = len(weights[_POSITIONS]) // 2
        weights[_POSITIONS] = weights[_POSITIONS][middle - MAX_TOKENS : middle + MAX_TOKENS]
        model.graph.initializer.extend(_external(name, array.shape) for name, array in weights.items())
        self._session = new_session(model.SerializeToString(), weights)

    def classify(self, texts: Sequence[Sequence[int]]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns each text's probability of each label, and the vector that those are read from.

        A text may have MAX_TOKENS tokens. They share one run, since reading the weights is most of a short text's time.
        """
        owners = np.repeat(np.arange(len(texts)), [len(ids) for ids in texts])
        places = np.arange(len(owners), dtype=np.int64)
        distance = np.clip(places[:, None] - places + MAX_TOKENS, 0, 2 * MAX_TOKENS - 1)
        inputs = {
            "words": self._words[np.concatenate(texts)].astype(np.float32),
            "distance": np.tile(distance, (self._heads, 1, 1)),
            "apart": np.where(owners[:, None] == owners, 0, -1e9).astype(np.float32),
            "firsts": np.searchsorted(owners, np.arange(len(texts))).astype(np.int64),
        }
        probabilities, pooled = self._session.run(None, inputs)
        return probabilities, pooled


def _load_float16(table: Any) -> NDArray[np.float16]:
    """Loads the word vectors into memory. Read from disk, a slow page would reveal that no tenant had used a word."""
    loaded = np.empty(table.get_shape(), np.float16)
    for start in range(0, len(loaded), _ROWS_PER_READ):
        end = min(start + _ROWS_PER_READ, len(loaded))
        loaded[start:end] = table[start:end]
    return loaded


def _external(name: str, shape: Sequence[int]) -> TensorProto:
    """Returns a placeholder tensor. With the data in the graph, loading would hold three more copies of it."""
    tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="memory")
    return tensor
