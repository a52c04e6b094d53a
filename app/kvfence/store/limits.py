"""Rate-limit requests, decisions and settlements, which are carried by the store's `begin` and `finish` calls."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from kvfence.auth.accounts import NOTHING, Account, Spend
from kvfence.auth.scope import Scope
from kvfence.policy.money import MILLIONTH

WINDOW_SECONDS = 60
LEASE_SECONDS = 15
"""A slot, a lease or a hold on the month expires this long after its last renewal, so a dead gateway's are freed."""
ANYONE = "*"
MOST_MILLIONTHS = 2 * 10**15
"""Twice the largest budget. No count goes past it, so every sum is exact in the doubles of a Redis script."""
ReserveWhen = Literal["never", "on_miss", "always"]


class LimitRequest(NamedTuple):
    id: str
    counts: bool
    """Whether to count against `requests_per_minute`. True only for a client request's first limit request."""
    reserve: ReserveWhen
    """When to reserve the tokens, a concurrency slot and the lease."""
    tokens: int = 0
    lease: str = ""
    """The lock on fetching this answer, which identical requests share. A reservation takes it if it is free."""
    waits_for: str = ""
    """The decision is `WAIT` while the limit request with this id (or any, for `ANYONE`) holds the lease."""
    accounts: Sequence[Account] = ()
    """It is granted by all of these and counted in each, or else counted in none."""
    needs: Spend = Spend(1, 1)
    """What must be left of a budget, beside what other requests hold. One of which it needs nothing cannot refuse."""
    hold: Spend = NOTHING
    """What to hold of each budget until the settlement. It stays out of the month's count, which only rises."""
    floors: Sequence[Spend] = ()
    """What each account is known to have used this month, whatever the store has counted."""


class Decision(StrEnum):
    COUNTED = "counted"
    RESERVED = "reserved"
    WAIT = "wait"
    OVER_REQUESTS = "requests"
    OVER_TOKENS = "tokens"
    OVER_MONTH = "month"
    OVER_COST = "cost"
    OVER_CONCURRENCY = "concurrency"


BUDGET_REFUSALS = (Decision.OVER_MONTH, Decision.OVER_COST)
"""In the order of a `Spend`."""


class Used(NamedTuple):
    """One account's counts. That of a limit which it lacks is 0, and so is the month after a hit."""

    requests: int = 0
    tokens: int = 0
    month: Spend = NOTHING


class Admission(NamedTuple):
    decision: Decision
    second: int = 0
    """The second in which the request was counted, which its settlement refers to."""
    used: Sequence[Used] = ()
    """There is one for each of the request's accounts."""
    retry_seconds: int = 0
    refused_by: int = 0
    """The index of the account that has refused."""
    holder: str = ""
    local: bool = False
    """Whether this process decided from its local limits because Redis was unreachable."""


class Settlement(NamedTuple):
    """Frees a limit request's slot, lease and hold on the month, and corrects its request and token counts."""

    id: str
    lease: str = ""
    tokens: int = 0
    """Tokens used minus tokens reserved."""
    reserved_at: int = 0
    refund_from: int = 0
    """The second in which the request was counted, if it is to be refunded, and otherwise 0."""
    local: bool = False
    used: Spend = NOTHING
    """What to add to the month's counts."""
    accounts: Sequence[Account] = ()


def month_of(now: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(now))


def next_month(now: float) -> datetime:
    today = datetime.fromtimestamp(now, UTC)
    return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)


def month_floor(scope: Scope, request: LimitRequest, index: int, month: str) -> Spend:
    """The ledger outlasts the store, so its total makes up for a count that was lost."""
    floor = scope.tenant.spending.in_ledger(scope.tenant.subject, request.accounts[index].key_id, month)
    return Spend(*map(max, floor, request.floors[index])) if request.floors else floor


def whole_millionths(cost: int) -> int:
    """What a request needs and holds of a budget is rounded up. What it has used is counted exactly."""
    return min(-(-cost // MILLIONTH), MOST_MILLIONTHS)
