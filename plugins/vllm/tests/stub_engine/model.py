"""A model that exists only as its configuration and the layout of its KV cache."""

import json

import torch
from vllm import ModelRegistry
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK_TOKENS, WINDOW_TOKENS, VOCABULARY = 16, 64, 49152
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {
    "full": ["full"],
    "window": ["window", "full"],
    "state": ["state", "state", "state", "full"],
    # Wider layers fit fewer tokens into a page, so the groups' blocks differ in size.
    "uneven": ["wide window", "full"],
}
_SHAPE = {"block_size": BLOCK_TOKENS, "num_kv_heads": 1, "dtype": torch.float32}
_STATE = {"shapes": ((2 * BLOCK_TOKENS, 4),), "dtypes": (torch.float32,)}


class StubForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def write_model(folder):
    ModelRegistry.register_model("StubForCausalLM", StubForCausalLM)
    config = {"architectures": ["StubForCausalLM"], "model_type": "llama", "max_position_embeddings": 2**17}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    return str(folder)


def layers_of(layout, describe):
    return {f"model.layers.{number}.attn": describe(kind) for number, kind in enumerate(LAYOUTS[layout])}


def spec_of(kind):
    """Up to 0.34, a layer's spec also chooses its manager."""
    if kind == "state":
        return specs.MambaSpec(block_size=BLOCK_TOKENS, mamba_cache_mode="align", **_STATE)
    if kind == "full":
        return specs.FullAttentionSpec(head_size=4, **_SHAPE)
    return specs.SlidingWindowSpec(head_size=8 if "wide" in kind else 4, sliding_window=WINDOW_TOKENS, **_SHAPE)


def layer_config_of(kind):
    if kind == "state":
        spec = specs.MambaSpec(block_size=BLOCK_TOKENS, **_STATE)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    spec = specs.AttentionSpec(head_size=8 if "wide" in kind else 4, **_SHAPE)
    if kind == "full":
        return managers.FullAttentionManager.layer_config(spec)
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW_TOKENS)
