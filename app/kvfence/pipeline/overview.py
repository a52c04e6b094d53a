"""What the admin API reports of tenants and upstreams."""

import asyncio
from collections.abc import Callable
from typing import Any

from kvfence.errors import StoreUnavailableError
from kvfence.limits.queue import Queues
from kvfence.pipeline.snapshot import Snapshot
from kvfence.store.contract import Store
from kvfence.telemetry.tally import COUNTS, Tally
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.replicas import Replica

PUBLISH_SECONDS = 1
MOST_PUBLISHED = 128
"""Tenants at a time. With thousands active, publishing all would cost as many store calls as their requests do."""
_AT_ONCE = 64


class Overview:
    def __init__(
        self, current: Callable[[], Snapshot], store: Store, tally: Tally, queues: Queues, fleet: Fleet
    ) -> None:
        self._current = current
        self._store = store
        self._tally = tally
        self._queues = queues
        self._fleet = fleet

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            await self.publish(MOST_PUBLISHED)

    async def publish(self, most: int | None = None) -> None:
        """Adds this process's counts to those in the store."""
        tenants = self._current().directory.tenants
        for names in _batches([name for name in self._tally.pending if name in tenants][:most]):
            await asyncio.gather(*[self._counts(tenants[name]) for name in names], return_exceptions=True)

    async def tenants(self) -> list[dict[str, Any]]:
        tenants = self._current().directory.tenants
        batches = [
            await asyncio.gather(*[self.tenant(tenants[name]) for name in names]) for names in _batches(sorted(tenants))
        ]
        return [figures for batch in batches for figures in batch]

    async def tenant(self, tenant: Tenant) -> dict[str, Any]:
        figures, totals = await holdings_of(self._store, tenant), await self._counts(tenant)
        counts = {name: totals.get(name, 0) for name in COUNTS}
        looked_up = counts["hits"] + counts["misses"]
        return {
            **figures,
            "disabled": tenant.disabled,
            **counts,
            "hit_rate": counts["hits"] / looked_up if looked_up else None,
        }

    def upstreams(self) -> list[dict[str, Any]]:
        return [
            {
                "upstream": name,
                "engine": engine,
                "running": self._queues.by_upstream[name].running,
                "queued": self._queues.by_upstream[name].waiting,
                "max_concurrency": replicas.upstream.policy.max_concurrency,
                "replicas": [_described(replica) for replica in replicas.by_url.values()],
            }
            for (name, engine), replicas in self._fleet.by_upstream.items()
        ]

    async def _counts(self, tenant: Tenant) -> dict[str, int]:
        pending = dict(self._tally.pending.pop(tenant.id, {}))
        try:
            return await self._store.tally(Scope(tenant), pending)
        except StoreUnavailableError:
            for name, amount in pending.items():
                self._tally.pending[tenant.id][name] += amount
            raise


async def holdings_of(store: Store, tenant: Tenant) -> dict[str, Any]:
    held = await store.tidy(Scope(tenant))
    terms = tenant.cache_policy.model_dump(include={"max_entries", "max_bytes", "ttl_seconds", "eviction"})
    return {"tenant": tenant.id, "entries": held.entries, "bytes": held.bytes, **terms}


def _described(replica: Replica) -> dict[str, Any]:
    verdicts = [
        {
            "model": one.model,
            "route": one.api.route,
            "channel": one.channel,
            "verdict": one.verdict.state,
            "reason": one.verdict.reason,
        }
        for one in (replica.watch.subjects.values() if replica.watch else ())
        if one.verdict
    ]
    return {"url": replica.url, "state": replica.state, "running": replica.in_flight, "canary": verdicts}


def _batches(names: list[str]) -> list[list[str]]:
    return [names[start : start + _AT_ONCE] for start in range(0, len(names), _AT_ONCE)]
