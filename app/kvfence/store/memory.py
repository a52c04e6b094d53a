"""The in-process store. No call awaits anything, so each is atomic."""

import asyncio
import contextvars
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sortedcontainers import SortedList

from kvfence.policy.models import CachePolicy
from kvfence.store.claims import Claim, Settlement
from kvfence.store.contract import Clock, Found, Health, Holdings, Note, Page, Written
from kvfence.store.meters import Meters
from kvfence.store.shares import Quotas, cost_of, cost_of_quota
from kvfence.store.terms import MAX_HITS, new_generation, now_ms, ttl_ms
from kvfence.tenancy.scope import Scope

DEFAULT_CAPACITY = 256 * 2**20
_PAGE = 128


@dataclass(slots=True)
class _Entry:
    id: str
    value: bytes
    written_ms: int
    due_ms: int
    written_tick: int
    used_tick: int
    hits: int = 0
    note: Note | None = None
    position: int = 0

    @property
    def size(self) -> int:
        return _size(self.value, self.note)


def _size(value: bytes, note: Note | None) -> int:
    return len(value) + (len(note.value) if note else 0)


class _Shelf:
    """One tenant's entries, in order of eviction and in order of expiry."""

    def __init__(self, policy: CachePolicy) -> None:
        self.entries: dict[str, _Entry] = {}
        self._policy = policy
        self._bytes = 0
        self._ticks = itertools.count()
        self._by_rank: SortedList[tuple[int, int, str]] = SortedList()
        self._by_due: SortedList[tuple[int, str]] = SortedList()
        self._feeds: SortedList[tuple[str, int, str]] = SortedList()

    @property
    def holdings(self) -> Holdings:
        return Holdings(len(self.entries), self._bytes)

    @property
    def cost(self) -> int:
        return cost_of(len(self.entries), self._bytes)

    @property
    def next_due_ms(self) -> int:
        return self._by_due[0][0]

    def settle(self, policy: CachePolicy, now: int) -> int:
        """Holds the entries to this policy, and returns how many it evicted."""
        former, self._policy = self._policy, policy
        if policy.ttl_seconds < former.ttl_seconds:
            for entry in self.entries.values():
                entry.due_ms = min(entry.due_ms, entry.written_ms + ttl_ms(policy))
            self._by_due = SortedList((entry.due_ms, entry.id) for entry in self.entries.values())
        if policy.eviction != former.eviction:
            self._by_rank = SortedList(map(self._rank, self.entries.values()))
        self.expire(now)
        return self._make_room(0, 0, math.inf)

    def expire(self, now: int) -> None:
        while self.entries and self.next_due_ms <= now:
            self._drop(self._by_due[0][1])

    def get(self, entry_id: str) -> bytes | None:
        entry = self.entries.get(entry_id)
        if entry is None:
            return None
        self._by_rank.remove(self._rank(entry))
        entry.used_tick = next(self._ticks)
        entry.hits = min(entry.hits + 1, MAX_HITS)
        self._by_rank.add(self._rank(entry))
        return entry.value

    def page(self, feed: str, after: int) -> Page:
        listed = list(itertools.islice(self._feeds.irange((feed, after + 1, ""), (feed, 2**63, "")), _PAGE))
        notes = [(entry_id, note.value) for _, _, entry_id in listed if (note := self.entries[entry_id].note)]
        return Page(listed[-1][1] if listed else after, notes, more=len(listed) == _PAGE)

    def admits(self, value: bytes, note: Note | None, max_cost: int) -> bool:
        return self._fits(1, _size(value, note), max_cost)

    def put(self, entry_id: str, value: bytes, now: int, note: Note | None, position: int, max_cost: int) -> int:
        """Returns how many it evicted. Room is made first, so that the new entry is never its own victim."""
        if entry_id in self.entries:
            self._drop(entry_id)
        evicted = self._make_room(1, _size(value, note), max_cost)
        tick = next(self._ticks)
        entry = self.entries[entry_id] = _Entry(entry_id, value, now, now + ttl_ms(self._policy), tick, tick)
        if note:
            entry.note, entry.position = note, position
            self._feeds.add((note.feed, position, entry_id))
        self._bytes += entry.size
        self._by_rank.add(self._rank(entry))
        self._by_due.add((entry.due_ms, entry_id))
        return evicted

    def _fits(self, entries: int, size: int, max_cost: float) -> bool:
        policy = self._policy
        return entries <= policy.max_entries and size <= policy.max_bytes and cost_of(entries, size) <= max_cost

    def _make_room(self, entries: int, size: int, max_cost: float) -> int:
        before = len(self.entries)
        while not self._fits(len(self.entries) + entries, self._bytes + size, max_cost):
            self._drop(self._by_rank[0][2])
        return before - len(self.entries)

    def _drop(self, entry_id: str) -> None:
        entry = self.entries.pop(entry_id)
        if entry.note:
            self._feeds.remove((entry.note.feed, entry.position, entry_id))
        self._bytes -= entry.size
        self._by_rank.remove(self._rank(entry))
        self._by_due.remove((entry.due_ms, entry_id))

    def _rank(self, entry: _Entry) -> tuple[int, int, str]:
        eviction = self._policy.eviction
        tick = entry.written_tick if eviction == "fifo" else entry.used_tick
        return entry.hits if eviction == "lfu" else 0, tick, entry.id


class MemoryStore:
    health = Health()

    def __init__(self, clock: Clock = time.time, capacity: int = DEFAULT_CAPACITY) -> None:
        self._capacity = capacity
        self._quotas = Quotas()
        self._used = 0
        """The cost of all shelves but the one that is open."""
        self._clock = clock
        self._generations: defaultdict[str, bytes] = defaultdict(new_generation)
        self._tallies: dict[str, tuple[float, Counter[str]]] = {}
        self._meters = Meters()
        self._positions = itertools.count(1)
        self._shelves: dict[str, _Shelf] = {}
        self._timers: dict[str, tuple[int, asyncio.TimerHandle]] = {}

    async def run(self) -> None:
        """No other process shares this store, so there is nothing to agree on."""

    async def begin(
        self, scope: Scope, ids: Sequence[str], claim: Claim | None = None, max_bytes: int | None = None
    ) -> Found:
        with self._shelf(scope) as shelf:
            shelf.settle(scope.policy, now_ms(self._clock))
            sizes = [len(shelf.entries[entry_id].value) for entry_id in ids if entry_id in shelf.entries]
            withheld = sum(sizes) if max_bytes is not None and sum(sizes) > max_bytes else 0
            values = [None if withheld else shelf.get(entry_id) for entry_id in ids]
        admission = self._meters.admit(scope, claim, not ids or len(sizes) < len(ids), self._clock()) if claim else None
        return Found(self._generations[scope.namespace], values, True, admission, withheld)

    async def renew(self, scope: Scope, claim: Claim) -> None:
        self._meters.renew(scope, claim, self._clock())

    async def finish(
        self,
        scope: Scope,
        generation: bytes,
        entries: Mapping[str, bytes],
        note: Note | None = None,
        settlement: Settlement | None = None,
    ) -> Written:
        now = now_ms(self._clock)
        if settlement:
            self._meters.settle(scope, settlement, self._clock())
        with self._shelf(scope) as shelf:
            stored, evicted = 0, shelf.settle(scope.policy, now)
            if generation == self._generations[scope.namespace]:
                self._enrol(scope)
                max_cost = self._quotas.share_of(self._capacity).allowance(shelf.cost, self._used + shelf.cost)
                for entry_id, value in entries.items():
                    if shelf.admits(value, note, max_cost):
                        evicted += shelf.put(entry_id, value, now, note, next(self._positions), max_cost)
                        stored += 1
            return Written(stored, evicted)

    async def notes(self, scope: Scope, generation: bytes, feed: str, after: int) -> Page:
        shelf = self._shelves.get(scope.namespace)
        return shelf.page(feed, after) if shelf and generation == self._generations[scope.namespace] else Page(after)

    async def tidy(self, scope: Scope) -> Holdings:
        self._enrol(scope)
        with self._shelf(scope) as shelf:
            shelf.settle(scope.policy, now_ms(self._clock))
            return shelf.holdings

    async def erase(self, scope: Scope) -> Holdings:
        self._generations[scope.namespace] = new_generation()
        self._cancel_timer(scope.namespace)
        shelf = self._shelves.pop(scope.namespace, None) or _Shelf(scope.policy)
        self._used -= shelf.cost
        shelf.expire(now_ms(self._clock))
        return shelf.holdings

    async def replicate(self, scope: Scope) -> tuple[int, int]:
        return 0, 0

    async def tally(self, scope: Scope, amounts: Mapping[str, int]) -> dict[str, int]:
        added_at, counts = self._tallies.get(scope.namespace, (0, Counter()))
        if added_at < self._clock() - scope.policy.ttl_seconds:
            counts = Counter()
        if amounts:
            counts.update(amounts)
            self._tallies[scope.namespace] = self._clock(), counts
        return dict(counts)

    async def close(self) -> None:
        for namespace in self._shelves:
            self._cancel_timer(namespace)
        self._shelves.clear()
        self._used = 0

    def _enrol(self, scope: Scope) -> None:
        self._quotas.set(scope.namespace, cost_of_quota(scope.policy))

    @contextmanager
    def _shelf(self, scope: Scope) -> Iterator[_Shelf]:
        shelf = self._shelves.get(scope.namespace) or _Shelf(scope.policy)
        self._used -= shelf.cost
        try:
            yield shelf
        finally:
            self._used += shelf.cost
        self._watch(scope.namespace, shelf)

    def _watch(self, namespace: str, shelf: _Shelf) -> None:
        """Keeps a shelf only while it has entries, with one timer that fires no later than its next expiry."""
        if not shelf.entries:
            self._cancel_timer(namespace)
            self._shelves.pop(namespace, None)
            return
        self._shelves[namespace] = shelf
        due = shelf.next_due_ms
        if namespace not in self._timers or due < self._timers[namespace][0]:
            self._cancel_timer(namespace)
            delay = (due - now_ms(self._clock)) / 1000
            # An empty context, so that the timer keeps nothing of this request alive.
            timer = asyncio.get_running_loop().call_later(delay, self._expire, namespace, context=contextvars.Context())
            self._timers[namespace] = due, timer

    def _expire(self, namespace: str) -> None:
        del self._timers[namespace]
        shelf = self._shelves[namespace]
        self._used -= shelf.cost
        shelf.expire(now_ms(self._clock))
        self._used += shelf.cost
        self._watch(namespace, shelf)

    def _cancel_timer(self, namespace: str) -> None:
        if namespace in self._timers:
            self._timers.pop(namespace)[1].cancel()
