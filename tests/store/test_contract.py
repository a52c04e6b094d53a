import asyncio

import pytest

from kvfence.store.contract import MAX_HITS, CacheSize, WriteResult
from kvfence.store.limits import LimitRequest
from tests.store.support import keys_of, many, only_generation_left, present, put


async def test_values_come_back_in_order_and_only_to_their_tenant(store, tenants):
    a, b = tenants.scope("a"), tenants.scope("b")
    assert await put(store, a, {"x": bytes(range(256)), "y": b""}) == WriteResult(stored=2)
    assert list((await store.begin(a, ["y", "z", "x", "y"])).values) == [b"", None, bytes(range(256)), b""]
    assert await present(store, b, "xy") == []
    assert await store.tidy(a) == CacheSize(2, 256)


async def test_a_full_embeddings_batch(store, tenants):
    scope, entries = tenants.scope(), {f"id{number}": b"%d" % number for number in range(2048)}
    assert await put(store, scope, entries) == WriteResult(stored=2048)
    assert list((await store.begin(scope, ["new", *entries])).values) == [None, *entries.values()]


@pytest.mark.parametrize("count", [2, 300])
async def test_values_are_withheld_only_past_the_size_asked_for(store, tenants, count):
    scope, entries, request = tenants.scope(), many(count, b"12345"), LimitRequest("r", True, "on_miss")
    await put(store, scope, entries)
    found = await store.begin(scope, list(entries), request, 5 * count - 1)
    assert (found.values, found.withheld, found.admission.decision) == ([None] * count, 5 * count, "counted")
    found = await store.begin(scope, ["new", *entries], request, 0)
    assert (found.withheld, found.admission.decision) == (5 * count, "reserved")
    found = await store.begin(scope, list(entries), request, 5 * count)
    assert (found.values, found.withheld, found.admission.decision) == (list(entries.values()), 0, "counted")


async def test_a_withheld_value_is_not_used(store, tenants):
    scope = tenants.scope(max_entries=2, eviction="lfu")
    await put(store, scope, dict.fromkeys("xy", b"v"))
    await store.begin(scope, ["x"], max_bytes=0)
    await put(store, scope, {"z": b"v"})
    assert await present(store, scope, "xyz") == ["y", "z"]


@pytest.mark.parametrize("chosen", ["at first", "later"])
@pytest.mark.parametrize(("eviction", "victim"), [("fifo", "w"), ("lru", "x"), ("lfu", "y")])
async def test_eviction_order(store, tenants, eviction, victim, chosen):
    scope = tenants.scope(max_entries=3, eviction=eviction)
    other = tenants.scope(max_entries=3, eviction="lru" if eviction == "fifo" else "fifo")
    earlier = scope if chosen == "at first" else other
    await put(store, earlier, dict.fromkeys("wxy", b"v"))
    await store.begin(earlier, list("xxyww"))
    assert await put(store, scope, {"z": b"v"}) == WriteResult(stored=1, evicted=1)
    assert set("wxyz") - set(await present(store, scope, "wxyz")) == {victim}


async def test_lfu_breaks_ties_by_recency_at_its_highest_count(store, tenants):
    scope = tenants.scope(max_entries=2, eviction="lfu")
    await put(store, scope, dict.fromkeys("xy", b"v"))
    await store.begin(scope, ["y"] * (MAX_HITS + 5) + ["x"] * MAX_HITS)
    await put(store, scope, {"z": b"v"})
    assert await present(store, scope, "xyz") == ["x", "z"]


async def test_writing_again_makes_a_new_entry(store, tenants, clock):
    scope = tenants.scope(ttl_seconds=100, max_entries=1)
    await put(store, scope, {"x": b"long"})
    clock.now += 60
    assert await put(store, scope, {"x": b"v"}) == WriteResult(stored=1)
    clock.now += 60
    assert await store.tidy(scope) == CacheSize(1, 1)


async def test_an_entry_over_the_quota_evicts_nothing(store, tenants):
    scope = tenants.scope(max_bytes=10)
    await put(store, scope, {"x": b"v"})
    assert await put(store, scope, {"y": bytes(11)}) == WriteResult()
    assert await present(store, scope, "xy") == ["x"]


async def test_a_quota_of_zero_stores_nothing(store, tenants, redis):
    scope = tenants.scope(max_entries=0)
    assert await put(store, scope, {"x": b"v"}) == WriteResult()
    assert only_generation_left(store, redis, scope)


async def test_the_largest_terms_work(store, tenants):
    scope = tenants.scope(max_entries=10**9, max_bytes=2**50, ttl_seconds=3650 * 86_400)
    await put(store, scope, {"x": b"v"})
    assert await present(store, scope, "x") == ["x"]
    assert await store.erase(scope) == CacheSize(1, 1)


async def test_a_large_entry_displaces_thousands(store, tenants):
    scope = tenants.scope(max_bytes=3000)
    await put(store, scope, many(3000))
    assert await put(store, scope, {"large": bytes(2999)}) == WriteResult(stored=1, evicted=2999)
    assert await present(store, scope, ["large", "id2998", "id2999"]) == ["large", "id2999"]


async def test_expired_entries_give_way_before_live_ones(store, tenants, clock):
    scope = tenants.scope(max_bytes=1001, ttl_seconds=100)
    generation = (await store.begin(scope, [])).generation
    await put(store, scope, many(1000))
    clock.now += 50
    await put(store, scope, {"live": b"v"})
    await store.begin(scope, list(many(1000)))
    clock.now += 50
    assert await store.finish(scope, generation, {"large": bytes(1000)}) == WriteResult(stored=1)


@pytest.mark.parametrize("quota", [{"max_entries": 10}, {"max_bytes": 50}])
async def test_quotas_hold_under_concurrent_writers(store, tenants, quota):
    scope = tenants.scope(**quota)
    written = await asyncio.gather(*(put(store, scope, {entry_id: b"12345"}) for entry_id in many(200)))
    assert sum(each.stored for each in written) == 200
    assert sum(each.evicted for each in written) == 190
    assert await store.tidy(scope) == CacheSize(10, 50)


async def test_a_lowered_quota_applies_to_what_is_stored(store, tenants):
    await put(store, tenants.scope(), many(1000))
    assert await store.tidy(tenants.scope(max_entries=2)) == CacheSize(2, 2)
    assert await present(store, tenants.scope(), many(1000)) == ["id998", "id999"]


async def test_a_hit_does_not_extend_an_entry(store, tenants, clock):
    scope = tenants.scope(ttl_seconds=100)
    await put(store, scope, {"x": b"v"})
    clock.now += 99
    assert await present(store, scope, "x") == ["x"]
    clock.now += 1
    assert await present(store, scope, "x") == []


async def test_the_lowest_ttl_seen_binds_older_entries_only(store, tenants, clock):
    long, short = tenants.scope(ttl_seconds=1000), tenants.scope(ttl_seconds=100)
    await put(store, long, many(3000))
    await store.begin(short, [])
    await put(store, long, {"later": b"v"})
    clock.now += 100
    assert await present(store, long, [*many(3000), "later"]) == ["later"]
    assert await store.tidy(long) == CacheSize(1, 1)


async def test_a_raised_ttl_extends_nothing(store, tenants, clock):
    await put(store, tenants.scope(ttl_seconds=100), {"x": b"v"})
    assert await store.tidy(tenants.scope(ttl_seconds=1000)) == CacheSize(1, 1)
    clock.now += 100
    assert await present(store, tenants.scope(ttl_seconds=1000), "x") == []


async def test_entries_leave_at_their_ttl_with_no_request(store, tenants, clock, redis):
    clock.real = True
    brief, lowered = tenants.scope("a", ttl_seconds=1), tenants.scope("b", ttl_seconds=1)
    generation = (await store.begin(brief, [])).generation
    await put(store, tenants.scope("b"), many(600))
    assert not only_generation_left(store, redis, lowered)
    await store.tidy(lowered)
    assert await put(store, brief, many(3)) == WriteResult(stored=3)
    await asyncio.sleep(1.2)
    assert only_generation_left(store, redis, brief), keys_of(redis, brief)
    assert only_generation_left(store, redis, lowered), keys_of(redis, lowered)
    assert (await store.begin(brief, [])).generation == generation


async def test_erase_deletes_everything_of_one_tenant(store, tenants, redis):
    a, b = tenants.scope("a"), tenants.scope("b")
    await put(store, a, many(3000, b"vv"))
    await put(store, b, {"x": b"v"})
    assert await store.erase(a) == CacheSize(3000, 6000)
    assert only_generation_left(store, redis, a)
    assert await store.erase(a) == CacheSize()
    assert await present(store, b, "x") == ["x"]


async def test_a_write_begun_before_an_erase_is_refused(store, tenants):
    scope = tenants.scope()
    before = await store.begin(scope, ["x"])
    await store.erase(scope)
    assert await store.finish(scope, before.generation, many(300)) == WriteResult()
    assert (await store.begin(scope, [])).generation != before.generation
    assert await store.tidy(scope) == CacheSize()
