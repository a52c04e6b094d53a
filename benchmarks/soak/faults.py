"""Redis in each topology, and the things that happen to it. Each fault lasts while its `with` block does."""

import asyncio
import random
import signal
from contextlib import asynccontextmanager, suppress

from redis.asyncio import Redis
from redis.crc import key_slot
from redis.exceptions import ResponseError

from tests.support.gateway import eventually
from tests.support.redis import free_port, kill, redis_server

HOST, SLOTS = "127.0.0.1", 16384
SETTLE_SECONDS = 60
CONFIG = "maxmemory 64mb\nrepl-diskless-sync-delay 0\nrepl-diskless-load swapdb\n"
"""The tenants' quotas do not fit in it."""


async def start(stack, *arguments, config=CONFIG, port=None):
    return await asyncio.to_thread(stack.enter_context, redis_server(*arguments, port=port, config=config))


async def ask(server, *command):
    async with Redis(host=HOST, port=server.port, protocol=2) as redis:
        return await redis.execute_command(*command)


@asynccontextmanager
async def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class Standalone:
    def __init__(self, stack):
        self._stack = stack
        self.faults = [self.paused, self.killed, self.flushed, self.scripts_flushed]

    async def start(self):
        self._server = await start(self._stack)
        return self._server.url

    def paused(self):
        return frozen(self._server)

    @asynccontextmanager
    async def killed(self):
        kill(self._server)
        yield
        self._server = await start(self._stack, port=self._server.port)

    @asynccontextmanager
    async def flushed(self):
        await ask(self._server, "FLUSHALL")
        yield

    @asynccontextmanager
    async def scripts_flushed(self):
        await ask(self._server, "SCRIPT", "FLUSH")
        yield


class Sentinel:
    """A primary, a replica and a sentinel. The two servers change places with every fault."""

    def __init__(self, stack):
        self._stack = stack
        self.faults = [self.failed_over, self.primary_killed]

    async def start(self):
        self._primary = await start(self._stack)
        self._replica = await start(self._stack, "--replicaof", HOST, str(self._primary.port))
        watch = f"sentinel monitor main {HOST} {self._primary.port} 1\n"
        self._sentinel = await start(self._stack, "--sentinel", config=watch)
        # Redis 6.2 lacks this command, and only takes longer.
        with suppress(ResponseError):
            await self._tell("DEBUG", "info-period", 200, "ping-period", 100, "publish-period", 200)
            # After a stall of two seconds, it would do nothing for thirty.
            await self._tell("DEBUG", "tilt-trigger", SETTLE_SECONDS * 1000)
        await eventually(self._has_settled, SETTLE_SECONDS)
        return f"redis+sentinel://{HOST}:{self._sentinel.port}/main"

    @asynccontextmanager
    async def failed_over(self):
        """The former primary goes on taking writes for a while, which are then lost."""
        await eventually(self._fails_over, SETTLE_SECONDS)
        self._primary, self._replica = self._replica, self._primary
        yield
        await eventually(self._has_settled, SETTLE_SECONDS)

    @asynccontextmanager
    async def primary_killed(self):
        kill(self._primary)
        # These are this short only now, so that a busy machine neither causes a failover nor aborts one for good.
        await self._tell("SET", "main", "down-after-milliseconds", 500, "failover-timeout", 2000)
        self._primary, self._replica = self._replica, self._primary
        yield
        await eventually(self._is_promoted, SETTLE_SECONDS)
        await self._tell("SET", "main", "down-after-milliseconds", 30_000, "failover-timeout", 180_000)
        self._replica = await start(self._stack, "--replicaof", HOST, str(self._primary.port), port=self._replica.port)
        await eventually(self._has_settled, SETTLE_SECONDS)

    async def _tell(self, *command):
        return await ask(self._sentinel, "SENTINEL", *command)

    async def _fails_over(self):
        with suppress(ResponseError):
            return await self._tell("FAILOVER", "main")

    async def _is_promoted(self):
        _, port = await self._tell("GET-MASTER-ADDR-BY-NAME", "main")
        return int(port) == self._primary.port

    async def _has_settled(self):
        await asyncio.sleep(0.1)
        replicas = [dict(zip(flat[::2], flat[1::2], strict=True)) for flat in await self._tell("REPLICAS", "main")]
        states = [(int(each[b"port"]), each[b"flags"], each[b"master-link-status"]) for each in replicas]
        return states == [(self._replica.port, b"slave", b"ok")] and await self._is_promoted()


class Cluster:
    """Three primaries."""

    def __init__(self, stack):
        self._stack = stack
        self.faults = [self.resharded, self.shard_paused]

    async def start(self):
        config = CONFIG + "cluster-enabled yes\ncluster-require-full-coverage no\ncluster-node-timeout 60000\n"
        buses = [free_port() for _ in range(3)]
        self._nodes = [await start(self._stack, "--cluster-port", str(bus), config=config) for bus in buses]
        for index, node in enumerate(self._nodes):
            await ask(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            await ask(node, "CLUSTER", "ADDSLOTS", *range(index * SLOTS // 3, (index + 1) * SLOTS // 3))
        for index, node in enumerate(self._nodes):
            await ask(node, "CLUSTER", "MEET", HOST, self._nodes[index - 1].port, buses[index - 1])
        await eventually(self._has_settled, SETTLE_SECONDS)
        return "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self._nodes)

    @asynccontextmanager
    async def resharded(self):
        """Half of the fullest shard's tenants move to the emptiest."""
        slots = {node: [*map(key_slot, await ask(node, "KEYS", "*:generation"))] for node in self._nodes}
        target, other, source = sorted(self._nodes, key=lambda node: len(slots[node]))
        for slot in set(slots[source][::2]):
            await self._migrate(slot, source, target, other)
        yield

    def shard_paused(self):
        return frozen(random.choice(self._nodes))

    async def _migrate(self, slot, source, target, other):
        """It takes the steps of `redis-cli --cluster reshard`."""
        source_id, target_id = [await ask(node, "CLUSTER", "MYID") for node in (source, target)]
        await ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        await ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := await ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 25):
            await ask(source, "MIGRATE", HOST, target.port, "", 0, 10_000, "KEYS", *keys)
        for node in (target, source, other):
            await ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)

    async def _has_settled(self):
        await asyncio.sleep(0.1)
        reports = [await ask(node, "CLUSTER", "INFO") for node in self._nodes]
        return all(b"cluster_state:ok" in report and b"cluster_slots_ok:16384" in report for report in reports)


TOPOLOGIES = {"standalone": Standalone, "sentinel": Sentinel, "cluster": Cluster}
