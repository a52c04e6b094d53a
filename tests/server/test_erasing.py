import asyncio
import secrets

import pytest
from redis import Redis

from kvfence.cache import retention
from kvfence.store.redis import tombstones
from tests.support.gateway import ADMIN_KEY, CHAT, HIT, MISS, chat, eventually, running_gateway
from tests.support.redis import redis_server
from tests.support.upstream import held_answer


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(retention, "RESTORE_SECONDS", 0.05)


@pytest.fixture
def launch(start, either_store):
    """Returns the gateway that erases and the one that serves, which are the same without Redis."""

    async def launch(**cache):
        shared = {"secret": secrets.token_hex(32), "admin_key": ADMIN_KEY, "cache": {"ttl_seconds": 10**8, **cache}}
        one = await start(**shared, **either_store)
        return one, await start(**shared, **either_store) if either_store else one

    return launch


@pytest.fixture
def redis():
    with redis_server() as server, Redis.from_url(server.url) as client:
        client.url = server.url
        yield client


def snapshot_of(redis):
    return {key: (max(redis.pttl(key), 0), redis.dump(key)) for key in redis.keys()}  # noqa: SIM118


def roll_back(redis, snapshot):
    with redis.pipeline() as at_once:
        at_once.flushall()
        for key, held in snapshot.items():
            at_once.restore(key, *held)
        at_once.execute()


@pytest.mark.parametrize("scope", ["tenant", "user"])
async def test_one_user_is_erased_with_their_request_in_flight_and_nobody_else(launch, upstream, scope):
    erasing, serving = await launch(scope=scope)
    asked = [(chat("one", user="ann"), "a"), (chat("two", user="bob"), "a"), (chat("one", user="ann"), "b")]
    for request in asked:
        await serving.post(*request)
    upstream.will(held := held_answer())
    in_flight = asyncio.create_task(serving.post(chat("slow", user="ann")))
    await held.reached.wait()
    receipt = (await erasing.request("DELETE", "/v1/cache?user=ann")).json()
    held.release.set()
    assert (await serving.record_of(await in_flight))["cache_reason"] == "not_written"
    assert (receipt["entries"], "engine_salt" in receipt["erased"]) == (1, True)
    assert [await serving.status_of(*request) for request in asked] == [MISS, HIT, HIT]
    assert await erasing.status_of(chat("slow", user="ann")) == MISS
    await serving.post(chat("three", user="bob"))
    ann, bob, _, _, ann_after, ann_elsewhere, bob_after = upstream.salts
    assert (ann != ann_after, ann_after == ann_elsewhere, bob == bob_after) == (True, True, scope == "user")
    assert await erasing.status_of(*asked[0]) == HIT
    (event,) = await eventually(lambda: erasing.audit("erase"))
    assert (event["user_tag"], '"ann"' in erasing.settings.audit_log.read_text()) == (receipt["user_tag"], False)


async def test_a_user_is_found_under_any_name_and_route_among_many_entries(launch):
    erasing, serving = await launch()
    await serving.post(chat("one", safety_identifier="hashed", user="ann"))
    await serving.post(chat("two", max_tokens=5, metadata={"user_id": "ann"}), path="/v1/messages")
    for user in ("ann", "bob"):
        await serving.post(
            {"model": "m", "input": [f"{user} {n}" for n in range(700)], "user": user}, path="/v1/embeddings"
        )
    assert (await erasing.admin("DELETE", "/tenants/a/cache?user=ann")).json()["entries"] == 702
    assert (await serving.request("GET", "/v1/cache")).json()["entries"] == 700


async def test_one_request_is_erased_only_by_its_own_tenant(launch):
    erasing, serving = await launch()
    bad, _ = [(await serving.post(chat(question))).headers["x-request-id"] for question in ("bad", "good")]
    assert (await erasing.request("DELETE", f"/v1/cache?request_id={bad}", "b")).json()["entries"] == 0
    assert await serving.status_of(chat("bad")) == HIT
    assert (await erasing.admin("DELETE", f"/tenants/a/cache?request_id={bad}")).json()["entries"] == 1
    assert [await serving.status_of(chat(question)) for question in ("bad", "good", "bad")] == [MISS, HIT, HIT]


async def test_a_query_that_could_be_misread_erases_nothing(gateway):
    await gateway.post(chat(user="ann"))
    some_id = "req_" + "0" * 24
    for query in ("user", "user=", "user=ann&user=bob", "request_id=chatcmpl-1", f"user=ann&request_id={some_id}", "&"):
        assert (await gateway.request("DELETE", f"/v1/cache?{query}")).status_code == 400, query
    assert await gateway.status_of() == HIT


async def test_an_entry_of_an_earlier_release_goes_with_any_narrow_erase(start, redis):
    gateway = await start(redis_url=redis.url)
    await gateway.post(chat(user="private"))
    (records,) = redis.keys("*:records")
    ((entry_id, record),) = redis.hgetall(records).items()
    redis.hset(records, entry_id, record.partition(b";")[0])
    assert await gateway.status_of() == HIT
    assert (await gateway.request("DELETE", "/v1/cache?user=private")).json()["entries"] == 1
    assert b"private" not in repr(snapshot_of(redis)).encode()


async def test_a_running_gateway_puts_an_erase_back_after_a_rollback(start, redis):
    gateway = await start(redis_url=redis.url)
    for user in ("ann", "bob"):
        await gateway.post(chat(user, user=user))
    before = snapshot_of(redis)
    await gateway.request("DELETE", "/v1/cache?user=ann")
    roll_back(redis, before)
    assert await gateway.status_of(chat("ann"), headers={"cache-control": "no-store"}) == MISS
    await eventually(lambda: len(redis.keys("*:e:*")) == 1)
    assert await gateway.status_of(chat("bob")) == HIT


@pytest.mark.parametrize("kind", ["user", "request_id", "tenant"])
async def test_with_a_database_an_erase_outlasts_a_rollback_and_a_restart(
    start, redis, database_url, upstream, tmp_path, kind
):
    shared = {"redis_url": redis.url, "database_url": database_url, "secret": "s" * 32}
    cache = {"scope": "user", "ttl_seconds": 10**8}
    async with running_gateway(tmp_path, (await start(cache=cache)).policy, **shared) as first:
        request_id = (await first.post(chat(user="ann"))).headers["x-request-id"]
        await first.post(chat(user="bob"))
        before = snapshot_of(redis)
        query = {"user": {"user": "ann"}, "request_id": {"request_id": request_id}, "tenant": {}}[kind]
        assert (await first.request("DELETE", "/v1/cache", params=query)).json()["recorded"]
    roll_back(redis, before)
    second, no_store = await start(cache=cache, **shared), {"cache-control": "no-store"}
    statuses = [await second.status_of(chat(user=user), headers=no_store) for user in ("ann", "bob")]
    assert statuses == [MISS, MISS if kind == "tenant" else HIT]
    assert (upstream.salts[0] == upstream.salts[2]) == (kind == "request_id")
    await eventually(lambda: len(redis.keys("*:e:*")) == (kind != "tenant"))


async def test_redis_keeps_few_erases_and_a_forged_one_does_not_last(start, redis, monkeypatch):
    monkeypatch.setattr(tombstones, "MAX_TARGETS", 3)
    # An erase that is put back while a request is in flight would rightly keep its answer out.
    monkeypatch.setattr(retention, "RESTORE_SECONDS", 600)
    one, other = [await start(redis_url=redis.url, secret="s" * 32, cache={"scope": "user"}) for _ in range(2)]
    for number in range(9):
        await one.request("DELETE", f"/v1/cache?user={number}")
    (key,) = redis.keys("*:erased")
    assert (redis.zcard(key) <= 5, redis.zscore(key, "*") is not None) == (True, True)
    redis.zadd(key, {"*": 2**47, "+": 2**47})
    await other.post(chat(user="ann"))
    redis.set(key, "garbage")
    assert [await other.status_of(chat("new", user="ann")) for _ in range(2)] == [MISS, HIT]


@pytest.mark.parametrize("query", ["", "?user=ann"])
async def test_a_request_that_waited_through_an_erase_stores_nothing(launch, upstream, query):
    erasing, serving = await launch()
    upstream.will(held := held_answer())
    first = asyncio.create_task(serving.post(chat(user="ann")))
    await held.reached.wait()
    waiting = asyncio.create_task(serving.post(chat(user="ann")))
    steps = next(route.app for route in serving.app.public.routes if route.path == CHAT)._pipeline.caching
    await eventually(steps._waiters.total)
    await erasing.request("DELETE", f"/v1/cache{query}")
    held.release.set()
    await asyncio.gather(first, waiting)
    assert await serving.status_of() == MISS


async def test_the_salt_changes_whichever_of_a_users_names_is_erased(start, upstream):
    gateway = await start(cache={"scope": "user", "ttl_seconds": 10**8})
    for _ in range(2):
        await gateway.post(chat(safety_identifier="hashed", user="ann"))
        await gateway.request("DELETE", "/v1/cache?user=ann")
    assert len(set(upstream.salts)) == 2


async def test_a_new_erase_does_not_hide_that_an_earlier_one_was_lost(start, redis, monkeypatch):
    monkeypatch.setattr(retention, "RESTORE_SECONDS", 600)
    gateway = await start(redis_url=redis.url)
    await gateway.post(chat(user="ann"))
    before = snapshot_of(redis)
    await gateway.request("DELETE", "/v1/cache?user=ann")
    roll_back(redis, before)
    await gateway.request("DELETE", "/v1/cache?user=bob")
    assert redis.keys("*:e:*") == []


async def test_a_tenants_erases_pause_and_hold_up_neither_the_operator_nor_another(start, monkeypatch):
    monkeypatch.setattr("kvfence.cache.erasing._PAUSE_FACTOR", 10**9)
    monkeypatch.setattr("kvfence.cache.erasing._MAX_PAUSE_SECONDS", 600)
    gateway = await start(admin_key=ADMIN_KEY)
    await gateway.request("DELETE", "/v1/cache?user=1")
    paused = asyncio.create_task(gateway.request("DELETE", "/v1/cache?user=2"))
    assert (await gateway.request("DELETE", "/v1/cache", "b")).status_code == 200
    assert ((await gateway.admin("DELETE", "/tenants/a/cache")).status_code, paused.done()) == (200, False)
    paused.cancel()


async def test_a_name_that_comes_back_into_the_files_starts_empty(start, upstream, either_store):
    gateway = await start(cache={"ttl_seconds": 10**8}, **either_store)
    await gateway.post()
    entry = gateway.policy["tenants"].pop("a")
    await gateway.reload()
    await gateway.reload(tenants={"a": entry})
    assert (await gateway.status_of(), len(set(upstream.salts))) == (MISS, 2)
