"""The request fields that change an engine's answer and that kvfence does not forward, each with its default.

They stand in for an engine's `/openapi.json`, which a proxy may hide, so that none of them is dropped unnoticed.
"""

from collections.abc import Mapping
from types import MappingProxyType

OwnFields = Mapping[str, Mapping[str, object]]
"""Each field's default, by its route and its path. None stands for no fixed default."""

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"


def _no_default(names: str, within: str = "") -> dict[str, object]:
    return dict.fromkeys(within + name for name in names.split())


_SGLANG_SAMPLING = MappingProxyType(
    {**_no_default("regex ebnf stop_regex watermark images_config"), "no_stop_trim": False}
)
SGLANG: OwnFields = MappingProxyType(
    {
        _COMPLETIONS: {**_SGLANG_SAMPLING, "json_schema": None},
        _CHAT: {
            **_SGLANG_SAMPLING,
            **_no_default("reasoning task sampling_logprobs_mode video_config max_dynamic_patch min_dynamic_patch"),
            **_no_default("max_dynamic_patch min_dynamic_patch", "messages[].content[].image_url."),
            **_no_default(
                "max_dynamic_patch min_dynamic_patch fps max_frames max_tokens_per_frame max_image_tokens",
                "messages[].content[].video_url.",
            ),
            "messages[].content[].modalities": "image",
            "separate_reasoning": True,
            "stream_reasoning": True,
            "use_audio_in_video": False,
        },
        "/v1/embeddings": _no_default("embed_override_token_id embed_overrides"),
        "/v1/rerank": _no_default("instruct"),
        "/v1/score": {
            **_no_default("query label_token_ids score_extraction_token"),
            **_no_default("embed_override_token_id query_embed_overrides item_embed_overrides"),
            "apply_softmax": False,
            "item_first": False,
            "temperature": 1,
        },
    }
)

_TRTLLM_SAMPLING = MappingProxyType({"top_p_min": 0, "early_stopping": False, "prompt_ignore_length": 0})
TRTLLM: OwnFields = MappingProxyType(
    {
        _COMPLETIONS: {**_TRTLLM_SAMPLING, "detokenize": True},
        _CHAT: {**_TRTLLM_SAMPLING, "best_of": 1},
    }
)

DYNAMO: OwnFields = MappingProxyType(
    dict.fromkeys([_CHAT, _COMPLETIONS], _no_default("guided_decoding_backend guided_whitespace_pattern"))
)

_LLAMACPP_SAMPLING = MappingProxyType(
    {
        **_no_default("json_schema samplers reasoning_format dry_penalty_last_n t_max_predict_ms"),
        **dict.fromkeys(["n_keep", "n_probs", "n_indent", "min_keep", "mirostat", "dynatemp_range"], 0),
        **dict.fromkeys(["dry_multiplier", "xtc_probability"], 0),
        **dict.fromkeys(["typical_p", "repeat_penalty", "dynatemp_exponent"], 1),
        **dict.fromkeys(["n_predict", "top_n_sigma", "adaptive_target"], -1),
        **dict.fromkeys(["mirostat_eta", "xtc_threshold"], 0.1),
        "grammar": "",
        "repeat_last_n": 64,
        "mirostat_tau": 5,
        "adaptive_decay": 0.9,
        "dry_base": 1.75,
        "dry_allowed_length": 2,
        "dry_sequence_breakers": ["\n", ":", '"', "*"],
        "post_sampling_probs": False,
    }
)
LLAMACPP: OwnFields = MappingProxyType(dict.fromkeys([_CHAT, _COMPLETIONS, _RESPONSES, _MESSAGES], _LLAMACPP_SAMPLING))

OLLAMA: OwnFields = MappingProxyType({_CHAT: _no_default("reasoning")})
