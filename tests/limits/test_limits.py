import asyncio
from collections import Counter

from kvfence.limits import quota
from kvfence.pipeline import caching
from tests.limits.support import outlast_a_lease
from tests.support.gateway import CHAT, HIT, MISS, chat, eventually, key_of
from tests.support.redis import redis_server
from tests.support.upstream import JSONResponse, PausedReply, chunk, completion, held_answer

COLLAPSED = "kvfence; fwd=miss; collapsed"


def limits(**fields):
    return {"limit_policy": {"a": fields}}


async def tokens_used(gateway):
    reply = await gateway.post(chat("never asked"), headers={"cache-control": "only-if-cached"})
    return int(reply.headers["x-ratelimit-limit-tokens"]) - int(reply.headers["x-ratelimit-remaining-tokens"])


async def test_hits_count_as_requests_and_refusals_do_not(start, either_store):
    gateway = await start(limits(requests_per_minute=3), **either_store)
    assert (await gateway.post(b"{")).status_code == 400
    replies = [await gateway.post() for _ in range(5)]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 429, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["2", "1", "0", "0", "0"]
    assert 0 < int(replies[-1].headers["retry-after"]) <= 60
    assert (await gateway.post(tenant="b")).status_code == 200
    gateway.clock.skipped += 61
    assert await gateway.status_of() == HIT


async def test_tokens_are_settled_from_usage_and_hits_and_failures_are_free(start, upstream, either_store):
    gateway = await start(limits(tokens_per_minute=1000), **either_store)
    upstream.will(
        completion(), JSONResponse({}, 400), completion(usage={"prompt_tokens": 900, "completion_tokens": 80})
    )
    for body in (chat(max_tokens=500), chat(max_tokens=500), chat("refused")):
        await gateway.post(body)
    assert await tokens_used(gateway) == 13
    await gateway.post(chat("long"))
    assert (await gateway.post(chat("one too many"))).status_code == 429
    assert await gateway.status_of(chat("long")) == HIT
    assert (await gateway.post(chat("x" * 5000))).headers["x-should-retry"] == "false"


async def test_a_client_that_hangs_up_before_the_usage_still_pays(start, upstream, either_store):
    gateway = await start(limits(tokens_per_minute=1000), **either_store)
    upstream.will(PausedReply(chunk({"content": "x"}) * 400))
    async with gateway.http.stream("POST", CHAT, json=chat(stream=True), headers={"api-key": key_of("a")}) as reply:
        seen, lines = 0, reply.aiter_lines()
        while seen < 400:
            seen += bool(await anext(lines))
    await eventually(gateway.audit)
    assert await tokens_used(gateway) == 402


async def test_a_slot_is_held_while_it_is_renewed_and_a_hit_needs_none(start, upstream, either_store, monkeypatch):
    monkeypatch.setattr(quota, "RENEW_SECONDS", 0.01)
    gateway = await start(limits(max_concurrency=1), **either_store)
    await gateway.post(chat("cached"))
    upstream.will(held := held_answer())
    slow = asyncio.create_task(gateway.post())
    await held.reached.wait()
    await outlast_a_lease(gateway, monkeypatch)
    assert (await gateway.post(chat("another"))).status_code == 429
    assert await gateway.status_of(chat("cached")) == HIT
    held.release.set()
    await slow
    assert await gateway.status_of(chat("another")) == MISS


async def test_without_redis_the_limits_hold_in_the_process(start):
    with redis_server() as server:
        gateway = await start(limits(requests_per_minute=2, max_concurrency=1), redis_url=server.url)
    assert [(await gateway.post()).status_code for _ in range(3)] == [200, 200, 429]


async def waiting(gateway, upstream, reply, count):
    upstream.will(reply)
    first = asyncio.create_task(gateway.post())
    await reply.reached.wait()
    return asyncio.gather(first, *[gateway.post() for _ in range(count)])


async def test_identical_requests_make_one_call_and_a_stream_never_waits(start, upstream, either_store, monkeypatch):
    waiters, wait = [], caching.CacheSteps._wait_for_identical
    monkeypatch.setattr(caching.CacheSteps, "_wait_for_identical", lambda *args: waiters.append(1) or wait(*args))
    gateway = await start(limits(max_concurrency=2), **either_store)
    replies = await waiting(gateway, upstream, held := held_answer(), 20)
    await eventually(lambda: len(waiters) == 20)
    assert await gateway.status_of(tenant="b") == MISS
    assert await gateway.status_of(chat(stream=True), headers={"cache-control": "no-store"}) == MISS
    held.release.set()
    assert Counter(reply.headers["cache-status"] for reply in await replies) == {MISS: 1, COLLAPSED: 20}
    assert len(upstream.received) == 3


async def test_waiters_all_go_on_when_nothing_is_stored(start, upstream, either_store):
    gateway = await start(**either_store)
    replies = await waiting(gateway, upstream, failing := PausedReply(rest=b"{}", media_type="application/json"), 5)
    await asyncio.sleep(0.1)
    failing.release.set()
    assert [reply.status_code for reply in await replies] == [502, *[200] * 5]


async def test_the_wait_is_bounded(gateway, upstream, monkeypatch):
    monkeypatch.setattr(caching, "WAIT_SECONDS", 0.05)
    replies = await waiting(gateway, upstream, held := held_answer(), 0)
    assert await gateway.status_of() == MISS
    held.release.set()
    await replies


async def test_a_quiet_tenant_overtakes_a_flood_at_the_upstream(start, upstream):
    gateway = await start(main={"max_concurrency": 1})
    upstream.will(held := held_answer())
    state = gateway.app.queues.by_upstream["main"]
    flood = asyncio.gather(*[gateway.post(chat(str(n))) for n in range(201)])
    await eventually(lambda: state.waiting == 200)
    quiet, leaving = (asyncio.create_task(gateway.post(chat(word), "b")) for word in ("quiet", "leaving"))
    await eventually(lambda: state.waiting == 202)
    leaving.cancel()
    await eventually(lambda: state.waiting == 201)
    held.release.set()
    await asyncio.gather(flood, quiet)
    asked = [sent.body["messages"][0]["content"] for sent in upstream.received]
    assert ("quiet" in asked[1:3], "leaving" in asked) == (True, False)
