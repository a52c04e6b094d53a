"""The fields that kvfence knows and does not forward, in either direction, each with its reason.

The unsafe fields of every known engine are listed, whichever the policy names, so a mislabelled upstream is as safe.
"""

from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from kvfence.apis.engines import ENGINES, Hazard

OUTSIDE = "the gateway carries only what is in the request: no server-side tools, files or stored items"
STORED = "it can name something that another tenant stored"
ACCOUNT = "it acts on the provider's account, which all tenants share"
REPLY_ONLY = "it is part of a reply that an SDK sends back, and no engine reads it"
UNSAFE = MappingProxyType(
    {name: hazard for engine in ENGINES.values() for hazard, names in engine.refused.items() for name in names.split()}
)
_UNSAFE_PREFIXES = ("return_", "bootstrap_", "disagg_")
_UNDO_ISOLATION = (Hazard.SALT, Hazard.STATE, Hazard.CODE, Hazard.PROMPT, Hazard.SECRET)

NEVER_FORWARDED = frozenset(name for name, hazard in UNSAFE.items() if hazard in _UNDO_ISOLATION)
"""The fields that `extra_fields` cannot admit."""

ENGINE_INTERNALS = frozenset(name for engine in ENGINES.values() for name in engine.stripped.split())
"""The fields that are always stripped from a reply and from its choices."""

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


class Treatment(Enum):
    IGNORED = "ignored"
    """The field is dropped silently, since it cannot change the answer."""
    NAMED = "named"
    """The field is dropped, and named in `X-Kvfence-Dropped`."""
    REFUSED = "refused"


class Omission(NamedTuple):
    treatment: Treatment
    reason: str
    overridable: bool
    """True if listing the field in the policy's `extra_fields` gets it forwarded."""


def ignored(reason: str, *names: str, overridable: bool = True) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.IGNORED, reason, overridable))


def named(reason: str, *names: str) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.NAMED, reason, overridable=True))


def refused(reason: str, *names: str) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.REFUSED, reason, overridable=False))


GATEWAYS_MEDIA_ID = ignored("the gateway sets a media id of its own", "uuid", overridable=False)


def is_default(field: str, value: object) -> bool:
    """Whether a field that is not forwarded has a value that changes nothing."""
    return value in _DEFAULTS.get(field, (False,) if field.startswith("return_") else ())


def omission_of_unsafe(field: str) -> Omission | None:
    hazard = UNSAFE.get(field) or (Hazard.INTERNALS if field.startswith(_UNSAFE_PREFIXES) else None)
    return Omission(Treatment.REFUSED, hazard, overridable=field not in NEVER_FORWARDED) if hazard else None
