"""Erases a tenant's blocks from the KV cache of every replica that it can reach."""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.errors import RequestError
from kvfence.upstream.canary.runner import FIRST_VERDICT_SECONDS, WAITING_TICK_SECONDS
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.engine_replica import EngineReplica
from kvfence.upstream.plugin.calls import CALL_SECONDS, erase_partition, unconfirmed
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replicas import ReplicaSet
from kvfence.upstream.routing import Upstream


class EngineEraser:
    def __init__(self, client: UpstreamClient, pool: UpstreamPool) -> None:
        self._client = client
        self._pool = pool
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, tenant: Tenant) -> list[Json]:
        """Returns each replica's part of the receipt."""
        await asyncio.gather(*(self._until_known(one.upstream) for one in self._sets_for(tenant)))
        sets = self._sets_for(tenant)
        unresolved = [
            {"upstream": one.upstream.name, "url": name, **unconfirmed("The name has no address."), "connectors": []}
            for one in sets
            for name in one.unresolved
        ]
        parts = (self._receipt_part(one, replica, tenant) for one in sets for replica in one.by_url.values())
        return [*await asyncio.gather(*parts), *unresolved]

    def connectors_for(self, tenant: Tenant) -> set[str]:
        """Returns the KV connectors that the plugin last named, on the replicas that the tenant can reach."""
        engines = (one for replicas in self._sets_for(tenant) for one in replicas.by_url.values())
        return {name for engine in engines for name in engine.plugin.last_known.connectors}

    def _sets_for(self, tenant: Tenant) -> list[ReplicaSet]:
        return [one for one in self._pool.by_upstream.values() if one.upstream.policy.dedicated_to in (None, tenant.id)]

    async def _until_known(self, upstream: Upstream) -> None:
        with suppress(RequestError):  # A reload has replaced the upstream meanwhile.
            await self._pool.known_replicas(upstream)

    async def _receipt_part(self, replicas: ReplicaSet, replica: EngineReplica, tenant: Tenant) -> Json:
        upstream, outcome = replicas.upstream, unconfirmed("The engine cannot be reached.")
        if replicas.discovery.is_recognised or upstream.engine.has_plugin:
            await _until_pods_counted(replica)
            outcome = await self._erase(upstream, replica, tenant)
        known = replica.plugin.last_known
        has_said = replica.plugin.has_answered and replicas.discovery.is_recognised
        if known.is_active or (has_said and outcome["has_plugin"] is None):
            outcome["has_plugin"] = known.is_active
        connectors = list(outcome.get("connectors") or known.connectors)
        return {"upstream": upstream.name, "url": replica.url, **outcome, "connectors": connectors}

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
            return unconfirmed("This tenant's earlier erases were still under way.")
        return outcome


async def _until_pods_counted(replica: EngineReplica) -> None:
    """Waits for every route's count, since one alone may be too low, and one pod's word would then pass for all."""
    with suppress(TimeoutError):
        async with asyncio.timeout(FIRST_VERDICT_SECONDS):
            while replica.may_hide_uncounted_pods:  # noqa: ASYNC110
                await asyncio.sleep(WAITING_TICK_SECONDS)
