"""Erases a tenant's blocks from the KV cache of every replica that it can reach."""

import asyncio
from weakref import WeakValueDictionary

from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.engine_replica import EngineReplica
from kvfence.upstream.plugin.calls import CALL_SECONDS, erase_partition
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.routing import Upstream


class EngineEraser:
    def __init__(self, client: UpstreamClient, pool: UpstreamPool) -> None:
        self._client = client
        self._pool = pool
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, tenant: Tenant) -> list[Json]:
        """Returns each replica's part of the receipt."""
        return await asyncio.gather(*(self._erase(*place, tenant) for place in self._replicas_for(tenant)))

    def connectors_for(self, tenant: Tenant) -> set[str]:
        """Returns the KV connectors that the plugin last named, on the replicas that the tenant can reach."""
        return {name for _, replica in self._replicas_for(tenant) for name in replica.plugin.last_known.connectors}

    def _replicas_for(self, tenant: Tenant) -> list[tuple[Upstream, EngineReplica]]:
        return [
            (replicas.upstream, replica)
            for replicas in self._pool.by_upstream.values()
            if replicas.upstream.policy.dedicated_to in (None, tenant.id)
            for replica in replicas.by_url.values()
        ]

    async def _erase(self, upstream: Upstream, replica: EngineReplica, tenant: Tenant) -> Json:
        turn = self._locks.setdefault((tenant.id, replica.url), asyncio.Lock())
        try:
            # The engine does this between two steps, so a tenant may have only one call there at a time.
            async with asyncio.timeout(2 * CALL_SECONDS), turn:
                # While the secret is being rotated, the tenant has a partition under each.
                for each in filter(None, (tenant.successor, tenant)):
                    outcome = await erase_partition(self._client, upstream, replica.url, each.partition, replica.pods)
                    if not outcome["confirmed"]:
                        break
        except TimeoutError:
            outcome = {"confirmed": False, "reason": "This tenant's earlier erases were still under way."}
        known = replica.plugin.last_known
        has_plugin, connectors = outcome["confirmed"] or known.is_active, outcome.get("connectors") or known.connectors
        where = {"upstream": upstream.name, "url": replica.url}
        return {**where, "has_plugin": has_plugin, **outcome, "connectors": list(connectors)}
