"""Engine-specific fields that must not cross the gateway, in either direction.

The lists cover every known engine, whichever one the policy names, so that a mislabelled upstream is no less safe.
"""

from types import MappingProxyType


def _because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


_UNDO_ISOLATION = {
    **_because("it can replace or lose the tenant's cache salt", "use_beam_search nvext extra_key"),
    **_because(
        "it reaches cached state that other tenants' requests left in the engine",
        "kv_transfer_params ec_transfer_params disaggregated_params vllm_xargs session_id session_params request_id "
        "rid id_slot n_cache_reuse cache_prompt bootstrap_host bootstrap_port bootstrap_room",
    ),
    **_because("it runs the client's code in the engine", "custom_logit_processor chat_template"),
    **_because("it replaces the prompt that the gateway checked", "input_ids prompt_token_ids prompt_embeds"),
    **_because("it shows what the gateway added to the request", "_debug_render_only response_fields"),
}

_UNSAFE = {
    **_UNDO_ISOLATION,
    **_because(
        "it changes how the engine serves other tenants",
        "priority logits_processors mm_processor_kwargs media_io_kwargs custom_params routed_dp_rank "
        "data_parallel_rank",
    ),
    **_because("it selects weights that the model allow list does not cover", "lora lora_path lora_request"),
    **_because(
        "it changes how the prompt is rendered",
        "chat_template_kwargs documents continue_final_message add_generation_prompt add_special_tokens "
        "truncate_prompt_tokens truncation_side",
    ),
    **_because("it shows the engine's internals", "timings_per_token"),
}
UNSAFE = MappingProxyType(_UNSAFE)
_UNSAFE_PREFIXES = ("return_", "bootstrap_", "disagg_")

NEVER_FORWARDED = frozenset(_UNDO_ISOLATION)
"""The fields that `extra_fields` cannot admit."""

ENGINE_INTERNALS = frozenset(
    {
        "metrics",
        "kv_transfer_params",
        "ec_transfer_params",
        "disaggregated_params",
        "routed_experts",
        "sglext",
        "metadata",
        "nvext",
        "timings",
        "prompt_progress",
        "cache_salt",
        "__verbose",
    }
)
"""Always stripped from a reply and from its choices."""

ON_REQUEST = MappingProxyType(
    {
        "prompt_text": "return_prompt_text",
        "prompt_token_ids": "return_token_ids",
        "token_ids": "return_token_ids",
        "prompt_logprobs": "prompt_logprobs",
    }
)
"""Reply fields that are stripped unless the request has the field that asks for them."""

AROUND_ADDED_TEXT = frozenset(
    {
        *ON_REQUEST.values(),
        *("echo", "truncate_prompt_tokens", "truncation_side"),
        *("continue_final_message", "add_generation_prompt", "documents"),
    }
)
"""Request fields that are refused where the gateway adds text to the prompt, even if `extra_fields` admits them."""


def why_unsafe(field: str) -> str | None:
    if field.startswith(_UNSAFE_PREFIXES):
        return UNSAFE.get(field, "it reaches the engine's internals")
    return UNSAFE.get(field)
