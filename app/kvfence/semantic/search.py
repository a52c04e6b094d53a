"""Embeds a question, and finds stored questions that mean the same."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvfence.cache.lookup import CacheOutcome, Lookup
from kvfence.cache.responses import ResponseCache
from kvfence.errors import KvfenceError
from kvfence.resources.cpu import CpuShare
from kvfence.semantic.embedders import Embedder, RemoteEmbedder
from kvfence.semantic.index import IndexRow, Vector
from kvfence.semantic.index_cache import IndexCache, seal_record
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.language import is_comparable
from kvfence.semantic.models import SemanticModels
from kvfence.store.contract import Clock, Store
from kvfence.telemetry.logs import Log
from kvfence.upstream.pool import TakeSlot, UpstreamPool

LOOKUP_SECONDS = 2.0
MAX_LOOKUPS_PER_TENANT = 32
THREADS = 2
_WARNING_INTERVAL_SECONDS = 60

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    context_id: str
    """A MAC of everything else in the request, which has to be identical."""

    @property
    def context(self) -> int:
        return int(self.context_id[:16], 16) | 1


class SemanticSearch:
    def __init__(self, cache: ResponseCache, store: Store, pool: UpstreamPool, clock: Clock, log: Log) -> None:
        self.indexes = IndexCache(store, clock)
        self._cache = cache
        self._pool = pool
        self._clock = clock
        self._log = log
        self._threads = ThreadPoolExecutor(THREADS, "kvfence-embedder")
        self._cpu_shares: defaultdict[str, CpuShare] = defaultdict(lambda: CpuShare(self._threads))
        self._in_flight: Counter[str] = Counter()
        self._quiet_until = 0.0

    async def look_up(self, lookup: Lookup, question: Query, models: SemanticModels, take_slot: TakeSlot) -> None:
        """Turns a miss into a hit, or gives the lookup a vector record to store. Any failure leaves a plain miss."""
        namespace = lookup.scope.namespace
        if self._in_flight[namespace] >= MAX_LOOKUPS_PER_TENANT or not is_comparable(question.text):
            return
        self._in_flight[namespace] += 1
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                await self._look_up(lookup, question, models, take_slot)
        except Exception as error:
            if self._clock() >= self._quiet_until:
                self._quiet_until = self._clock() + _WARNING_INTERVAL_SECONDS
                cause = getattr(error, "code", None) if isinstance(error, KvfenceError) else None
                self._log.warning("embedder_failed", cause=cause or type(error).__name__)
        finally:
            self._in_flight[namespace] -= 1

    def forget(self, namespace: str) -> None:
        if not self._in_flight[namespace]:
            del self._in_flight[namespace]
            self._cpu_shares.pop(namespace, None)

    def close(self) -> None:
        self.indexes.keep_only({})
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _look_up(self, lookup: Lookup, question: Query, models: SemanticModels, take_slot: TakeSlot) -> None:
        scope, generation = lookup.scope, lookup.generation
        vector = await self._embed(lookup, question.text, models.embedder, take_slot)
        if vector is None:
            return
        feed = scope.entry_id(b"feed", models.embedder.identity)
        entry_id = lookup.ids[0]
        lookup.on_embedded(
            lambda written: seal_record(
                scope, generation, feed, IndexRow(entry_id, question.text, written), question.context, vector
            )
        )
        if lookup.outcome is not CacheOutcome.MISS:
            return
        index = await self.indexes.index_for(scope, generation, feed)
        threshold = (scope.policy.semantic and scope.policy.semantic.threshold) or DEFAULT_THRESHOLD
        search = partial(index.view().nearest, vector, question.context, threshold)
        for row, similarity in await self._in_thread(lookup, search) if index else ():
            judge = partial(models.judge.same_question, question.text, row.question, similarity)
            if not await self._in_thread(lookup, judge):
                continue
            await self._cache.open_similar(lookup, row.entry_id)
            if lookup.is_hit:
                # The hit is not stored under its new wording, or meaning could drift from one rewording to the next.
                return
            if lookup.outcome is CacheOutcome.MISS and not lookup.reason:
                index.remove(row.entry_id)

    async def _embed(self, lookup: Lookup, text: str, embedder: Embedder, take_slot: TakeSlot) -> Vector | None:
        if isinstance(embedder, RemoteEmbedder):
            salt = lookup.engine_salt(self._clock())
            return await embedder.embed(self._pool, take_slot, text, salt)
        return await self._in_thread(lookup, lambda: embedder.embed(text))

    async def _in_thread(self, lookup: Lookup, work: Callable[[], Result]) -> Result:
        """Runs `work` in the thread pool. A tenant has one job there at a time, so tenants take turns."""
        return await self._cpu_shares[lookup.scope.namespace].in_thread(work)
