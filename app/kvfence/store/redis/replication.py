"""How many replicas a primary should have, and how many of them have its writes."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import RedisError

from kvfence.errors import StoreUnavailableError
from kvfence.store.redis.shard_router import ShardRouter
from kvfence.store.redis.topology import NodeAddress

WAIT_SECONDS = 0.8
REMEMBER_SECONDS = 24 * 3600

REWRITE = "return redis.call('PEXPIRE', KEYS[1], 60000) + redis.call('PERSIST', KEYS[1])"
"""WAIT covers only writes up to its own connection's last. This write changes nothing, and works when Redis is full."""


class Replication:
    def __init__(self, router: ShardRouter) -> None:
        self._router = router
        self._topology = router.topology
        self._seen: defaultdict[NodeAddress | None, dict[int, float]] = defaultdict(dict)
        """For each primary, when it last had each number of replicas."""

    async def count_all(self) -> None:
        """Records each primary's number of replicas, since a primary forgets a replica once it disconnects."""
        await asyncio.gather(*map(self._count_connected, self._router.routes.primaries), return_exceptions=True)

    async def confirm(self, key: str) -> tuple[int, int]:
        """Takes a generation key. Returns how many replicas have every write so far, and how many should."""
        try:
            await self._router.primaries()
            address = self._router.routes.primary_of(key)
            client = self._router.client_at(address)
            connected = await self._count_connected(address)
            acknowledged = await self._wait(client, key, connected) if connected else 0
            return acknowledged, max(connected, acknowledged, await self._expected(address, client))
        except (StoreUnavailableError, RedisError, OSError):
            self._router.errors += 1
            raise StoreUnavailableError from None

    async def _count_connected(self, address: NodeAddress | None) -> int:
        async with asyncio.timeout(self._topology.timeout):
            connected = int((await self._router.client_at(address).info("replication"))["connected_slaves"])
        self._seen[address][connected] = time.monotonic()
        return connected

    async def _expected(self, address: NodeAddress | None, client: Redis) -> int:
        if self._topology.replicas is not None:
            return self._topology.replicas
        with suppress(RedisError, OSError):
            async with asyncio.timeout(2 * self._topology.timeout):
                if (registered := await self._topology.registered_replicas(client)) is not None:
                    return registered
        since = time.monotonic() - REMEMBER_SECONDS
        return max(count for count, seen_at in self._seen[address].items() if seen_at >= since)

    async def _wait(self, client: Redis, key: str, connected: int) -> int:
        """Uses a different connection from the shard client's pipeline, since WAIT blocks its connection."""
        timeout = self._topology.timeout
        pipeline = client.pipeline(transaction=False)
        pipeline.execute_command("EVAL", REWRITE, *self._topology.declared_keys(key))
        pipeline.execute_command("WAIT", connected, max(1, int(WAIT_SECONDS * min(1, timeout) * 1000)))
        async with asyncio.timeout(WAIT_SECONDS + timeout):
            written, acknowledged = await pipeline.execute()
        if not written:
            raise StoreUnavailableError
        return int(acknowledged)
