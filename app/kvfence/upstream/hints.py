"""The headers that tell a router whose request this is, and which conversation's. Neither value names anybody."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from kvfence.auth.keys import mac


class RouterHeaders(NamedTuple):
    affinity: str
    fairness: str | None = None
    fixed: Mapping[str, str] = MappingProxyType({})


ROUTERS = MappingProxyType(
    {
        "llm-d": RouterHeaders("x-session-id", "x-llm-d-inference-fairness-id"),
        "vllm-router": RouterHeaders("x-session-id"),
        "smg": RouterHeaders("x-smg-routing-key", "x-smg-tenant-id"),
        # AIBrix's prefix strategies ignore the salt, and would send a guess at another tenant's prompt to its pod.
        "aibrix": RouterHeaders("x-aibrix-session-key", fixed={"routing-strategy": "session-affinity"}),
    }
)


def routing_hints(router: str, namespace: str, salt: str, opening: str) -> dict[str, str]:
    """The namespace and the salt both come from the secret. Equal prompts of two scopes have unrelated keys."""
    names = ROUTERS[router]
    hints = {**names.fixed, names.affinity: mac(salt.encode(), b"conversation", opening.encode())[:16].hex()}
    if names.fairness:
        hints[names.fairness] = mac(namespace.encode(), b"flow")[:16].hex()
    return hints
