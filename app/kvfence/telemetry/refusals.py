"""The refusals that are counted apart for each tenant, and what each means."""

from collections.abc import Mapping
from types import MappingProxyType

OTHER = "other"
"""An engine may send any code, so the rest are counted together."""
REFUSALS: Mapping[str, str] = MappingProxyType(
    {
        "rate_limit_exceeded": "A rate or concurrency limit of the tenant or of its key was reached.",
        "insufficient_quota": "A monthly budget of the tenant or of its key had no room left.",
        "queue_full": "The tenant had too many requests waiting for the engine.",
        "queue_timeout": "The request waited too long for the engine.",
        "memory_share_used": "The tenant's requests in flight had used its share of the gateway's memory.",
        "tenant_disabled": "The tenant was suspended.",
        "model_not_allowed": "The model is not among the tenant's, or its key's.",
        "model_not_found": "No upstream serves the model.",
        "model_not_priced": "The model has no price, and a budget in money applies. Add it to prices.",
        "member_key": "A member's key asked for what only an owner's may do.",
        "end_user_token": "A token asked for what only an owner's key may do.",
        "injection_blocked": "A sanitizer rule blocked the prompt.",
        "prompt_too_long": "The prompt was over max_prompt_chars or max_prompt_tokens.",
        "body_too_large": "The body was over the gateway's limit.",
        "system_prompt_pinned": "The request would have replaced the pinned system prompt.",
        "field_refused": "A field could have reached another tenant, or gone round the checks.",
        "unknown_field": "The request had a field that the gateway does not know. To allow it, use extra_fields.",
        "missing_field": "The request lacked a field that it needs.",
        "invalid_value": "A field had a value that the API does not allow.",
        "invalid_json": "The body was not valid JSON.",
        "media_host_refused": "A media URL was not on a host in media_hosts.",
        "media_unfenced": "The engine cannot keep that kind of media apart between tenants.",
        "not_found": "The client asked for a route that the gateway does not have.",
        "upstream_refused": "The engine refused the request, as it does one that is longer than its context.",
        OTHER: "The audit record of each has its status and error.",
    }
)
