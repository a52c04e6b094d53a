"""Stores that are smaller than the sum of their tenants' quotas."""

import asyncio
import secrets
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.auth.accounts import Account
from kvfence.policy.models import CachePolicy, LimitPolicy
from kvfence.store.contract import CacheSize, VectorRecord, WriteResult
from kvfence.store.limits import ANYONE, LimitRequest, Settlement
from kvfence.store.memory import MemoryStore
from kvfence.store.redis.capacity import capacity_of
from kvfence.store.shares import Quotas, cost_of, cost_of_quota
from tests.store.support import many, present, put
from tests.support.redis import documented_user

MIB = 2**20
MAXMEMORY = 40 * MIB
CAPACITY = capacity_of(MAXMEMORY)
VALUE = bytes(50_000)


@pytest.fixture(params=["memory", "noeviction", "allkeys-lru"])
def small_store(request, serve, open_store, stack):
    if request.param == "memory":
        store = MemoryStore(capacity=CAPACITY)
        stack.push_async_callback(store.close)
        yield store
        return
    # The documented user may not run CONFIG.
    server, redis = serve("--maxmemory", str(MAXMEMORY), "--maxmemory-policy", request.param, config=documented_user())
    store = open_store(server.url.replace("//", "//kvfence:PASSWORD@"))
    yield store
    assert (redis.info("stats")["evicted_keys"], store.health.errors) == (0, 0)
    assert redis.info("memory")["used_memory_peak"] < MAXMEMORY


async def enrolled(store, tenants, count):
    """A gateway tidies every tenant of its policy when it starts."""
    scopes = [tenants.scope(f"t{number}") for number in range(count)]
    for scope in scopes:
        await store.tidy(scope)
    return scopes


async def flood(store, scope, size=CAPACITY):
    entries = {secrets.token_hex(20): VALUE for _ in range(size // len(VALUE))}
    assert (await put(store, scope, entries)).stored == len(entries)
    return await store.tidy(scope)


def cost(held):
    return cost_of(held.entries, held.bytes)


async def test_five_tenants_that_fill_their_quotas_leave_a_sixth_its_entries_and_its_share(small_store, tenants):
    quiet, *greedy = await enrolled(small_store, tenants, 6)
    share = CAPACITY * 3 // 4 // 6
    await put(small_store, quiet, {"x": b"v"})
    held = [await flood(small_store, scope) for scope in greedy]
    assert cost(held[0]) > 2 * share
    assert await present(small_store, quiet, "x") == ["x"]
    for each in (*held[1:], await flood(small_store, quiet)):
        assert share - cost_of(1, len(VALUE)) < cost(each) <= share
    assert [await small_store.tidy(scope) for scope in greedy] == held


async def test_a_tenant_gives_back_what_it_borrowed_as_the_store_fills(small_store, tenants):
    borrower, *others = await enrolled(small_store, tenants, 4)
    share = CAPACITY * 3 // 4 // 4
    borrowed = await flood(small_store, borrower)
    for scope in others:
        await flood(small_store, scope, share)
    written = await put(small_store, borrower, {"new": VALUE})
    held = await small_store.tidy(borrower)
    assert cost(held) <= share < cost(borrowed)
    assert written == WriteResult(1, borrowed.entries + 1 - held.entries)
    for scope in others:
        await small_store.erase(scope)
    assert cost(await flood(small_store, borrower)) > 2 * share


async def test_an_entry_over_the_share_evicts_nothing(small_store, tenants):
    scope, borrower, *_ = await enrolled(small_store, tenants, 20)
    await put(small_store, scope, {"x": b"v"})
    await flood(small_store, borrower)
    assert await put(small_store, scope, {"large": bytes(3 * MIB)}) == WriteResult()
    assert await small_store.tidy(scope) == CacheSize(1, 1)


async def test_gateways_that_write_small_entries_at_once_stay_under_maxmemory(serve, open_store, tenants):
    server, redis = serve("--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru")
    stores = [open_store(server.url) for _ in range(2)]
    scopes, _ = [await enrolled(store, tenants, 3) for store in stores]

    async def write(store, scope):
        generation = (await store.begin(scope, [])).generation
        entries = {secrets.token_hex(20): bytes(300) for _ in range(2500)}
        return await store.finish(scope, generation, entries, VectorRecord("f" * 40, bytes(300)))

    written = await asyncio.gather(*(write(store, scope) for store in stores for scope in scopes))
    assert [each.stored for each in written] == [2500] * 6
    assert redis.info("stats")["evicted_keys"] == 0
    assert redis.info("memory")["used_memory"] < capacity_of(16 * MIB)


async def test_a_value_that_would_flood_the_buffers_of_redis_is_not_sent(serve, open_store, tenants):
    server, redis = serve("--maxmemory", "8mb", "--maxmemory-policy", "allkeys-lru")
    store, scope = open_store(server.url), tenants.scope()
    await store.tidy(scope)
    assert await put(store, scope, {"large": bytes(7 * MIB), "x": b"v"}) == WriteResult(stored=1)
    assert redis.info("stats")["total_net_input_bytes"] < MIB


async def test_a_raised_maxmemory_is_used_at_once(serve, open_store, tenants):
    server, redis = serve("--maxmemory", "16mb")
    store, scope = open_store(server.url), tenants.scope()
    assert (await flood(store, scope, 20 * MIB)).bytes < 16 * MIB
    redis.config_set("maxmemory", "100mb")
    assert (await put(store, scope, many(400, VALUE))) == WriteResult(stored=400)


@pytest.mark.parametrize("rights", ["", "-info"])
async def test_limits_leases_and_erases_work_on_a_redis_that_other_data_has_filled(serve, open_store, tenants, rights):
    server, redis = serve("--maxmemory", "8mb", config=documented_user(rights))
    stores = [open_store(server.url.replace("//", "//kvfence:PASSWORD@")) for _ in range(2)]
    old, new = tenants.scope("old"), tenants.scope("new")
    accounts = [Account.of(LimitPolicy(requests_per_minute=5, tokens_per_minute=100, max_concurrency=2))]
    await put(stores[0], old, dict.fromkeys("xy", b"v"))
    redis.setrange("other data", 10 * MIB, b"!")

    async def decision(number, lease=""):
        request = LimitRequest(f"r{number}", True, "always", 10, lease, ANYONE, accounts)
        return (await stores[number % 2].begin(new, ["x"], request)).admission.decision

    assert [await decision(0, "l"), await decision(1, "l")] == ["reserved", "wait"]
    assert [await decision(2), await decision(3)] == ["reserved", "concurrency"]
    generation = (await stores[0].begin(new, [])).generation
    assert (
        await stores[0].finish(new, generation, {"x": b"v"}, None, Settlement("r0", "l", accounts=accounts))
        == WriteResult()
    )
    assert await decision(5, "l") == "reserved"
    await stores[0].finish(new, generation, {}, None, Settlement("r2", accounts=accounts))
    assert [await decision(6), await decision(7)] == ["reserved", "requests"]

    assert await present(stores[1], old, "xy") == ["x", "y"]
    assert await put(stores[1], old, {"z": b"v"}) == WriteResult(stored=1, evicted=1)
    assert await stores[1].erase(old) == CacheSize(2, 2)
    assert [store.health.errors for store in stores] == [0, 0]


@pytest.mark.parametrize(("tenant_count", "entries", "noted"), [(1, 3000, False), (1, 3000, True), (200, 1, True)])
async def test_the_in_process_store_takes_no_more_than_it_reckons(tenants, tenant_count, entries, noted):
    scopes = [tenants.scope(f"t{number}") for number in range(tenant_count)]
    store = MemoryStore()
    tracemalloc.start()
    try:
        for scope in scopes:
            request = LimitRequest("r", True, "never", accounts=[Account.of(LimitPolicy(requests_per_minute=5))])
            generation = (await store.begin(scope, [], request)).generation
            await store.add_counts(scope, {"requests": 1})
            for _ in range(entries):
                vector = VectorRecord(secrets.token_hex(20), secrets.token_bytes(2)) if noted else None
                await store.finish(scope, generation, {secrets.token_hex(20): secrets.token_bytes(2)}, vector)
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    reckoned = sum([cost(await store.tidy(scope)) for scope in scopes])
    await store.close()
    assert reckoned / 3 < taken < reckoned


async def test_expired_entries_free_the_in_process_store(tenants, clock):
    store = MemoryStore(clock, CAPACITY)
    first, second, *_ = await enrolled(store, tenants, 10)
    borrowed = await flood(store, first)
    clock.now += first.policy.ttl_seconds
    await store.tidy(first)
    assert await flood(store, second) == borrowed
    await store.close()


def share_among(costs, capacity):
    quotas = Quotas()
    for tenant, each in enumerate(costs):
        quotas.set(str(tenant), each + 1)
        quotas.set(str(tenant), each)
    return quotas.share_of(capacity)


def test_shares_of_the_shipped_redis_and_of_uneven_quotas():
    default = cost_of_quota(CachePolicy())
    assert share_among([default] * 200, capacity_of(2 * 2**30)).even // 1024 == 6291
    assert share_among([0, 100, 900], 1000) == (1000, 1000, 1000)
    assert share_among([0, 50, 900, 900], 1000) == (1000, 350, 600)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=6), st.lists(st.integers(0, 5), max_size=12))
def test_every_share_is_there_in_whatever_order_tenants_take_all_they_can(quotas, order):
    share, held = share_among(quotas, 1000), [0] * len(quotas)
    for tenant in (each % len(quotas) for each in order):
        held[tenant] = min(quotas[tenant], share.allowance(held[tenant], sum(held)))
        assert held[tenant] >= min(quotas[tenant], share.even)
        assert sum(held) <= 1000
