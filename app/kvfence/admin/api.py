"""The routes of the admin API, and the figures that they report. `server/apps.py` requires the admin key."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request

from kvfence.admin.plugins import PluginReports
from kvfence.apis.content import Json
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.cache.retention import Erase, require_no_parameters
from kvfence.errors import RequestError, StoreUnavailableError
from kvfence.limits.queue import UpstreamQueues
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.live import LivePolicy
from kvfence.store.contract import Store
from kvfence.telemetry.counts import COUNTS, TenantCounts
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replicas import Replica

PUBLISH_SECONDS = 1
MOST_PUBLISHED = 128
"""Tenants per round. With thousands active, publishing all could cost a store call per request."""
_BATCH_SIZE = 64


class AdminReports:
    def __init__(
        self,
        current: Callable[[], PolicySnapshot],
        store: Store,
        counts: TenantCounts,
        queues: UpstreamQueues,
        pool: UpstreamPool,
        plugins: PluginReports,
    ) -> None:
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
        tenants = self._current().directory.tenants
        for names in _batches([name for name in self._local_counts.pending if name in tenants][:most]):
            await asyncio.gather(*[self._counts(tenants[name]) for name in names], return_exceptions=True)

    async def tenants(self) -> list[dict[str, Any]]:
        tenants = self._current().directory.tenants
        batches = [
            await asyncio.gather(*[self.tenant(tenants[name]) for name in names]) for names in _batches(sorted(tenants))
        ]
        return [figures for batch in batches for figures in batch]

    async def tenant(self, tenant: Tenant) -> dict[str, Any]:
        figures, totals = await cache_figures_of(self._store, tenant), await self._counts(tenant)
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
                "replicas": [_described(replica, self._plugins) for replica in replicas.by_url.values()],
            }
            for (name, engine), replicas in self._pool.by_upstream.items()
        ]

    async def _counts(self, tenant: Tenant) -> dict[str, int]:
        pending = dict(self._local_counts.pending.pop(tenant.id, {}))
        try:
            return await self._store.add_counts(Scope(tenant), pending)
        except StoreUnavailableError:
            for name, amount in pending.items():
                self._local_counts.pending[tenant.id][name] += amount
            raise


async def cache_figures_of(store: Store, tenant: Tenant) -> dict[str, Any]:
    held = await store.tidy(Scope(tenant))
    quota = tenant.cache_policy.model_dump(include={"max_entries", "max_bytes", "ttl_seconds", "eviction"})
    return {"tenant": tenant.id, "entries": held.entries, "bytes": held.bytes, **quota}


def _described(replica: Replica, plugins: PluginReports) -> dict[str, Any]:
    verdicts = [
        {
            "model": target.model,
            "route": target.api.route,
            "channel": target.channel,
            "verdict": target.verdict.state,
            "reason": target.verdict.reason,
        }
        for target in (replica.monitor.targets.values() if replica.monitor else ())
        if target.verdict
    ]
    figures = {"url": replica.url, "state": replica.state, "running": replica.in_flight}
    return {**figures, "canary": verdicts, "plugin": plugins.described(replica)}


def _batches(names: list[str]) -> list[list[str]]:
    return [names[start : start + _BATCH_SIZE] for start in range(0, len(names), _BATCH_SIZE)]


def admin_api(reports: AdminReports, policy: LivePolicy[PolicySnapshot], erase: Erase) -> APIRouter:
    api = APIRouter()

    def tenant_named(name: str) -> Tenant:
        return policy.current.directory.tenant_named(name)

    @api.get("/policy", summary="The policy in force in this process, and why its files were rejected, if they were")
    async def policy_state() -> Json:
        rejection = policy.rejection
        state = {"fingerprint": policy.current.fingerprint, "stale": rejection is not None}
        return {"policy": state | (rejection._asdict() if rejection else {})}

    @api.get("/tenants", summary="Every tenant's figures, summed over replicas")
    async def tenants() -> Json:
        return {"tenants": await reports.tenants()}

    @api.delete("/tenants/{id:path}/cache", summary="Erase a tenant, even one that has left the policy")
    async def erase_tenant(request: Request, id: str) -> Json:
        require_no_parameters(request.url.query, request.headers)
        tenant = tenant_named(id)
        return {**await erase(tenant, "admin"), "in_policy": tenant.in_policy}

    @api.get("/tenants/{id:path}", summary="One tenant's figures")
    async def one_tenant(id: str) -> Json:
        tenant = tenant_named(id)
        if not tenant.in_policy:
            raise RequestError(404, "tenant_not_found", "The policy has no such tenant. GET /tenants lists them.")
        return await reports.tenant(tenant)

    @api.get("/upstreams", summary="Each upstream's health, queue and verdicts, as this process sees them")
    async def upstreams() -> Json:
        return {"upstreams": reports.upstreams()}

    return api
