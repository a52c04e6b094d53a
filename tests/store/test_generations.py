"""What an edited Redis, a wrong clock and an earlier release can do to the order of generations."""

import asyncio
import secrets

import pytest

from kvfence.store.contract import CacheSize, ReadResult, WriteResult
from kvfence.store.redis import store as redis_store_module
from kvfence.store.redis.generations import CHANNEL
from tests.store.support import FakeClock, keys_of, many, present, put, root_of
from tests.support.gateway import eventually


async def generation_of(store, scope):
    return (await store.begin(scope, [])).generation


def plant(redis, scope, generation):
    redis.set(root_of(scope) + "generation", generation.hex())


@pytest.mark.parametrize("forged", [b"\xff" * 16, bytes(16)])
@pytest.mark.parametrize("is_new_gateway", [False, True])
async def test_a_planted_generation_defeats_no_later_erase(
    open_store, redis_url, redis, tenants, forged, is_new_gateway
):
    store, scope = open_store(redis_url), tenants.scope()
    if not is_new_gateway:
        await store.begin(scope, [])
    plant(redis, scope, forged)
    await put(store, scope, {"x": b"v"})
    copy = {key: redis.dump(key) for key in redis.keys(root_of(scope) + "*")}
    used = await generation_of(store, scope)
    assert await store.erase(scope) == CacheSize(1, 1)
    for key, value in copy.items():
        redis.restore(key, 0, value, replace=True)
    assert await present(store, scope, "x") == []
    assert await generation_of(store, scope) not in (used, forged)


async def test_a_generation_cannot_be_made_newer_or_borrowed(open_store, redis_url, redis, tenants):
    store, scope, other = open_store(redis_url), tenants.scope(), tenants.scope("b")
    first = await generation_of(store, scope)
    for forged in (b"\x7f" + first[1:], await generation_of(store, other)):
        plant(redis, scope, forged)
        assert await generation_of(store, scope) not in (first, forged)


async def test_an_erase_is_newer_though_its_gateways_clock_is_behind(open_store, redis_url, redis, tenants):
    ahead, behind, scope = FakeClock(), FakeClock(), tenants.scope()
    behind.now -= 86_400
    one, other = open_store(redis_url, ahead), open_store(redis_url, behind)
    await put(one, scope, {"x": b"v"})
    old = await generation_of(one, scope)
    await other.erase(scope)
    new = await generation_of(one, scope)
    plant(redis, scope, old)
    assert await generation_of(one, scope) == new != old


async def test_a_gateway_that_starts_later_keeps_the_cache(open_store, redis_url, tenants):
    scope = tenants.scope()
    await put(open_store(redis_url), scope, {"x": b"v"})
    assert await present(open_store(redis_url), scope, "x") == ["x"]


async def test_many_erases_at_once_all_succeed(open_store, redis_url, tenants):
    stores, scope = [open_store(redis_url), open_store(redis_url)], tenants.scope()
    await put(stores[0], scope, many(10))
    erased = await asyncio.gather(*(store.erase(scope) for store in stores * 50))
    assert sum(each.entries for each in erased) == 10


async def test_only_a_signed_newer_announcement_is_believed(open_store, serve, tenants, stack, monkeypatch):
    monkeypatch.setattr(redis_store_module, "SYNC_SECONDS", 600)
    (server, redis), scope, marker = serve(), tenants.scope(), tenants.scope("b")
    store, other = open_store(server.url), open_store(server.url)
    stack.callback(asyncio.create_task(store.run()).cancel)
    old, unmarked = await generation_of(store, scope), await generation_of(store, marker)
    await store.erase(scope)
    new = await generation_of(store, scope)
    await eventually(lambda: redis.pubsub_numsub(CHANNEL)[0][1])
    for message in (
        b"\xff",
        f"{scope.namespace} {old.hex()}",
        f"{scope.namespace} {'f' * 32}",
        f"{'0' * 32} {'0' * 32}",
    ):
        redis.publish(CHANNEL, message)
    await other.erase(marker)
    await eventually(lambda: store._generations.current(marker) != unmarked)
    assert await generation_of(store, scope) == new


@pytest.fixture
def earlier(redis, tenants, clock):
    """A tenant with two entries, key for key as the release with random generations wrote them."""
    scope, generation, now = tenants.scope(ttl_seconds=100), secrets.token_bytes(16), int(clock.now * 1000)
    at = f"{root_of(scope)}{generation.hex()}:"
    plant(redis, scope, generation)
    for tick, (name, written) in enumerate([("old", now - 60_000), ("new", now)], 1):
        redis.set(f"{at}e:{name}", name, px=100_000)
        redis.hset(at + "records", name, f"3 {written} {written + 100_000} {tick} {tick} 0")
        redis.zadd(at + "rank", {name: tick})
        redis.zadd(at + "due", {name: written + 100_000})
    redis.set(at + "state", "6 2 100000 lru - 0 0")
    return scope, generation


async def test_an_earlier_releases_entries_are_read_counted_expired_and_erased(redis_store, redis, earlier, clock):
    scope, generation = earlier
    assert await redis_store.begin(scope, ["old", "new"]) == ReadResult(generation, [b"old", b"new"])
    assert await redis_store.tidy(scope) == CacheSize(2, 6)
    clock.now += 50
    assert await redis_store.finish(scope, generation, {"x": b"v"}) == WriteResult(stored=1)
    assert await present(redis_store, scope, ["old", "new"]) == ["new"]
    assert await redis_store.erase(scope) == CacheSize(2, 4)
    assert keys_of(redis, scope) == {"generation"}


async def test_an_erase_by_an_earlier_release_is_not_undone(redis_store, redis, tenants):
    scope = tenants.scope()
    await put(redis_store, scope, {"x": b"v"})
    before = await generation_of(redis_store, scope)
    plant(redis, scope, secrets.token_bytes(16))
    assert await present(redis_store, scope, "x") == []
    assert await generation_of(redis_store, scope) != before
