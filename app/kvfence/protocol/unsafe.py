"""Engine-specific fields that must not cross the gateway, in either direction.

The lists cover every known engine, whichever one the policy names, so that a mislabelled upstream is no less safe.
"""

from types import MappingProxyType

from kvfence.protocol.engines import ENGINES, Hazard

UNSAFE = MappingProxyType(
    {name: hazard for engine in ENGINES.values() for hazard, names in engine.refused.items() for name in names.split()}
)
_UNSAFE_PREFIXES = ("return_", "bootstrap_", "disagg_")
_UNDO_ISOLATION = (Hazard.SALT, Hazard.STATE, Hazard.CODE, Hazard.PROMPT, Hazard.SECRET)

NEVER_FORWARDED = frozenset(name for name, hazard in UNSAFE.items() if hazard in _UNDO_ISOLATION)
"""The fields that `extra_fields` cannot admit."""

ENGINE_INTERNALS = frozenset(name for engine in ENGINES.values() for name in engine.stripped.split())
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
        *("continue_final_message", "add_generation_prompt", "documents", "suffix"),
    }
)
"""Request fields that are refused where the gateway adds text to the prompt, even if `extra_fields` admits them."""


def why_unsafe(field: str) -> str | None:
    if field.startswith(_UNSAFE_PREFIXES):
        return UNSAFE.get(field, Hazard.INTERNALS)
    return UNSAFE.get(field)
