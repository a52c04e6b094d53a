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
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvfence.errors import RequestError
from kvfence.tenancy.tenant import Tenant

MAX_WAITING = 1024
MAX_WAIT_SECONDS = 300
RESERVED_SHARE = 1 / 8
FEW_OF_THE_FREE = 1 / 4
"""A tenant holds few while it holds less than this part of what is still free."""


@dataclass(eq=False, slots=True)
class Turn:
    tokens: int
    """An estimate, which its holder corrects."""
    weight: float
    waited: float = 0


@dataclass(eq=False, slots=True)
class _Lane:
    clock: float = 0
    last_served: int = 0
    waiting: dict[Turn, asyncio.Future[None]] = field(default_factory=dict)
    running: int = 0


class FairQueue:
    def __init__(self) -> None:
        self.capacity = 0
        self.running = 0
        self._now = 0.0
        self._order = itertools.count(1)
        self._lanes: defaultdict[str, _Lane] = defaultdict(_Lane)
        self._backlogged: set[_Lane] = set()

    @property
    def waiting(self) -> int:
        return sum(len(lane.waiting) for lane in self._backlogged)

    async def enter(self, tenant: str, turn: Turn) -> None:
        lane = self._lanes[tenant]
        if not self._backlogged and self._may_start(lane):
            return self._start(lane, turn)
        if len(lane.waiting) >= MAX_WAITING:
            raise _busy("queue_full", "This tenant has too many requests waiting for the upstream.")
        granted = lane.waiting[turn] = asyncio.get_running_loop().create_future()
        self._backlogged.add(lane)
        self._fill_slots()
        began = time.monotonic()
        try:
            await asyncio.wait([granted], timeout=MAX_WAIT_SECONDS)
        except asyncio.CancelledError:
            self._withdraw(tenant, turn, granted.done())
            raise
        turn.waited = time.monotonic() - began
        if not granted.done():
            self._unlist(lane, turn)
            raise _busy("queue_timeout", f"The request waited {MAX_WAIT_SECONDS} s for the upstream.")

    def leave(self, tenant: str, turn: Turn, estimate: int) -> None:
        lane = self._lanes[tenant]
        lane.clock += (turn.tokens - estimate) / turn.weight
        lane.running -= 1
        self.running -= 1
        self._fill_slots()

    def _withdraw(self, tenant: str, turn: Turn, was_granted: bool) -> None:
        if was_granted:
            estimate, turn.tokens = turn.tokens, 0
            self.leave(tenant, turn, estimate)
        else:
            self._unlist(self._lanes[tenant], turn)

    def _may_start(self, lane: _Lane) -> bool:
        free = self.capacity - self.running
        return free > math.ceil(self.capacity * RESERVED_SHARE) or lane.running < free * FEW_OF_THE_FREE

    def _fill_slots(self) -> None:
        while self.running < self.capacity and (eligible := list(filter(self._may_start, self._backlogged))):
            lane = min(eligible, key=lambda lane: (max(lane.clock, self._now), lane.last_served))
            turn, granted = next(iter(lane.waiting.items()))
            self._unlist(lane, turn)
            self._start(lane, turn)
            granted.set_result(None)

    def _start(self, lane: _Lane, turn: Turn) -> None:
        start = max(lane.clock, self._now)
        # A reserved slot may go to a tenant that is ahead, and those that wait must not lose their place by that.
        self._now = max(self._now, min([start, *(other.clock for other in self._backlogged)]))
        lane.clock, lane.last_served = start + turn.tokens / turn.weight, next(self._order)
        lane.running += 1
        self.running += 1

    def _unlist(self, lane: _Lane, turn: Turn) -> None:
        del lane.waiting[turn]
        if not lane.waiting:
            self._backlogged.discard(lane)


class Queues:
    def __init__(self) -> None:
        self.by_upstream: defaultdict[str, FairQueue] = defaultdict(FairQueue)

    @asynccontextmanager
    async def turn(self, upstream: str, capacity: int, tenant: Tenant, tokens: int) -> AsyncIterator[Turn]:
        queue, turn = self.by_upstream[upstream], Turn(tokens, tenant.limit_policy.weight)
        queue.capacity = capacity
        await queue.enter(tenant.id, turn)
        try:
            yield turn
        finally:
            queue.leave(tenant.id, turn, tokens)


def _busy(code: str, cause: str) -> RequestError:
    return RequestError(429, code, f"{cause} Send fewer at once.", headers={"retry-after": "1"})
