"""The figures that the admin API reports."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from kvfence.admin.isolation import channels_of
from kvfence.admin.plugins import PluginReports
from kvfence.admin.reasons import reasons_in, refusals_in
from kvfence.auth.accounts import NOTHING, Spend
from kvfence.auth.registration import split_subject
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.errors import StoreUnavailableError
from kvfence.limits.queue import UpstreamQueues
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.store.contract import Store
from kvfence.store.limits import LimitRequest, month_of
from kvfence.telemetry.tally import COUNTS, TenantCounts, hit_rate
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replica import Replica
from kvfence.upstream.routing import Upstream

PUBLISH_SECONDS = 1
MOST_PUBLISHED = 128
"""Tenants per round. With thousands active, publishing all could cost a store call per request."""
_BATCH_SIZE = 64


class EngineShare(NamedTuple):
    """A tenant's part of the engines' KV caches."""

    tokens: int
    pool_tokens: int


class AdminReports:
    def __init__(
        self,
        current: Callable[[], PolicySnapshot],
        store: Store,
        counts: TenantCounts,
        queues: UpstreamQueues,
        pool: UpstreamPool,
        plugins: PluginReports,
        forget: Callable[[Tenant], None],
    ) -> None:
        self._forget = forget
        self._current = current
        self._store = store
        self._local_counts = counts
        self._queues = queues
        self._pool = pool
        self._plugins = plugins

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            await self.publish(MOST_PUBLISHED)

    async def publish(self, most: int | None = None) -> None:
        """Adds this process's counts to those in the store."""
        directory = self._current().directory
        tenants = []
        for subject in self._local_counts.subjects(most):
            if (tenant := directory.find(split_subject(subject)[0])) and tenant.subject == subject:
                tenants.append(tenant)
            else:
                self._forget(directory.tenant_of(subject))  # A request of its has outlasted it.
        for batch in _batches(tenants):
            await asyncio.gather(*map(self._counts, batch), return_exceptions=True)

    async def tenants(self, tenants: list[Tenant]) -> list[dict[str, Any]]:
        batches = [await asyncio.gather(*map(self.tenant, batch)) for batch in _batches(tenants)]
        return [figures for batch in batches for figures in batch]

    async def tenant(self, tenant: Tenant) -> dict[str, Any]:
        return await cache_figures_of(self._store, tenant) | await self._recent(tenant)

    async def counts_of(self, tenants: list[Tenant]) -> list[dict[str, Any]]:
        return await asyncio.gather(*map(self._recent, tenants))

    async def month_spend(self, tenant: Tenant) -> Spend:
        """Returns what the tenant's budgets are held against."""
        request = LimitRequest("admin", False, "never", accounts=tenant.accounts)
        admission = (await self._store.begin(Scope(tenant), (), request)).admission
        self._forget_if_idle(tenant)
        counted = admission.used[0].month if admission and admission.used else NOTHING
        return Spend(*map(max, counted, tenant.spending.in_ledger(tenant.subject, "", month_of(time.time()))))

    async def _recent(self, tenant: Tenant) -> dict[str, Any]:
        totals = await self._counts(tenant)
        self._forget_if_idle(tenant)
        counts = {name: totals.get(name, 0) for name in COUNTS}
        rules = {name.removeprefix("rule:"): count for name, count in totals.items() if name.startswith("rule:")}
        return {
            **counts,
            "hit_rate": hit_rate(counts["hits"], counts["misses"], counts["bypasses"]),
            "reasons": reasons_in(totals),
            "refusal_reasons": refusals_in(totals),
            "findings_by_rule": dict(Counter(rules).most_common()),
        }

    def _forget_if_idle(self, tenant: Tenant) -> None:
        """Being listed does not earn one of 100,000 idle tenants a share of the store."""
        if tenant.registration and tenant.id not in self._current().directory.registered:
            self._store.forget(Scope(tenant))

    def engine_share(self, tenant: Tenant) -> EngineShare | None:
        """Returns None if no engine's plugin keeps count."""
        replicas = (one for each in self._pool.by_upstream.values() for one in each.by_url.values())
        # Two upstreams may name one engine.
        counting = {one.url: status for one in replicas if (status := one.plugin_status) and status.is_active}.values()
        held = sum(status.resident_tokens.get(tenant.partition, 0) for status in counting)
        return EngineShare(held, sum(one.pool_tokens * one.ranks for one in counting)) if counting else None

    def upstreams(self) -> list[dict[str, Any]]:
        return [
            {
                "upstream": name,
                "engine": engine,
                "running": self._queues.by_upstream[name].running,
                "queued": self._queues.by_upstream[name].waiting,
                "max_concurrency": replicas.upstream.policy.max_concurrency,
                "replicas": [_described(replicas.upstream, one, self._plugins) for one in replicas.by_url.values()],
                "routers": [_described(replicas.upstream, one, self._plugins) for one in replicas.routers.values()],
            }
            for (name, engine), replicas in self._pool.by_upstream.items()
        ]

    async def _counts(self, tenant: Tenant) -> dict[str, int]:
        pending = self._local_counts.take(tenant.subject)
        try:
            return await self._store.add_counts(Scope(tenant), pending)
        except StoreUnavailableError:
            self._local_counts.put_back(tenant.subject, pending)
            raise


async def cache_figures_of(store: Store, tenant: Tenant) -> dict[str, Any]:
    held = await store.tidy(Scope(tenant))
    quota = tenant.cache_policy.model_dump(include={"max_entries", "max_bytes", "ttl_seconds", "eviction"})
    return {"tenant": tenant.id, "entries": held.entries, "bytes": held.bytes, **quota}


def _described(upstream: Upstream, replica: Replica, plugins: PluginReports) -> dict[str, Any]:
    verdicts = [
        {
            "model": target.model,
            "route": target.api.route,
            "channel": target.channel,
            "verdict": target.verdict.state,
            "reason": target.verdict.reason,
        }
        for target in replica.targets
        if target.verdict
    ]
    figures = {"url": replica.url, "state": replica.state, "running": replica.in_flight}
    return {
        **figures,
        "channels": channels_of(upstream, replica),
        "canary": verdicts,
        "plugin": plugins.described(replica),
    }


def _batches(tenants: list[Tenant]) -> list[list[Tenant]]:
    return [tenants[start : start + _BATCH_SIZE] for start in range(0, len(tenants), _BATCH_SIZE)]
