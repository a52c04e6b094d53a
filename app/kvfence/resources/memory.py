"""The process's memory budget for requests and replies in flight, shared between tenants.

Two rules decide whether a lease may grow:

- A tenant's leases, apart from its largest, stay within a share of the budget. The largest is exempt so that one
  large request always fits, and so that a tenant's requests cannot all wait for each other.
- A tenant holds at most twice what it leaves free. So some is always free, and it goes to those that hold little.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from kvfence.errors import RequestError

REQUEST_BYTES = 64 * 2**10
"""What any request costs: its task, its buffers and its upstream connection."""
INCLUDED_BYTES = 8 * 2**10
"""A use of up to this size is covered by `REQUEST_BYTES`, so a small reply never waits."""
WAIT_SECONDS = 10
MAX_WAITING = 256
"""How many of a tenant's requests may wait for their first memory."""

# A request that has begun has more room than a new one, and work that can be left out has less.
_SHARE_FOR_OPTIONAL, _SHARE_TO_BEGIN, _SHARE_TO_GO_ON = 1 / 8, 1 / 4, 3 / 8
_SHARE_OF_THE_WAITING = 1 / 2
_HELD_PER_FREE = 2
_GRANT_EVERY_SECONDS = 0.005

MemoryUse = Literal["body", "reply", "assembly", "restored"]


@dataclass(eq=False, slots=True)
class _TenantMemory:
    held: int = 0
    waiting: int = 0
    sizes: dict["MemoryLease", int] = field(default_factory=dict)
    largest: int | None = None
    """The size of the largest lease, computed lazily: it is needed only when the share is nearly used."""


class _Wish(NamedTuple):
    lease: "MemoryLease"
    size: int
    share: float


class MemoryBudget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.held = 0
        self._accounts: defaultdict[str, _TenantMemory] = defaultdict(_TenantMemory)
        self._waiting: dict[asyncio.Future[None], _Wish] = {}
        self._held_by_waiting = 0
        self._granting: asyncio.TimerHandle | None = None

    def lease(self, tenant: str) -> "MemoryLease":
        return MemoryLease(self, self._accounts[tenant])

    def forget(self, tenant: str) -> None:
        if (account := self._accounts.get(tenant)) and not (account.held or account.waiting):
            del self._accounts[tenant]

    def resize_now(self, lease: "MemoryLease", size: int, share: float) -> bool:
        account = lease.account
        former = account.sizes.get(lease, 0)
        if size > former and not self._fits(account, size, size - former, share):
            return False
        account.held += size - former
        self.held += size - former
        if account.largest is not None:
            account.largest = None if former == account.largest else max(account.largest, size)
        if size:
            account.sizes[lease] = size
        elif former:
            del account.sizes[lease]
        if self._waiting and size < former and not self._granting:
            self._granting = asyncio.get_running_loop().call_later(_GRANT_EVERY_SECONDS, self._grant)
        return True

    async def wait_to_resize(self, wish: _Wish, seconds: float) -> None:
        account = wish.lease.account
        if wish.size > _HELD_PER_FREE * (self.total - wish.size):
            raise _never_fits(wish.size)
        if not seconds or (wish.share == _SHARE_TO_BEGIN and account.waiting >= MAX_WAITING):
            raise _share_used()
        holds = account.sizes.get(wish.lease, 0)
        # Requests that hold much and want more could all wait for each other, so the last to come gives way.
        if holds and self._held_by_waiting and self._held_by_waiting + holds > self.total * _SHARE_OF_THE_WAITING:
            raise _share_used()
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = wish
        account.waiting += 1
        self._held_by_waiting += holds
        try:
            await asyncio.wait([granted], timeout=seconds)
        finally:
            account.waiting -= 1
            self._held_by_waiting -= holds
            self._waiting.pop(granted, None)
        if not granted.done():
            raise _share_used()

    def _fits(self, account: _TenantMemory, size: int, more: int, share: float) -> bool:
        held, allowed = account.held + more, share * self.total
        if held > _HELD_PER_FREE * (self.total - self.held - more):
            return False
        if held - size <= allowed:
            return True
        if account.largest is None:
            account.largest = max(account.sizes.values())
        return held - account.largest <= allowed

    def _grant(self) -> None:
        self._granting = None
        for granted, wish in list(self._waiting.items()):
            if self.resize_now(*wish):
                del self._waiting[granted]
                granted.set_result(None)


class MemoryLease:
    """What one request holds of the budget, by use. Leaving its `with` block gives all of it back."""

    __slots__ = ("_budget", "_size", "_uses", "account")

    def __init__(self, budget: MemoryBudget, account: _TenantMemory) -> None:
        self.account = account
        self._budget = budget
        self._uses: dict[MemoryUse, int] = {}
        self._size = REQUEST_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._budget.resize_now(self, 0, 0)

    def held_for(self, use: MemoryUse) -> int:
        return self._uses.get(use, 0)

    async def hold(self, use: MemoryUse, size: int, seconds: float = WAIT_SECONDS) -> None:
        """Sets the bytes held for this use. Waits up to `seconds` for room, and then raises `RequestError`."""
        size = size if size > INCLUDED_BYTES else 0
        more = size - self._uses.get(use, 0)
        if self._uses and not more:
            return
        share = _SHARE_TO_GO_ON if self._uses else _SHARE_TO_BEGIN
        if not self._budget.resize_now(self, self._size + more, share):
            await self._budget.wait_to_resize(_Wish(self, self._size + more, share), seconds)
        self._uses[use] = size
        self._size += more

    def hold_if_spare(self, use: MemoryUse, size: int) -> bool:
        """Holds memory for optional work if there is room without waiting, and returns whether it did."""
        more = size - self._uses.get(use, 0)
        if is_held := self._budget.resize_now(self, self._size + more, _SHARE_FOR_OPTIONAL):
            self._uses[use] = size
            self._size += more
        return is_held

    def shrink(self, use: MemoryUse, size: int = 0) -> None:
        if size < self._uses.get(use, 0):
            self.hold_if_spare(use, size)


def _share_used() -> RequestError:
    message = "This tenant's requests in flight hold all of its share of the gateway's memory. Send fewer at once."
    return RequestError(429, "memory_share_used", message, headers={"retry-after": "1"})


def _never_fits(size: int) -> RequestError:
    cause = f"This request and its reply need about {size // 2**20} MiB, which is more memory than one tenant may hold."
    return RequestError(413, "too_large_for_memory", f"{cause} Ask for less, or have KVFENCE_MAX_MEMORY raised.")
