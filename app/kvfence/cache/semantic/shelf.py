"""This process's indexes: one for each scope, kept up with the store and within a budget of memory."""

import asyncio
import contextvars
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from kvfence.cache.semantic.index import Index
from kvfence.cache.semantic.notes import opened_note
from kvfence.store.contract import Clock, Store
from kvfence.tenancy.scope import Scope

MEMORY_BUDGET = 1024 * 2**20
IDLE_SECONDS = 900
CATCH_UP_SECONDS = 0.5
_INDEX_OVERHEAD = 2048


@dataclass
class Held:
    scope: Scope
    feed: str
    generation: bytes
    index: Index = field(default_factory=Index)
    position: int = 0
    used: float = 0
    catching_up: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        return self.index.size + _INDEX_OVERHEAD


class Shelf:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.held: dict[str, Held] = {}
        """By feed, which is a MAC of the scope and the embedder."""
        self._store = store
        self._clock = clock

    async def index_for(self, scope: Scope, generation: bytes, feed: str) -> Index:
        """A long catch-up, as after a restart, goes on in the background while requests search what is there."""
        held = self.held.get(feed)
        if held is None or held.generation != generation or held.scope.policy != scope.policy:
            self._drop(feed)
            held = self.held[feed] = Held(scope, feed, generation)
        held.used = self._clock()
        if held.catching_up is None or held.catching_up.done():
            held.catching_up = asyncio.create_task(self._catch_up(held), context=contextvars.Context())
        await asyncio.wait([held.catching_up], timeout=CATCH_UP_SECONDS)
        return held.index

    async def sweep(self) -> None:
        """Drops what has expired, gone idle or been erased, even through another replica."""
        generations: dict[str, bytes] = {}
        for held in list(self.held.values()):
            namespace = held.scope.namespace
            if namespace not in generations:
                generations[namespace] = (await self._store.begin(held.scope, ())).generation
            self._trim(held)
            is_empty = not held.index and bool(held.catching_up and held.catching_up.done())
            if is_empty or held.generation != generations[namespace] or held.used < self._clock() - IDLE_SECONDS:
                self._drop(held.feed)
        self._fit_budget()

    def keep_only(self, scopes: dict[str, Scope]) -> None:
        """After a reload. An index holds its old TTL, so one whose policy has changed is built again."""
        for held in list(self.held.values()):
            now = scopes.get(held.scope.namespace)
            if now is None or now.policy != held.scope.policy:
                self._drop(held.feed)

    async def _catch_up(self, held: Held) -> None:
        more = True
        while more:
            page = await self._store.notes(held.scope, held.generation, held.feed, held.position)
            held.position, more = page.position, page.more
            for entry_id, sealed in page.notes:
                if opened := opened_note(held.scope, held.generation, held.feed, entry_id, sealed):
                    held.index.add(*opened)
            self._trim(held)
            await asyncio.sleep(0)

    def _trim(self, held: Held) -> None:
        policy, index = held.scope.policy, held.index
        # The store does not announce evictions, so there is room for as many dead rows as live ones.
        most = 2 * policy.max_entries if index.size <= MEMORY_BUDGET // 2 else len(index) // 5
        index.trim(self._clock() - policy.ttl_seconds, most)

    def _fit_budget(self) -> None:
        """The tenant that holds most gives way, so a small one never loses its index to a large one."""
        sizes: Counter[str] = Counter()
        oldest_last: dict[str, list[Held]] = {}
        for held in sorted(self.held.values(), key=lambda held: -held.used):
            sizes[held.scope.namespace] += held.size
            oldest_last.setdefault(held.scope.namespace, []).append(held)
        while sizes.total() > MEMORY_BUDGET:
            ((namespace, _),) = sizes.most_common(1)
            held = oldest_last[namespace].pop()
            sizes[namespace] -= held.size
            self._drop(held.feed)

    def _drop(self, feed: str) -> None:
        with suppress(KeyError):
            if task := self.held.pop(feed).catching_up:
                task.cancel()
