"""The Lua scripts, a call of one, and the encoding of its arguments.

Every argument has a cost in Redis, so a policy, a limit request and a settlement are each sent as one string.
"""

import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Self

from kvfence.auth.accounts import NOTHING, Spend
from kvfence.auth.scope import Scope
from kvfence.policy.models import CachePolicy
from kvfence.policy.money import MILLIONTH
from kvfence.store.contract import Origin, ttl_ms
from kvfence.store.limits import (
    Admission,
    Decision,
    LimitRequest,
    Settlement,
    Used,
    month_floor,
    month_of,
    whole_millionths,
)

SHARED = ("generations", "share", "partition", "limits", "erasures")
"""The files of `lua/` that come before a script's own."""
IDS_PER_CALL = 128
BYTES_PER_CALL = 2**20
UPKEEP_SECONDS = 60
_DECISIONS = {decision.encode(): decision for decision in Decision}

Argument = bytes | str | int
RunScript = Callable[..., Awaitable[tuple[bytes, list[Any]]]]
"""Runs a script for a scope. Returns the tenant's generation, and the script's own reply."""


@dataclass(frozen=True, slots=True)
class Script:
    source: bytes
    sha: bytes

    @classmethod
    def load(cls, name: str, shared: tuple[str, ...] = SHARED) -> Self:
        folder = files("kvfence.store.redis") / "lua"
        source = b"\n".join((folder / f"{part}.lua").read_bytes() for part in (*shared, name))
        return cls(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


@dataclass(slots=True)
class ScriptCall:
    script: Script
    key: str
    """The Redis key of the tenant's generation, which also identifies the tenant."""
    arguments: tuple[Argument, ...]
    size: int = 0
    """The bytes of the values that it sends, or that it is known to fetch."""
    bypass_breaker: bool = False
    """Whether to try the call even while the circuit breaker is open."""


def key_of(scope: Scope, name: str = "generation") -> str:
    return f"kvf:1:{{{scope.namespace}}}:{name}"


def policy_text(policy: CachePolicy) -> str:
    return f"{ttl_ms(policy)} {policy.eviction} {policy.max_entries} {int(policy.max_bytes)}"


def limit_request_text(scope: Scope, request: LimitRequest, now: float) -> str:
    month, budgets, accounts = "", "- 0 0 0 0", ""
    for index, account in enumerate(request.accounts):
        floor = NOTHING
        if account.has_budget:
            month = month or month_of(now)
            floor = month_floor(scope, request, index, month)
        accounts += f";{account.text} {'0 0 0' if floor is NOTHING else _spend_text(floor)}"
    if month:
        (needs, needs_cost), (hold, hold_cost) = request.needs, request.hold
        budgets = f"{month} {needs} {whole_millionths(needs_cost)} {hold} {whole_millionths(hold_cost)}"
    return (
        f"{request.id} {'1' if request.counts else '0'} {request.reserve} {request.tokens} "
        f"{request.lease} {request.waits_for} {budgets}{accounts}"
    )


def _spend_text(spend: Spend) -> str:
    """A script computes in doubles, so a cost goes as whole millionths and the rest."""
    whole, part = divmod(spend.cost, MILLIONTH)
    return f"{spend.tokens} {whole} {part}"


def admission_from(reply: list[Any]) -> Admission:
    decision, second, retry, refused_by, holder = reply[:5]
    used = []
    for start in range(5, len(reply), 5):
        requests, tokens, month, cost, part = reply[start : start + 5]
        used.append(Used(requests, tokens, Spend(month, cost * MILLIONTH + part) if month or cost or part else NOTHING))
    return Admission(_DECISIONS[decision], second, used, retry, refused_by, holder.decode())


def settlement_text(done: Settlement, now: float) -> str:
    accounts = "".join(f";{account.text}" for account in done.accounts)
    month = f"{month_of(now)} {_spend_text(done.used)}"
    return f"{done.id} {done.lease} {done.tokens} {done.reserved_at} {done.refund_from} {month}{accounts}"


def origin_text(scope: Scope, origin: Origin | None) -> str:
    return f"{origin.erased_at} {','.join(map(scope.tag_of, origin.targets))}" if origin else ""


def batch_length(sizes: Iterable[int]) -> int:
    """Returns how many of the values with these sizes fit in the next call. The first always fits, however large."""
    count = total = 0
    for size in sizes:
        total += size
        if count == IDS_PER_CALL or (count and total > BYTES_PER_CALL):
            break
        count += 1
    return count


def until_deadline(seconds: float) -> Iterator[None]:
    """Yields until a deadline, which every loop over stored data needs because other writers can keep adding work."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
