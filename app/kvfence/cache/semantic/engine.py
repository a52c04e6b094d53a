"""Embeds a question, and finds the stored ones that ask the same."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvfence.cache.outcome import Outcome
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.semantic.embedders import Embedder, RemoteEmbedder
from kvfence.cache.semantic.index import Row, Vector
from kvfence.cache.semantic.models import Models
from kvfence.cache.semantic.notes import sealed_note
from kvfence.cache.semantic.shelf import Shelf
from kvfence.errors import KvfenceError
from kvfence.meaning import DEFAULT_THRESHOLD
from kvfence.meaning.judge import same_question
from kvfence.meaning.language import is_comparable
from kvfence.store.contract import Clock, Store
from kvfence.telemetry.logs import Log
from kvfence.tenancy.offload import Offloader
from kvfence.upstream.fleet import Fleet, TakeTurn

LOOKUP_SECONDS = 2.0
MAX_LOOKUPS_PER_TENANT = 32
THREADS = 2
_COMPLAIN_EVERY_SECONDS = 60

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    context_id: str
    """A MAC of everything else in the request, which has to be identical."""

    @property
    def context(self) -> int:
        return int(self.context_id[:16], 16) | 1


class SemanticEngine:
    def __init__(self, cache: ResponseCache, store: Store, fleet: Fleet, clock: Clock, log: Log) -> None:
        self.shelf = Shelf(store, clock)
        self._cache = cache
        self._fleet = fleet
        self._clock = clock
        self._log = log
        self._threads = ThreadPoolExecutor(THREADS, "kvfence-embedder")
        self._turns: defaultdict[str, Offloader] = defaultdict(lambda: Offloader(self._threads))
        self._in_flight: Counter[str] = Counter()
        self._quiet_until = 0.0

    async def look_up(self, lookup: Lookup, question: Query, models: Models, turn: TakeTurn) -> None:
        """Turns the miss into a hit, or leaves it with the note to store. Any failure leaves it a plain miss."""
        namespace = lookup.scope.namespace
        if self._in_flight[namespace] >= MAX_LOOKUPS_PER_TENANT or not is_comparable(question.text):
            return
        self._in_flight[namespace] += 1
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                await self._look_up(lookup, question, models, turn)
        except Exception as error:
            if self._clock() >= self._quiet_until:
                self._quiet_until = self._clock() + _COMPLAIN_EVERY_SECONDS
                cause = getattr(error, "code", None) if isinstance(error, KvfenceError) else None
                self._log.warning("embedder_failed", cause=cause or type(error).__name__)
        finally:
            self._in_flight[namespace] -= 1

    def close(self) -> None:
        self.shelf.keep_only({})
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _look_up(self, lookup: Lookup, question: Query, models: Models, turn: TakeTurn) -> None:
        scope, generation = lookup.scope, lookup.generation
        vector = await self._embed(lookup, question.text, models.embedder, turn)
        if vector is None:
            return
        feed = scope.entry_id(b"feed", models.embedder.identity)
        lookup.note = lambda written: sealed_note(
            scope, generation, feed, Row(lookup.ids[0], question.text, written), question.context, vector
        )
        if lookup.outcome is not Outcome.MISS:
            return
        index = await self.shelf.index_for(scope, generation, feed)
        threshold = (scope.policy.semantic and scope.policy.semantic.threshold) or DEFAULT_THRESHOLD
        search = partial(index.view().nearest, vector, question.context, threshold)
        for row, similarity in await self._in_thread(lookup, search) if index else ():
            judge = partial(same_question, question.text, row.question, models.entailment, similarity)
            if not await self._in_thread(lookup, judge):
                continue
            if await self._cache.adopt(lookup, row.entry_id):
                return
            if lookup.outcome is Outcome.MISS and not lookup.reason:
                index.remove(row.entry_id)

    async def _embed(self, lookup: Lookup, text: str, embedder: Embedder, turn: TakeTurn) -> Vector | None:
        if isinstance(embedder, RemoteEmbedder):
            salt = lookup.scope.engine_salt(lookup.generation, self._clock())
            return await embedder.embed(self._fleet, turn, text, salt)
        return await self._in_thread(lookup, lambda: embedder.embed(text))

    async def _in_thread(self, lookup: Lookup, work: Callable[[], Result]) -> Result:
        """A tenant has one job in the pool at a time, so tenants take turns."""
        return await self._turns[lookup.scope.namespace].in_thread(work)
