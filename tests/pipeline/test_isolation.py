"""Nothing cached, in the gateway or in the engine, crosses from one scope to another."""

import re

import pytest

from tests.support.gateway import HIT, MISS, chat, key_of
from tests.support.upstream import JSONResponse, completion

LONG = " ".join(f"word{n}" for n in range(200))
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}, "uuid": "shared"}


async def cached_tokens(gateway, body, tenant="a"):
    return (await gateway.post(body, tenant)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_tenant_reuses_its_own_prefix_and_another_cannot_even_with_its_salt(start, upstream, either_store):
    gateway = await start(**either_store)
    assert [await gateway.status_of(chat(LONG)) for _ in range(2)] == [MISS, HIT]
    assert await cached_tokens(gateway, chat(LONG + " more")) > 150
    stolen = upstream.salts[0]
    assert await cached_tokens(gateway, chat(LONG, cache_salt=stolen), "b") == 0
    assert await cached_tokens(gateway, chat(LONG), "b") == 0
    assert stolen not in upstream.salts[2:]
    assert all(re.fullmatch(r"[0-9a-f]{64}-kvf1-[0-9a-f]{16}-1000-0-\d{10}", salt) for salt in upstream.salts)


async def test_naming_another_tenant_changes_nothing(gateway):
    await gateway.post()
    reply = await gateway.post(chat(user="a", tenant="a"), "b", headers={"x-tenant-id": "a"})
    assert reply.headers["cache-status"] == MISS
    assert (await gateway.record_of(reply))["tenant"] == "b"


@pytest.mark.parametrize(("field", "salts"), [("cache_salt", 3), ("prompt_cache_key", 1)])
async def test_both_fields_keep_answers_apart_and_only_cache_salt_the_prefixes(gateway, upstream, field, salts):
    bodies = [chat(), chat(**{field: "x"}), chat(**{field: "y"}), chat(**{field: "x"})]
    assert [await gateway.status_of(body) for body in bodies] == [MISS, MISS, MISS, HIT]
    assert len(set(upstream.salts)) == salts
    assert "prompt_cache_key" not in upstream.last


async def test_user_scope_fences_each_end_user(start, upstream):
    gateway = await start(cache={"scope": "user"})
    bodies = [chat(user="u"), chat(user="v"), chat(user="u"), chat(user="v", safety_identifier="u")]
    assert [await gateway.status_of(body) for body in bodies] == [MISS, MISS, HIT, HIT]
    assert await gateway.status_of(chat(user="u"), "b") == MISS
    for nobody in (chat(), chat(user=""), chat()):
        assert await gateway.status_of(nobody) == "kvfence; fwd=bypass; detail=no_user"
    assert len(set(upstream.salts)) == 6


async def test_under_tenant_scope_users_share(gateway):
    assert [await gateway.status_of(chat(user=user)) for user in "uv"] == [MISS, HIT]


async def test_without_prefix_cache_every_salt_is_new(start):
    gateway = await start(cache={"prefix_cache": False})
    assert [await cached_tokens(gateway, chat(f"{LONG} {n}")) for n in range(2)] == [0, 0]


async def test_the_salt_turns_over_with_the_ttl_and_with_an_erase(start, upstream):
    gateway = await start(cache={"ttl_seconds": 10**8})
    await gateway.post(chat("1"))
    await gateway.post(chat("2"))
    gateway.clock.skipped += 10**8
    await gateway.post(chat("3"))
    await gateway.request("DELETE", "/v1/cache")
    await gateway.post(chat("4"))
    first, same, later, erased = upstream.salts
    assert first == same
    assert len({first, later, erased}) == 3


async def test_media_ids_follow_the_tenant_and_the_content(gateway, upstream):
    other = {**IMAGE, "image_url": {"url": "data:image/png;base64,BBBB"}}
    unnamed = {name: value for name, value in IMAGE.items() if name != "uuid"}
    for tenant in "ab":
        await gateway.post(chat([IMAGE, other, unnamed]), tenant)
    of_a, of_b = ([part["uuid"] for part in sent.body["messages"][0]["content"]] for sent in upstream.received)
    assert of_a[0] == of_a[2]
    assert len({"shared", *of_a, *of_b}) == 5


async def test_no_client_header_and_no_cookie_reaches_the_upstream(start, upstream, monkeypatch):
    monkeypatch.setenv("ENGINE_KEY", "engine-key")
    gateway = await start(main={"api_key_env": "ENGINE_KEY", "url": upstream.url.replace("127.0.0.1", "localhost")})
    upstream.will(JSONResponse(completion(), headers={"set-cookie": "pod=7", "x-internal": "1"}))
    sent = {"x-api-key": key_of("a"), "x-request-id": "mine", "x-tenant-id": "b", "traceparent": "00", "cookie": "c=1"}
    reply = await gateway.post(headers=sent)
    await gateway.post(tenant="b")
    assert not {"set-cookie", "x-internal"} & set(reply.headers)
    for received in upstream.received:
        assert received.headers["authorization"] == "Bearer engine-key"
        assert not set(sent) & set(received.headers)


async def test_a_busy_tenant_evicts_only_itself(start, either_store):
    gateway = await start(cache={"max_entries": 3}, **either_store)
    await gateway.post(chat("mine"), "b")
    for n in range(10):
        await gateway.post(chat(str(n)))
    assert await gateway.status_of(chat("mine"), "b") == HIT
    assert await gateway.status_of(chat("0")) == MISS
