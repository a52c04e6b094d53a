import asyncio
import tempfile
import traceback
from contextlib import aclosing

import pytest
import structlog
from redis import Redis
from structlog.testing import LogCapture

from kvfence.errors import ConfigError, StoreUnavailableError
from kvfence.store.contract import CacheSize, ReadResult, WriteResult
from kvfence.store.redis import RedisStore
from tests.store.support import keys_of, many, present, put, root_of
from tests.support.gateway import eventually
from tests.support.patience import frozen
from tests.support.redis import redis_server


class Log:
    def __init__(self):
        capture = LogCapture()
        self.lines = capture.entries
        self._logger = structlog.wrap_logger(None, [capture], structlog.make_filtering_bound_logger(0))

    def store(self, url):
        store = RedisStore(url, self._logger)
        store.aclose = store.close
        return aclosing(store)

    @property
    def events(self):
        return [line["event"] for line in self.lines]


@pytest.fixture
def log():
    return Log()


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("http://:hunter2@127.0.0.1", "does not start with"),
        ("redis://:hunter2@127.0.0.1:port", "host or port"),
        ("redis://user:hunter2/x@127.0.0.1", "host or port"),
        ("redis://user:1/hunter2@127.0.0.1", "database number"),
        ("redis://user:1#hunter2@127.0.0.1", "'#'"),
        ("redis://:hunter2@", "no host"),
        ("unix://:hunter2@redis.sock", "absolute path"),
        ("redis+sentinel://:hunter2@127.0.0.1:1,127.0.0.1:2", "no service"),
        ("redis+sentinel://:hunter2@127.0.0.1/main/x", "database number"),
        ("redis+cluster://:hunter2@127.0.0.1:1,", "no host"),
        ("redis+cluster://:hunter2@[::1]:1,[::1]:2/3", "only database 0"),
        ("redis+cluster://127.0.0.1?ssl=hunter2", "wrong value"),
        ("redis+cluster://127.0.0.1?ssl_ca_certs=hunter2", "unknown option"),
        ("redis://:hunter2@127.0.0.1?replicas=-1", "wrong value"),
        ("redis://127.0.0.1?hunter2=1", "unknown option"),
        ("redis://127.0.0.1?socket_timeout=hunter2", "wrong value"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, fault):
    with pytest.raises(ConfigError, match=fault) as caught:
        RedisStore(url, structlog.get_logger())
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_unix_socket_with_a_password(log, tenants):
    with tempfile.TemporaryDirectory() as folder, redis_server("--unixsocket", f"{folder}/s", "--requirepass", "p/w"):
        async with log.store(f"unix://:p%2Fw@{folder}/s?db=1") as store:
            assert await put(store, tenants.scope(), {"x": b"v"}) == WriteResult(stored=1)


async def test_a_wrong_password_is_logged_without_it(log, tenants):
    with redis_server("--requirepass", "other") as server:
        async with log.store(f"redis://:hunter2@127.0.0.1:{server.port}") as store:
            assert not (await store.begin(tenants.scope(), ["x"])).reachable
    assert "AuthenticationError" in log.lines[0]["cause"]
    assert "hunter2" not in str(log.lines)


async def test_the_key_layout(redis_store, redis, tenants):
    scope = tenants.scope(ttl_seconds=100)
    await put(redis_store, scope, {"x": b"v"})
    generation = (await redis_store.begin(scope, ["x"])).generation.hex()
    expiring = {f"{generation}:{name}" for name in ("e:x", "records", "rank", "due", "state")}
    assert keys_of(redis, scope) == {"generation", *expiring}
    assert all(0 < redis.pttl(root_of(scope) + key) <= 100_000 for key in expiring)


async def test_two_gateways_share_one_quota_and_generation(log, redis_url, redis, tenants):
    scope = tenants.scope(max_entries=10)

    async def write(store, writer):
        for number in range(20):
            assert (await put(store, scope, {f"{writer}-{number}": b"v"})).stored == 1
            assert len(redis.keys(root_of(scope) + "*:e:*")) <= 10

    async with log.store(redis_url) as one, log.store(redis_url) as two:
        await asyncio.gather(*(write(store, writer) for writer, store in enumerate([one, two] * 3)))
        before = await two.begin(scope, [])
        assert await one.erase(scope) == CacheSize(10, 10)
        assert await two.finish(scope, before.generation, {"x": b"v"}) == WriteResult()


async def test_an_outage_keeps_the_generation_and_is_logged_once(log, tenants):
    scope, stranger = tenants.scope("a"), tenants.scope("b")
    with redis_server() as server:
        async with log.store(server.url) as first, log.store(server.url) as store:
            generation = (await first.begin(scope, [])).generation
            await put(store, scope, {"x": b"v"})
            server.process.kill()
            server.process.wait()
            assert await store.begin(scope, ["x"]) == ReadResult(generation, [None], reachable=False)
            assert await store.finish(scope, generation, {"x": b"v"}) == WriteResult()
            made_up = (await store.begin(stranger, [])).generation
            for upkeep in (store.tidy, store.erase):
                with pytest.raises(StoreUnavailableError):
                    await upkeep(scope)
            with redis_server(port=server.port):
                await eventually(lambda: "store_recovered" in log.events)
                assert await store.finish(scope, generation, {"x": b"v"}) == WriteResult(stored=1)
                assert await store.begin(stranger, []) == ReadResult(made_up, [])
    assert log.events == ["store_unavailable", "store_recovered"]


async def test_late_replies_of_a_frozen_redis_reach_nobody(log, tenants):
    scope = tenants.scope()
    with redis_server() as server:
        async with log.store(server.url) as store:
            await put(store, scope, {"x": b"x", "y": b"y"})
            with frozen(server, store):
                assert not (await store.begin(scope, ["x"])).reachable
            await eventually(lambda: "store_recovered" in log.events)
            assert (await store.begin(scope, ["y"])).values == [b"y"]


async def test_a_full_redis_is_logged_once_and_can_be_erased(log, tenants):
    scope = tenants.scope()
    with redis_server() as server, Redis(port=server.port, host="127.0.0.1") as redis:
        async with log.store(server.url) as store:
            await put(store, scope, many(300))
            redis.config_set("maxmemory", 1)
            for _ in range(3):
                assert await put(store, scope, {"x": b"v"}) == WriteResult()
            assert await store.erase(scope) == CacheSize(300, 300)
    assert log.events == ["store_full"]


async def test_lost_scripts_and_connections_go_unnoticed(log, redis_url, redis, tenants):
    scope = tenants.scope()
    async with log.store(redis_url) as store:
        await put(store, scope, {"x": b"v"})
        redis.script_flush()
        assert await asyncio.gather(present(store, scope, "x"), store.tidy(scope)) == [["x"], CacheSize(1, 1)]
        redis.client_kill_filter(_type="normal", skipme=True)
        await asyncio.sleep(0.05)
        assert await present(store, scope, "x") == ["x"]
    assert log.events == []


async def test_calls_of_one_tick_share_a_round_trip(redis_store, redis, tenants):
    scope = tenants.scope()
    await redis_store.begin(scope, [])
    before = redis.info("stats")["total_reads_processed"]
    await asyncio.gather(*(redis_store.begin(scope, ["x"]) for _ in range(50)))
    assert redis.info("stats")["total_reads_processed"] - before < 10


@pytest.mark.parametrize("ticks", range(1, 8))
async def test_a_cancelled_caller_leaves_its_reply_to_nobody(redis_store, tenants, ticks):
    scope, entries = tenants.scope(), {name: name.encode() for name in many(20)}
    await put(redis_store, scope, entries)
    lookups = [asyncio.create_task(redis_store.begin(scope, [name])) for name in entries]
    for _ in range(ticks):
        await asyncio.sleep(0)
    for lookup in lookups[::2]:
        lookup.cancel()
    assert (await redis_store.begin(scope, ["id7"])).values == [b"id7"]
    assert [found.values[0] for found in await asyncio.gather(*lookups[1::2])] == list(entries.values())[1::2]


@pytest.mark.parametrize("next_call", ["tidy", "erase"])
async def test_an_interrupted_erase_is_finished_later(redis_store, redis, tenants, next_call):
    scope = tenants.scope()
    await put(redis_store, scope, many(2000))
    erasing = asyncio.create_task(redis_store.erase(scope))
    while not erasing.done() and not redis.exists(root_of(scope) + "retired"):  # noqa: ASYNC110
        await asyncio.sleep(0)
    erasing.cancel()
    await redis_store.begin(scope, [])
    assert await present(redis_store, scope, many(2000)) == []
    assert redis.pttl(root_of(scope) + "retired") > 0
    await getattr(redis_store, next_call)(scope)
    assert keys_of(redis, scope) == {"generation"}


def wrong_type(redis, key):
    redis.delete(key)
    redis.rpush(key, "junk")


def garble(redis, key):
    match redis.type(key):
        case b"hash":
            redis.hset(key, mapping={"id0": "junk", "id299": "1 2"})
        case b"zset":
            redis.zrem(key, "id0")
            redis.zadd(key, {"low": "-inf"})
        case b"none":
            redis.sadd(key, "junk")
        case _:
            redis.set(key, b"\xff junk")


def add_member(redis, key):
    redis.zadd(key, {"high": "inf"}) if redis.type(key) == b"zset" else redis.set(key, "9" * 15 + " 1 1 lru x 0 0")


@pytest.mark.parametrize("edit", [Redis.delete, wrong_type, garble, add_member])
@pytest.mark.parametrize("name", ["generation", "retired", "G:e:id0", "G:records", "G:rank", "G:due", "G:state"])
async def test_an_edited_redis_heals(redis_store, redis, tenants, name, edit):
    scope = tenants.scope(max_entries=300)
    await put(redis_store, scope, many(300))
    generation = (await redis_store.begin(scope, [])).generation
    edit(redis, root_of(scope) + name.replace("G", generation.hex()))

    found = await redis_store.begin(scope, ["id0", "id1"])
    assert (found.reachable, found.generation) == (True, generation)
    fresh = {f"fresh{number}": b"vv" for number in range(300)}
    for _ in range(2):  # Damage that the first write comes upon takes that write's entries with it.
        assert (await put(redis_store, scope, fresh)).stored == 300
    assert await present(redis_store, scope, fresh) == list(fresh)
    assert await redis_store.tidy(scope) == CacheSize(300, 600)
    assert await redis_store.erase(scope) == CacheSize(300, 600)
    assert keys_of(redis, scope) == {"generation"}


@pytest.mark.parametrize("edit", [Redis.delete, wrong_type])
@pytest.mark.parametrize("name", ["records", "rank", "due", "state"])
async def test_erase_finds_every_entry_though_an_index_is_lost(redis_store, redis, tenants, name, edit):
    scope = tenants.scope()
    await put(redis_store, scope, many(300))
    edit(redis, f"{root_of(scope)}{(await redis_store.begin(scope, [])).generation.hex()}:{name}")
    await redis_store.erase(scope)
    assert keys_of(redis, scope) == {"generation"}
