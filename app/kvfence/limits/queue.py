"""A weighted fair queue in front of each upstream, charged in tokens.

Each tenant has a virtual clock that runs by its tokens over its weight, and a free slot goes to the one
furthest behind. No clock counts as behind the last one served, so an idle tenant saves nothing up.

A slot cannot be taken back, so the last eighth go only to tenants that hold few.
"""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

from kvfence.auth.tenant import Tenant
from kvfence.errors import RequestError

MAX_WAITING = 1024
MAX_WAIT_SECONDS = 300
RESERVED_SHARE = 1 / 8
FEW_OF_THE_FREE = 1 / 4
"""A tenant holds few while it holds less than this part of what is still free."""


@dataclass(eq=False, slots=True)
class Slot:
    """One call's place in a queue, and then at the upstream. Use `enter` and `leave`, or `async with`."""

    queue: "FairQueue"
    tenant: str
    tokens: int
    """This is an estimate."""
    weight: float
    waited: float = 0
    is_held: bool = False

    async def enter(self) -> None:
        await self.queue.enter(self)

    def leave(self, used_tokens: int | None = None) -> None:
        """Does nothing for a slot that was never granted."""
        if self.is_held:
            self.queue.leave(self, self.tokens if used_tokens is None else used_tokens)

    async def __aenter__(self) -> Self:
        await self.enter()
        return self

    async def __aexit__(self, *error: object) -> None:
        self.leave()


@dataclass(eq=False, slots=True)
class _TenantQueue:
    clock: float = 0
    last_served: int = 0
    waiting: dict[Slot, asyncio.Future[None]] = field(default_factory=dict)
    running: int = 0


class FairQueue:
    def __init__(self) -> None:
        self.capacity = 0
        self.running = 0
        self._now = 0.0
        self._order = itertools.count(1)
        self._by_tenant: defaultdict[str, _TenantQueue] = defaultdict(_TenantQueue)
        self._backlogged: set[_TenantQueue] = set()

    @property
    def waiting(self) -> int:
        return sum(len(queue.waiting) for queue in self._backlogged)

    async def enter(self, slot: Slot) -> None:
        queue = self._by_tenant[slot.tenant]
        if not self._backlogged and self._may_start(queue):
            return self._start(queue, slot)
        if len(queue.waiting) >= MAX_WAITING:
            raise _busy("queue_full", "This tenant has too many requests waiting for the upstream.")
        granted = queue.waiting[slot] = asyncio.get_running_loop().create_future()
        self._backlogged.add(queue)
        self._fill_slots()
        began = time.monotonic()
        try:
            await asyncio.wait([granted], timeout=MAX_WAIT_SECONDS)
        except asyncio.CancelledError:
            if slot.is_held:
                self.leave(slot, 0)
            else:
                self._unlist(queue, slot)
            raise
        slot.waited = time.monotonic() - began
        if not granted.done():
            self._unlist(queue, slot)
            raise _busy("queue_timeout", f"The request waited {MAX_WAIT_SECONDS} s for the upstream.")

    def leave(self, slot: Slot, used_tokens: int) -> None:
        queue = self._by_tenant[slot.tenant]
        slot.is_held = False
        queue.clock += (used_tokens - slot.tokens) / slot.weight
        queue.running -= 1
        self.running -= 1
        self._fill_slots()

    def forget(self, tenant: str) -> None:
        if (queue := self._by_tenant.get(tenant)) and not (queue.running or queue.waiting):
            del self._by_tenant[tenant]

    def _may_start(self, queue: _TenantQueue) -> bool:
        free = self.capacity - self.running
        return free > math.ceil(self.capacity * RESERVED_SHARE) or queue.running < free * FEW_OF_THE_FREE

    def _fill_slots(self) -> None:
        while self.running < self.capacity and (eligible := list(filter(self._may_start, self._backlogged))):
            queue = min(eligible, key=lambda queue: (max(queue.clock, self._now), queue.last_served))
            slot, granted = next(iter(queue.waiting.items()))
            self._unlist(queue, slot)
            self._start(queue, slot)
            granted.set_result(None)

    def _start(self, queue: _TenantQueue, slot: Slot) -> None:
        start = max(queue.clock, self._now)
        # A reserved slot may go to a tenant that is ahead, and those that wait must not lose their place by that.
        self._now = max(self._now, min([start, *(other.clock for other in self._backlogged)]))
        queue.clock, queue.last_served = start + slot.tokens / slot.weight, next(self._order)
        slot.is_held = True
        queue.running += 1
        self.running += 1

    def _unlist(self, queue: _TenantQueue, slot: Slot) -> None:
        del queue.waiting[slot]
        if not queue.waiting:
            self._backlogged.discard(queue)


class UpstreamQueues:
    def __init__(self) -> None:
        self.by_upstream: defaultdict[str, FairQueue] = defaultdict(FairQueue)

    def slot(self, upstream: str, capacity: int, tenant: Tenant, tokens: int) -> Slot:
        queue = self.by_upstream[upstream]
        queue.capacity = capacity
        return Slot(queue, tenant.id, tokens, tenant.limit_policy.weight)


def _busy(code: str, cause: str) -> RequestError:
    return RequestError(429, code, f"{cause} Send fewer at once.", headers={"retry-after": "1"})
