"""What a request asks of its tenant's limits, and what it is told. Both travel with the store's two calls."""

from enum import StrEnum
from typing import Literal, NamedTuple

WINDOW_SECONDS = 60
LEASE_SECONDS = 15
"""A slot or a lease lapses this long after it was last renewed, as it does when its gateway dies."""
ANYONE = "*"


class Claim(NamedTuple):
    id: str
    counts: bool
    """It is the request's first claim, so it counts as a request."""
    reserve: Literal["never", "on_miss", "always"]
    """When to reserve its tokens, a slot of concurrency, and the lease."""
    tokens: int = 0
    lease: str = ""
    """Names the answer that it would fetch. It takes the lease if that is free."""
    waits_for: str = ""
    """It waits in place of reserving while this claim, or `ANYONE`, holds the lease."""


class Ruling(StrEnum):
    COUNTED = "counted"
    RESERVED = "reserved"
    WAIT = "wait"
    OVER_REQUESTS = "requests"
    OVER_TOKENS = "tokens"
    OVER_CONCURRENCY = "concurrency"


class Admission(NamedTuple):
    ruling: Ruling
    second: int = 0
    """When it was counted, so that it can be settled against that second."""
    requests_used: int = 0
    tokens_used: int = 0
    retry_seconds: int = 0
    holder: str = ""
    local: bool = False
    """Redis was away, so this process kept the count by itself."""


class Settlement(NamedTuple):
    """Frees a claim's slot and lease, and corrects what it was counted for."""

    id: str
    lease: str = ""
    tokens: int = 0
    """More than were reserved, or, if negative, fewer."""
    reserved_at: int = 0
    refund_from: int = 0
    """The second in which it was counted as a request, if that is to be undone."""
    local: bool = False
