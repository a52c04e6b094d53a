"""Real servers with the restrictions of managed services, with a changing size, and with a lost shard."""

import asyncio
import time
from types import SimpleNamespace

import hiredis
import pytest
from redis.crc import key_slot

from kvfence.auth.erasures import ErasureLog
from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.cache import retention
from kvfence.cli.check.redis import check_redis
from kvfence.policy.models import CachePolicy, Policy
from kvfence.store.contract import WriteResult
from kvfence.store.redis import capacity
from kvfence.store.redis.calls import key_of
from tests.store.support import keys_of, many, present, put
from tests.store.test_shares import CAPACITY, MAXMEMORY, VALUE, cost, enrolled, flood
from tests.store.test_topologies import SHARDS, cluster, reachable_again
from tests.support.gateway import eventually
from tests.support.patience import frozen
from tests.support.relay import relay_to

KEYLESS = "return redis.error_reply('ERR Lua scripts without any input keys are not supported.')"
SIZELESS = r"return (redis.call('PRIVATE_INFO', 'memory'):gsub('\nmaxmemory:%d+\r', ''))"


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(capacity, "MEASURE_SECONDS", 0.05)
    monkeypatch.setattr(retention, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(retention, "RETIRE_SECONDS", 0)
    monkeypatch.setattr(retention, "RESTORE_SECONDS", 0.05)


@pytest.fixture
def run(stack):
    return lambda worker: stack.callback(asyncio.create_task(worker.run()).cancel)


@pytest.fixture
def managed(serve, stack):
    """Returns a server, a client of it, and the URL of an endpoint that wants keys and hides INFO from scripts."""

    async def managed(reports_size=True):
        def rewrite(command):
            if command[0] in (b"EVAL", b"EVALSHA") and command[2] == b"0":
                return "EVAL", KEYLESS, 0
            if command == [b"INFO", b"memory"] and not reports_size:
                return "EVAL", SIZELESS, 0
            return ("PRIVATE_INFO", *command[1:]) if command[0] == b"INFO" else tuple(command)

        def new_filter():
            reader = hiredis.Reader()

            def change(data):
                reader.feed(data)
                return b"".join(hiredis.pack_command(rewrite(command)) for command in iter(reader.gets, False))

            return change

        config = f"rename-command INFO PRIVATE_INFO\nmaxmemory {MAXMEMORY}\nmaxmemory-policy allkeys-lru\n"
        server, redis = serve(config=config)
        relay = await stack.enter_async_context(relay_to(server.port, new_filter))
        return server, redis, f"redis://127.0.0.1:{relay.port}"

    return managed


async def test_caching_resumes_after_a_timeout_where_scripts_must_name_a_key(managed, open_store, tenants):
    server, _, url = await managed()
    store, scope = open_store(url), tenants.scope()
    await put(store, scope, {"x": b"v"})
    with frozen(server, store):
        assert not (await store.begin(scope, ["x"])).reachable
    await eventually(lambda: not store.health.is_down)
    assert await present(store, scope, "x") == ["x"]


@pytest.mark.parametrize("query", ["", "&maxmemory=40MiB"])
async def test_shares_hold_where_scripts_may_not_read_info(managed, open_store, tenants, run, query):
    _, redis, url = await managed(reports_size=not query)
    store = open_store(f"{url}?socket_timeout=10{query}")
    run(store)
    quiet, *greedy = await enrolled(store, tenants, 4)
    await put(store, quiet, {"x": b"v"})
    await eventually(lambda: store._capacities.enrol(key_of(quiet), quiet.policy).largest_value < MAXMEMORY)
    share = CAPACITY * 3 // 4 // 4
    borrowed = await flood(store, greedy[0], CAPACITY // 2)
    held = await asyncio.gather(*(flood(store, scope, CAPACITY // 2) for scope in greedy[1:]))
    assert share < cost(borrowed) < 3 * share
    assert all(share - 2 * len(VALUE) < cost(each) <= share for each in held)
    assert await present(store, quiet, "x") == ["x"]
    assert b"evicted_keys:0" in redis.execute_command("PRIVATE_INFO", "stats")


async def test_check_asks_for_a_size_that_redis_does_not_report(managed):
    _, _, url = await managed(reports_size=False)
    (result,) = await check_redis(url, [CachePolicy()] * 2)
    assert (result.level, "?maxmemory=" in result.fix) == ("warning", True)
    (result,) = await check_redis(url + "?maxmemory=40MiB", [CachePolicy()] * 2)
    assert "each tenant is sure of 12 MiB" in result.finding


@pytest.mark.parametrize("raised_to", ["100mb", "0"])
async def test_entries_are_stored_again_after_maxmemory_was_tiny(serve, open_store, tenants, run, raised_to):
    server, redis = serve("--maxmemory", "1")
    store, scope = open_store(server.url), tenants.scope()
    run(store)
    assert await put(store, scope, {"x": b"value"}) == WriteResult()
    redis.config_set("maxmemory", raised_to)

    async def is_stored():
        return (await put(store, scope, {"x": b"value"})).stored

    await eventually(is_stored)


async def test_a_maxmemory_that_is_set_later_is_kept_to(serve, open_store, tenants, run):
    server, redis = serve("--maxmemory-policy", "allkeys-lru")
    store, scope = open_store(server.url), tenants.scope()
    run(store)
    await flood(store, scope, len(VALUE))
    redis.config_set("maxmemory", "8mb")
    await eventually(lambda: store._capacities.enrol(key_of(scope), scope.policy).maxmemory)
    assert (await flood(store, scope, 10 * 2**20)).bytes < 8 * 2**20
    assert redis.info("stats")["evicted_keys"] == 0


def tenants_on(shard, count, log, **cache_policy):
    policy, keyring = Policy(cache_policy={"default": CachePolicy(**cache_policy)}), Keyring("0" * 64)
    everyone = (Tenant(f"t{number}", policy, keyring) for number in range(10 * count + 100))
    found = [tenant for tenant in everyone if key_slot(key_of(Scope(tenant)).encode()) in SHARDS[shard]][:count]
    for tenant in found:
        tenant.erasures = log.of(tenant.subject)
    return found


async def test_a_frozen_shard_holds_up_only_its_own_tenants_jobs(serve, open_store, run):
    nodes, url = await cluster(serve)
    store, log = open_store(url), ErasureLog()
    (lowered, removed, erased), (stuck, *gone) = tenants_on(0, 3, log), tenants_on(2, 100, log)
    for tenant in (lowered, removed, erased, stuck):
        await put(store, Scope(tenant), many(5))

    def entries(shard, tenant):
        return sum(":e:" in key for key in keys_of(nodes[shard][1], Scope(tenant)))

    with frozen(nodes[2][0], store):
        run(jobs := retention.Retention(store))
        jobs.apply(tenants_on(2, 1, log, max_entries=2))
        for tenant in (*gone, removed):
            jobs.retire(tenant)
        jobs.apply(tenants_on(0, 1, log, max_entries=2))
        await eventually(lambda: (entries(0, lowered), entries(0, removed)) == (2, 0))

        # Redis has not heard of this erase, as after a rollback.
        erased.erasures.note("*", int(time.time() * 1000) + 1)
        directory = SimpleNamespace(tenant_of=lambda _: erased)
        run(retention.ErasureKeeper(store, log, lambda: directory, time.time, forget=lambda tenant: None))
        await eventually(lambda: entries(0, erased) == 0)

    await reachable_again(store, Scope(gone[0]))
    await eventually(lambda: entries(2, stuck) == 2)


async def test_a_breaker_closes_although_the_probe_is_refused(serve, open_store, tenants):
    """The key that the probe names may have left the shard, as it has left this user's rights."""
    server, redis = serve()
    store, first, second = open_store(server.url), tenants.scope("first"), tenants.scope("second")
    await put(store, second, {"x": b"v"})
    redis.execute_command("ACL", "SETUSER", "default", "resetkeys", f"~*{second.namespace}*")
    with frozen(server, store):
        assert not (await store.begin(first, [])).reachable
    await reachable_again(store, second)
