"""The units and bounds that both stores share, so that they behave alike."""

import secrets

from kvfence.policy.models import CachePolicy
from kvfence.store.contract import Clock

MAX_HITS = 2**13 - 1
"""`lfu` counts no further: the hits and a 40-bit tick share the 53 exact bits of a Redis score."""


def new_generation() -> bytes:
    return secrets.token_bytes(16)


def now_ms(clock: Clock) -> int:
    return int(clock() * 1000)


def ttl_ms(policy: CachePolicy) -> int:
    return policy.ttl_seconds * 1000
