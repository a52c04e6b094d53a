from kvfence.store.contract import VectorRecord


async def read_all(store, scope, generation, feed, after=0):
    vectors, more = [], True
    while more:
        page = await store.vectors(scope, generation, feed, after)
        vectors, after, more = [*vectors, *page.vectors], page.position, page.more
    return vectors, after


async def write(store, scope, entry_id, feed="f"):
    generation = (await store.begin(scope, [])).generation
    await store.finish(scope, generation, {entry_id: b"value"}, VectorRecord(feed, b"note " + entry_id.encode()))
    return generation


async def test_a_feed_is_read_in_order_from_any_position(store, tenants):
    scope, ids = tenants.scope("a"), [str(n) for n in range(300)]
    for entry_id in ids:
        generation = await write(store, scope, entry_id)
    await write(store, scope, "elsewhere", feed="g")
    vectors, position = await read_all(store, scope, generation, "f")
    assert vectors == [(entry_id, b"note " + entry_id.encode()) for entry_id in ids]
    await write(store, scope, "7")
    assert (await read_all(store, scope, generation, "f", position))[0] == [("7", b"note 7")]
    assert (await read_all(store, tenants.scope("b"), generation, "f"))[0] == []


async def test_a_note_counts_against_the_quota_and_goes_with_its_entry(store, tenants):
    scope = tenants.scope("a", max_bytes=2 * len(b"valuenote 1"))
    for entry_id in "123":
        generation = await write(store, scope, entry_id)
    assert [entry_id for entry_id, _ in (await read_all(store, scope, generation, "f"))[0]] == ["2", "3"]
    assert (await store.erase(scope)).bytes == scope.policy.max_bytes
    assert (await read_all(store, scope, generation, "f"))[0] == []


async def test_redis_keeps_no_note_past_a_lowered_ttl_or_an_erase(redis_store, redis, tenants):
    scope = tenants.scope("a")
    await write(redis_store, scope, "1")
    await redis_store.tidy(tenants.scope("a", ttl_seconds=100))
    keys = [key for key in redis.keys(f"*{scope.namespace}*") if not key.endswith(b"generation")]
    assert len(keys) == 7
    assert all(0 < redis.ttl(key) <= 100 for key in keys)
    await redis_store.erase(scope)
    assert len(redis.keys(f"*{scope.namespace}*")) == 1
