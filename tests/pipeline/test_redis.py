"""What someone who can read or write Redis gets out of it."""

import pytest
from redis import Redis

from tests.support.gateway import HIT, MISS, chat, eventually
from tests.support.redis import redis_server
from tests.support.upstream import completion


@pytest.fixture
def server():
    with redis_server("--rdbcompression", "no") as server:
        yield server


@pytest.fixture
def redis(server):
    with Redis.from_url(server.url) as client:
        yield client


async def stored(gateway, redis, body, tenant="a"):
    before = set(redis.keys("*:e:*"))
    await gateway.post(body, tenant)
    (key,) = set(redis.keys("*:e:*")) - before
    return key


@pytest.mark.parametrize("tenant", ["a", "b"])
async def test_a_copied_entry_is_a_miss(start, server, redis, tenant):
    gateway = await start(redis_url=server.url)
    source, target = await stored(gateway, redis, chat("1")), await stored(gateway, redis, chat("2"), tenant)
    redis.set(target, redis.get(source), keepttl=True)
    reply = await gateway.post(chat("2"), tenant)
    assert reply.headers["cache-status"] == MISS
    assert (await gateway.record_of(reply))["cache_reason"] == "broken_seal"
    assert await gateway.status_of(chat("2"), tenant) == HIT


@pytest.mark.parametrize("offset", [0, 7, 12, 30, -1])
async def test_an_edited_entry_is_a_miss(start, server, redis, offset):
    gateway = await start(redis_url=server.url)
    key = await stored(gateway, redis, chat())
    value = bytearray(redis.get(key))
    value[offset] ^= 1
    redis.set(key, bytes(value), keepttl=True)
    assert await gateway.status_of() == MISS


async def test_an_entry_that_is_put_back_does_not_outlive_its_ttl(start, server, redis):
    gateway = await start(redis_url=server.url)
    key = await stored(gateway, redis, chat())
    old = redis.get(key)
    gateway.clock.skipped += 3601
    await gateway.post()
    redis.set(key, old, keepttl=True)
    assert await gateway.status_of() == MISS


async def test_a_dump_shows_no_name_prompt_answer_or_salt(start, upstream, server, redis):
    gateway = await start(redis_url=server.url, cache={"scope": "user"})
    await gateway.reload(tenants={"acme-corp": gateway.policy["tenants"]["a"], "a": {"keys": []}})
    upstream.will(completion("the launch is on Tuesday"))
    await gateway.post(chat("when is the launch?", user="someone@example.com"))
    dump = b"".join(key + redis.dump(key) for key in redis.keys("*"))
    assert len(redis.keys("*:e:*")) == 1
    for text in ("acme", "launch", "Tuesday", "someone", upstream.salts[0]):
        assert text.encode() not in dump


async def test_a_lowered_ttl_and_quota_reach_a_tenant_that_sends_nothing_more(start, server, redis):
    gateway = await start(redis_url=server.url)
    for n in range(5):
        await gateway.post(chat(str(n)))
    await gateway.reload(cache_policy={"a": {"max_entries": 2}})
    await eventually(lambda: len(redis.keys("*:e:*")) == 2)
    await gateway.reload(cache_policy={"a": {"ttl_seconds": 1}})
    await eventually(lambda: all(key.endswith(b":generation") for key in redis.keys("*")))


async def test_without_redis_requests_are_misses_under_the_same_salt(start, upstream, server):
    gateway = await start(redis_url=server.url, cache={"ttl_seconds": 10**8})
    await gateway.post()
    server.process.kill()
    server.process.wait()
    reply = await gateway.post()
    assert (reply.status_code, reply.headers["cache-status"]) == (200, MISS)
    assert (await gateway.record_of(reply))["cache_reason"] == "store_unavailable"
    assert upstream.salts[0] == upstream.salts[1]
    assert (await gateway.request("DELETE", "/v1/cache")).status_code == 503
