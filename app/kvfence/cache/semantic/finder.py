"""The way in to the semantic cache. It imports the rest only once a policy turns it on."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from kvfence.cache.outcome import Outcome, Reason
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.semantic.models import Models
from kvfence.protocol.call import Call
from kvfence.store.contract import Clock, Store
from kvfence.telemetry.logs import Log
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant
from kvfence.upstream.fleet import Fleet, TakeTurn

if TYPE_CHECKING:
    from kvfence.cache.semantic.engine import SemanticEngine

SWEEP_SECONDS = 2


class SemanticFinder:
    def __init__(self, cache: ResponseCache, store: Store, fleet: Fleet, clock: Clock, log: Log) -> None:
        self._parts = (cache, store, fleet, clock, log)
        self.engine: SemanticEngine | None = None

    async def look_up(
        self, lookup: Lookup, call: Call, id_of: Callable[[bytes], str], models: Models | None, turn: TakeTurn
    ) -> None:
        """For a request that the exact cache did not answer."""
        wanted = lookup.scope.policy.semantic and lookup.outcome in (Outcome.MISS, Outcome.REQUEST)
        if not (models and wanted) or lookup.reason is Reason.STORE_UNAVAILABLE or not (asked := call.question()):
            return
        from kvfence.cache.semantic.engine import Query, SemanticEngine

        self.engine = self.engine or SemanticEngine(*self._parts)
        text, rest = asked
        await self.engine.look_up(lookup, Query(text, id_of(b"context " + rest)), models, turn)

    def apply(self, tenants: Iterable[Tenant]) -> None:
        if self.engine:
            scopes = [Scope(tenant) for tenant in tenants if tenant.cache_policy.semantic]
            self.engine.shelf.keep_only({scope.namespace: scope for scope in scopes})

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if self.engine:
                await self.engine.shelf.sweep()

    def close(self) -> None:
        if self.engine:
            self.engine.close()
