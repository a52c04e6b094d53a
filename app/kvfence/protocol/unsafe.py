"""Engine-specific fields that must not cross the gateway, in either direction.

The lists cover every known engine, whichever one the policy names, so that a mislabelled upstream is no less safe.
"""

from types import MappingProxyType

from kvfence.protocol.engines import ENGINES, Hazard
from kvfence.protocol.omissions import Omission, Treatment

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
        "prompt_text": ("return_prompt_text",),
        **dict.fromkeys(["prompt_token_ids", "token_ids"], ("return_token_ids",)),
        "prompt_logprobs": ("prompt_logprobs", "echo"),
        **dict.fromkeys(["input_messages", "output_messages"], ("enable_response_messages",)),
    }
)
"""Reply fields that are stripped unless the request has one of the fields that ask for them."""

_DEFAULTS = MappingProxyType(
    {
        **dict.fromkeys(["use_beam_search", "background", "timings_per_token", "_debug_render_only"], (False,)),
        **dict.fromkeys(["priority", "routed_experts_prompt_start", "n_cache_reuse"], (0,)),
        **dict.fromkeys(["lora", "mcp_servers", "response_fields"], ([],)),
        **dict.fromkeys(["return_mm_kwargs", "cache_prompt"], (True,)),
        "id_slot": (-1,),
        "mm_payload": ("tensors",),
        "service_tier": ("auto", "default"),
        "speed": ("standard",),
    }
)


def is_default(field: str, value: object) -> bool:
    """Whether a field that is not forwarded has a value that changes nothing."""
    return value in _DEFAULTS.get(field, (False,) if field.startswith("return_") else ())


def omission_of_unsafe(field: str) -> Omission | None:
    hazard = UNSAFE.get(field) or (Hazard.INTERNALS if field.startswith(_UNSAFE_PREFIXES) else None)
    return Omission(Treatment.REFUSED, hazard, liftable=field not in NEVER_FORWARDED) if hazard else None
