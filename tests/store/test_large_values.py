"""One tenant's large values and long backlogs, beside another's calls to the same Redis."""

import asyncio
from contextlib import suppress
from unittest.mock import ANY

import pytest

from kvfence.auth.accounts import Account
from kvfence.policy.models import LimitPolicy
from kvfence.store.contract import WriteResult
from kvfence.store.limits import LimitRequest, Settlement
from kvfence.store.redis import shard_client
from tests.store.support import many, present, put

LARGE = bytes(7_500_000)


class Narrows:
    """A way to Redis that stops a connection once a megabyte has passed through it in either direction."""

    def __init__(self, port):
        self.port, self.stopped, self.opened = port, asyncio.Event(), asyncio.Event()
        self.writers = []

    async def connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += [writer, far_writer]
        await asyncio.gather(self._relay(reader, far_writer), self._relay(far_reader, writer))

    async def _relay(self, reader, writer):
        passed = 0
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                if (passed := passed + len(data)) > 2**20:
                    self.stopped.set()
                    await self.opened.wait()
                writer.write(data)
                await writer.drain()
        writer.close()


@pytest.fixture
async def narrows(serve):
    narrows = Narrows(serve()[0].port)
    server = await asyncio.start_server(narrows.connect, "127.0.0.1", 0)
    narrows.url = f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield narrows
    narrows.opened.set()
    server.close()
    for writer in narrows.writers:
        writer.close()


@pytest.mark.parametrize("entries", [{"x": LARGE}, many(2048, bytes(3000))], ids=["answer", "batch"])
@pytest.mark.parametrize("action", ["read", "write"])
async def test_large_values_on_their_way_hold_up_no_other_tenant(narrows, open_store, tenants, entries, action):
    direct, store = open_store(f"redis://127.0.0.1:{narrows.port}"), open_store(narrows.url)
    large, small = tenants.scope("large"), tenants.scope("small")
    await put(direct, large, entries)
    moving = asyncio.create_task(store.begin(large, list(entries)) if action == "read" else put(store, large, entries))
    await narrows.stopped.wait()
    assert await put(store, small, {"x": b"v"}) == WriteResult(stored=1)
    assert await present(store, small, "x") == ["x"]
    assert not moving.done()
    narrows.opened.set()
    assert (await moving)[:2] in [WriteResult(stored=len(entries)), (ANY, list(entries.values()))]


async def test_a_large_write_that_fails_is_no_outage_and_still_frees_its_slot(narrows, open_store, tenants):
    store, scope = open_store(narrows.url), tenants.scope()
    accounts = [Account.of(LimitPolicy(max_concurrency=1))]
    generation = (await store.begin(scope, [], LimitRequest("first", True, "always", accounts=accounts))).generation
    writing = asyncio.create_task(
        store.finish(scope, generation, {"x": LARGE}, None, Settlement("first", accounts=accounts))
    )
    await narrows.stopped.wait()
    narrows.writers[-2].transport.abort()
    assert await writing == WriteResult()
    assert not store.health.is_down
    assert (
        await store.begin(scope, [], LimitRequest("second", True, "always", accounts=accounts))
    ).admission.decision == "reserved"


@pytest.mark.parametrize("entries", [{"x": LARGE}, many(300, bytes(10_000))], ids=["answer", "batch"])
async def test_withheld_values_are_not_sent(serve, open_store, tenants, entries):
    server, redis = serve()
    store, scope, size = open_store(server.url), tenants.scope(), sum(map(len, entries.values()))
    await put(store, scope, entries)
    assert (await store.begin(scope, list(entries), max_bytes=size - 1)).withheld == size
    assert redis.info("stats")["total_net_output_bytes"] < 50_000


async def test_a_tenants_backlog_neither_delays_nor_fails_anothers_call(redis_store, tenants, monkeypatch):
    monkeypatch.setattr(shard_client, "MAX_WAITING", 500)
    busy, other = tenants.scope("busy"), tenants.scope("other")
    await redis_store.begin(busy, [])
    backlog = [asyncio.create_task(redis_store.begin(busy, ["x"])) for _ in range(500)]
    assert (await asyncio.create_task(redis_store.begin(other, ["x"]))).reachable
    assert sum(task.done() for task in backlog) < 250
    assert all(found.reachable for found in await asyncio.gather(*backlog))
