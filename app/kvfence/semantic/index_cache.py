"""This process's cache of vector indexes, one per scope, kept in step with the store and within a memory budget.

The store has a sealed vector record beside each entry. Format 1, inside the seal: the context (8 bytes) and the
vector's length (4 bytes), both big-endian; the vector, as little-endian 32-bit floats; the question, in UTF-8.
"""

import asyncio
import contextvars
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy

from kvfence.auth.scope import Scope
from kvfence.cache.seal import Entry, seal, unseal
from kvfence.semantic.index import IndexRow, Vector, VectorIndex
from kvfence.store.contract import Clock, Store, VectorRecord

MEMORY_BUDGET = 1024 * 2**20
IDLE_SECONDS = 900
CATCH_UP_SECONDS = 0.5
PURGE_SECONDS = 5
_INDEX_OVERHEAD = 2048
_HEAD = struct.Struct(">QI")


@dataclass
class CachedIndex:
    scope: Scope
    feed: str
    generation: bytes
    erased_at: int
    """The tenant's last erase that is known to have been complete when the index was begun."""
    index: VectorIndex = field(default_factory=VectorIndex)
    position: int = 0
    used: float = 0
    catching_up: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        return self.index.size + _INDEX_OVERHEAD


class IndexCache:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.by_feed: dict[str, CachedIndex] = {}
        """The key is the feed id, a MAC of the scope and the embedder."""
        self._store = store
        self._clock = clock

    async def index_for(self, scope: Scope, generation: bytes, feed: str) -> VectorIndex:
        """Returns the scope's index. A long catch-up, as after a restart, continues in the background meanwhile."""
        cached = self.by_feed.get(feed)
        if cached is None or cached.generation != generation or cached.scope.policy != scope.policy:
            self._drop(feed)
            cached = self.by_feed[feed] = CachedIndex(scope, feed, generation, self._settled_erase(scope))
        cached.used = self._clock()
        if cached.catching_up is None or cached.catching_up.done():
            cached.catching_up = asyncio.create_task(self._catch_up(cached), context=contextvars.Context())
        await asyncio.wait([cached.catching_up], timeout=CATCH_UP_SECONDS)
        return cached.index

    async def sweep(self) -> None:
        """Drops expired rows, and indexes that are empty, idle or erased, even by another replica."""
        generations: dict[str, bytes] = {}
        for cached in list(self.by_feed.values()):
            namespace = cached.scope.namespace
            if namespace not in generations:
                generations[namespace] = (await self._store.begin(cached.scope, ())).generation
            self._trim(cached)
            is_empty = not cached.index and bool(cached.catching_up and cached.catching_up.done())
            is_erased = (cached.generation, cached.erased_at) != (generations[namespace], cached.scope.erasures.latest)
            if is_empty or is_erased or cached.used < self._clock() - IDLE_SECONDS:
                self._drop(cached.feed)
        self._fit_budget()

    def _settled_erase(self, scope: Scope) -> int:
        """An index that is begun while an erase still deletes may take in its vectors, so a sweep drops it."""
        latest = scope.erasures.latest
        return latest if latest < (self._clock() - PURGE_SECONDS) * 1000 else 0

    def keep_only(self, scopes: dict[str, Scope]) -> None:
        """Drops each index whose tenant is not in `scopes`, or whose policy has changed, since it holds the old TTL."""
        for cached in list(self.by_feed.values()):
            now = scopes.get(cached.scope.namespace)
            if now is None or now.policy != cached.scope.policy:
                self._drop(cached.feed)

    async def _catch_up(self, cached: CachedIndex) -> None:
        more = True
        while more:
            page = await self._store.vectors(cached.scope, cached.generation, cached.feed, cached.position)
            cached.position, more = page.position, page.more
            for entry_id, sealed in page.vectors:
                if opened := open_record(cached.scope, cached.generation, cached.feed, entry_id, sealed):
                    cached.index.add(*opened)
            self._trim(cached)
            await asyncio.sleep(0)

    def _trim(self, cached: CachedIndex) -> None:
        policy, index = cached.scope.policy, cached.index
        # The store does not announce evictions, so there is room for as many dead rows as live ones.
        most = 2 * policy.max_entries if index.size <= MEMORY_BUDGET // 2 else len(index) // 5
        index.trim(self._clock() - policy.ttl_seconds, most)

    def _fit_budget(self) -> None:
        """Evicts from the tenant that uses the most memory, so a small tenant never loses its index to a large one."""
        sizes: Counter[str] = Counter()
        oldest_last: dict[str, list[CachedIndex]] = {}
        for cached in sorted(self.by_feed.values(), key=lambda cached: -cached.used):
            sizes[cached.scope.namespace] += cached.size
            oldest_last.setdefault(cached.scope.namespace, []).append(cached)
        while sizes.total() > MEMORY_BUDGET:
            ((namespace, _),) = sizes.most_common(1)
            cached = oldest_last[namespace].pop()
            sizes[namespace] -= cached.size
            self._drop(cached.feed)

    def _drop(self, feed: str) -> None:
        with suppress(KeyError):
            if task := self.by_feed.pop(feed).catching_up:
                task.cancel()


def seal_record(
    scope: Scope, generation: bytes, feed: str, row: IndexRow, context: int, vector: Vector
) -> VectorRecord:
    payload = _HEAD.pack(context, len(vector)) + vector.astype("<f4").tobytes() + row.question.encode()
    return VectorRecord(feed, seal(_key(scope, generation, feed, row.entry_id), Entry(payload, row.written, "")))


def open_record(
    scope: Scope, generation: bytes, feed: str, entry_id: str, sealed: bytes
) -> tuple[IndexRow, int, Vector] | None:
    entry = unseal(_key(scope, generation, feed, entry_id), sealed)
    if entry is None:
        return None
    context, length = _HEAD.unpack_from(entry.payload)
    vector = numpy.frombuffer(entry.payload, "<f4", length, _HEAD.size)
    return IndexRow(entry_id, entry.payload[_HEAD.size + vector.nbytes :].decode(), entry.written), context, vector


def _key(scope: Scope, generation: bytes, feed: str, entry_id: str) -> bytes:
    return scope.sealing_key(generation, f"note {feed} {entry_id}")
