"""How much of each Redis primary is for entries, how much of that is in use, and which tenants share it."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvfence.errors import StoreUnavailableError
from kvfence.policy.models import CachePolicy
from kvfence.store.redis.shard_router import ShardRouter
from kvfence.store.redis.topology import NodeAddress
from kvfence.store.shares import Quotas, cost_of_quota
from kvfence.telemetry.logs import Log

MEASURE_SECONDS = 1.0
WARN_SECONDS = 600


def capacity_of(maxmemory: int) -> int:
    """The last fifth is for limits and Redis's buffers, so that Redis itself never has to evict or refuse."""
    return maxmemory * 4 // 5


def used_of(memory: Mapping[str, Any]) -> int:
    """Takes the reply to INFO, and returns what counts against `maxmemory`."""
    return int(memory.get("used_memory", 0)) - int(memory.get("mem_not_counted_for_evict", 0))


@dataclass(slots=True)
class ShardMemory:
    quotas: Quotas = field(default_factory=Quotas)
    maxmemory: int | None = None
    """None until it has been read, and 0 if it is not set."""
    used: int = 0
    """The last reading, plus what this process has written since."""

    @property
    def largest_value(self) -> float:
        """The largest size worth sending, since a value fills Redis's buffers even if it is then refused."""
        return self.maxmemory / 8 if self.maxmemory else math.inf

    def share_text(self, cost: int) -> str:
        """Returns the argument that `lua/share.lua` takes, for a write of at most this cost."""
        if not self.maxmemory:
            return "0 0 0 0 0 " + ("0" if self.maxmemory is None else "any")
        share = self.quotas.share_of(capacity_of(self.maxmemory))
        safe_below = max(share.even - cost, 0) if self.used + cost <= share.capacity else 0
        return f"{self.maxmemory} {max(self.used, 0)} {share.capacity} {share.even} {share.lending_limit} {safe_below}"


class ShardCapacities:
    """Tenants are identified by their generation key."""

    def __init__(self, router: ShardRouter, log: Log) -> None:
        self._router = router
        self._log = log
        self._routes = router.routes
        self._policies: dict[str, CachePolicy] = {}
        self._shards: defaultdict[NodeAddress | None, ShardMemory] = defaultdict(ShardMemory)
        self._quiet_until = 0.0

    def enrol(self, key: str, policy: CachePolicy) -> ShardMemory:
        """Gives the tenant a share of its shard, and returns that shard."""
        shard = self._shard_of(key)
        if self._policies.get(key) is not policy:
            self._policies[key] = policy
            shard.quotas.set(key, cost_of_quota(policy))
        return shard

    def forget(self, key: str) -> None:
        self._shard_of(key).quotas.remove(key)
        self._policies.pop(key, None)

    def observe(self, key: str, maxmemory: int | None, is_full: bool) -> None:
        """Takes a script's report. Its `maxmemory` is None if it did not read one."""
        if maxmemory is not None:
            self._shard_of(key).maxmemory = maxmemory
        if is_full and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARN_SECONDS
            self._log.warning("store_full", maxmemory=self._shard_of(key).maxmemory or 0)

    async def keep_measuring(self) -> None:
        """Scripts cannot be relied on for this: some services refuse them INFO, and a tiny `maxmemory` stops writes."""
        while not self._router.is_closed:
            with suppress(StoreUnavailableError):
                await asyncio.gather(*map(self._measure, await self._router.primaries()), return_exceptions=True)
            await asyncio.sleep(MEASURE_SECONDS)

    async def _measure(self, address: NodeAddress) -> None:
        topology = self._router.topology
        async with asyncio.timeout(2 * topology.timeout):
            memory = await topology.memory_of(self._router.client_at(address))
        # A new object, so that writes in flight correct the former reading and not this one.
        quotas = self._shards[address].quotas
        self._shards[address] = ShardMemory(quotas, int(memory.get("maxmemory", 0)), used_of(memory))

    def _shard_of(self, key: str) -> ShardMemory:
        if self._routes is not self._router.routes:
            self._regroup()
        return self._shards[self._routes.primary_of(key)]

    def _regroup(self) -> None:
        self._routes = self._router.routes
        for shard in self._shards.values():
            shard.quotas = Quotas()
        for key, policy in self._policies.items():
            self._shard_of(key).quotas.set(key, cost_of_quota(policy))
