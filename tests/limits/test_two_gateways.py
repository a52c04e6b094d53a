"""Limits, fairness and coalescing across two `kvfence serve` processes, and what a storm of failures leaves behind."""

import asyncio
import secrets
import time
from collections import Counter
from contextlib import ExitStack

import aiohttp
import pytest
from aiohttp import web
from redis.asyncio import Redis

from kvfence.upstream import heartbeat
from tests.support.gateway import CHAT, MISS, base_policy, chat, eventually, key_of, merged
from tests.support.patience import patient
from tests.support.process import gateway_process
from tests.support.redis import redis_server
from tests.support.upstream import chunk, completion

LAPSE_SECONDS = 15
COLLAPSED = "kvfence; fwd=miss; collapsed"


class Engine:
    """Answers once `open` is set, and bills `max_tokens`. A prompt's first word may name a way to fail."""

    def __init__(self):
        self.open, self.asked = asyncio.Event(), []

    async def reply(self, request):
        body = await request.json()
        self.asked.append(body)
        word = body["messages"][-1]["content"].splitlines()[-1].split()[0]
        if word == "fail":
            return web.json_response({}, status=500)
        if word in ("cut", "stall"):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(chunk({"content": "x"}))
            if word == "cut":
                return response
        await (asyncio.Event() if word in ("hang", "stall") else self.open).wait()
        usage = {"prompt_tokens": 1, "completion_tokens": body.get("max_tokens", 2) - 1}
        return web.json_response(completion(usage=usage))


@pytest.fixture
async def engine(stack):
    engine, app = Engine(), web.Application()
    app.router.add_post(CHAT, engine.reply)
    engine.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await engine.runner.setup()
    stack.push_async_callback(engine.runner.cleanup)
    await web.TCPSite(engine.runner, "127.0.0.1", 0, backlog=1024).start()
    engine.url = f"http://127.0.0.1:{engine.runner.addresses[0][1]}"
    return engine


@pytest.fixture
def server(stack):
    """A Redis of this test's own, so that every key in it is the test's."""
    return stack.enter_context(redis_server())


@pytest.fixture
async def redis(stack, server):
    return await stack.enter_async_context(Redis.from_url(server.url))


@pytest.fixture
async def http(stack):
    return await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))


@pytest.fixture
def pair(stack, engine, server):
    async def start(limits, **main):
        changes = {"limit_policy": limits, "upstreams": {"main": main}}
        policy, secret = merged(base_policy(engine.url), changes), secrets.token_hex(32)
        processes = stack.enter_context(ExitStack())
        url = patient(server.url)
        both = [gateway_process(policy, redis_url=url, secret=secret) for _ in range(2)]
        return await asyncio.gather(*[asyncio.to_thread(processes.enter_context, one) for one in both])

    return start


async def post(http, gateway, body, tenant="a"):
    async with http.post(gateway.url + CHAT, json=body, headers={"api-key": key_of(tenant)}) as reply:
        await reply.read()
        return reply


def send(http, gateways, bodies, tenant="a"):
    """All at once, to each gateway in turn."""
    return [asyncio.create_task(post(http, gateways[n % len(gateways)], body, tenant)) for n, body in enumerate(bodies)]


def distinct(count, **fields):
    return [chat(secrets.token_hex(4), **fields) for _ in range(count)]


async def statuses(calls):
    return Counter(reply.status for reply in await asyncio.gather(*calls))


async def until_slots_are(redis, count, seconds=20):
    async def reached():
        return sum([await redis.zcard(key) for key in await redis.keys("*:slots")]) == count

    await eventually(reached, seconds)


async def test_limits_hold_across_both(pair, engine, http):
    gateways = await pair({"a": {"max_concurrency": 5}, "b": {"requests_per_minute": 25}})
    calls = send(http, gateways, distinct(40))
    await eventually(lambda: sum(call.done() for call in calls) + len(engine.asked) == 40)
    engine.open.set()
    assert await statuses(calls) == {200: 5, 429: 35}
    assert await statuses(send(http, gateways, distinct(60), "b")) == {200: 25, 429: 35}
    assert len(engine.asked) == 30


async def test_a_killed_gateways_slots_come_back_and_a_live_ones_stay_taken(pair, engine, http):
    doomed, survivor = await pair({"a": {"max_concurrency": 3}})
    kept = send(http, [survivor], [chat("hang on")])
    await eventually(lambda: engine.asked)
    lost = send(http, [doomed], distinct(2))
    await eventually(lambda: len(engine.asked) == 3)
    assert (await post(http, survivor, chat())).status == 429
    doomed.process.kill()
    doomed.process.wait()
    lapsed = time.monotonic() + LAPSE_SECONDS
    await asyncio.gather(*lost, return_exceptions=True)

    while len(engine.asked) < 5:
        sent, before = time.monotonic(), len(engine.asked)
        [call] = send(http, [survivor], distinct(1))
        await eventually(lambda call=call, before=before: call.done() or len(engine.asked) > before)
        if call.done():
            assert call.result().status == 429
            assert sent < lapsed
            await asyncio.sleep(0.1)
        else:
            kept.append(call)
    extra = await post(http, survivor, chat("fail if admitted"))
    assert extra.status == 429
    engine.open.set()
    assert await statuses(kept[1:]) == {200: 2}
    kept[0].cancel()


async def requests_counted(http, gateway, tenants):
    """The one sign of a waiter that can be seen from outside. Asking counts as a request too."""
    counted = 0
    for tenant in tenants:
        headers = {"api-key": key_of(tenant), "cache-control": "only-if-cached"}
        async with http.post(gateway.url + CHAT, json=chat("never asked"), headers=headers) as reply:
            counted += int(reply.headers["x-ratelimit-limit-requests"])
            counted -= int(reply.headers["x-ratelimit-remaining-requests"])
    return counted


async def outcomes_of_100(http, gateways, engine, tenants):
    """The engine answers only once all have arrived."""
    engine.open.clear()
    expected, body = await requests_counted(http, gateways[0], tenants) + 100, chat(tenants)
    calls = [call for tenant in tenants for call in send(http, gateways, [body] * (100 // len(tenants)), tenant)]

    async def all_have_arrived():
        nonlocal expected
        expected += len(tenants)
        return await requests_counted(http, gateways[0], tenants) == expected

    await eventually(all_have_arrived)
    engine.open.set()
    return Counter(reply.headers["cache-status"] for reply in await asyncio.gather(*calls))


async def test_100_identical_requests_make_one_call_for_each_tenant(pair, engine, http):
    gateways = await pair({"default": {"requests_per_minute": 10_000}})
    assert await outcomes_of_100(http, gateways, engine, "a") == {MISS: 1, COLLAPSED: 99}
    assert len(engine.asked) == 1
    assert await outcomes_of_100(http, gateways, engine, "ab") == {MISS: 2, COLLAPSED: 98}
    assert len(engine.asked) == 3


async def test_backlogged_tenants_get_equal_tokens_whatever_their_requests_size(pair, engine, http, redis):
    gateways = await pair({"default": {"max_concurrency": 1000}}, max_concurrency=1)
    large = send(http, gateways, distinct(40, max_tokens=1000), "a")
    await until_slots_are(redis, 40)
    small = send(http, gateways, distinct(400, max_tokens=100), "b")
    await until_slots_are(redis, 440)
    engine.open.set()
    assert await statuses(large + small) == {200: 440}

    # Both ask for 40,000 tokens, so it is halfway, with both still waiting, that shows how they were served.
    served = Counter()
    for body in engine.asked:
        if served.total() < 40_000:
            served[body["max_tokens"]] += body["max_tokens"]
    assert served[1000] == pytest.approx(served[100], rel=0.2)


async def go_wrong(http, gateway, number):
    """Each prompt is sent twice running, so that some requests are waiting on another when it ends."""
    word, streamed, patience = [
        ("fail", False, None),
        ("cut", True, None),
        ("hang", False, None),
        ("stall", True, None),
        ("hang", False, 0.001 * (1 + number % 50)),
        ("stall", True, 0.001 * (1 + number % 50)),
    ][number // 2 % 6]
    try:
        async with asyncio.timeout(patience):
            return (await post(http, gateway, chat(f"{word} {number // 2}", stream=streamed))).status
    except TimeoutError:
        return "abandoned"


async def test_1000_requests_that_end_badly_leave_nothing_behind(start, engine, server, redis, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 1000)  # It would keep a connection open.
    main = {"url": engine.url, "max_concurrency": 20, "timeouts": {"first_byte_seconds": 0.1, "idle_seconds": 0.1}}
    limits = {"limit_policy": {"a": {"max_concurrency": 1000, "tokens_per_minute": 10**9}}}
    gateway = await start(limits, main=main, redis_url=server.url)
    await redis.ping()
    tasks, numbers, endings = asyncio.all_tasks(), iter(range(1000)), Counter()

    async def client(http):
        for number in numbers:
            endings.update([await go_wrong(http, gateway, number)])

    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*[client(http) for _ in range(60)])
    assert endings.total() == 1000
    assert {502, 504, "abandoned"} <= set(endings) <= {200, 502, 504, "abandoned"}

    queue = gateway.app.queues.by_upstream["main"]
    await eventually(lambda: (queue.running, queue.waiting) == (0, 0))
    # Far sooner than they would lapse by themselves.
    await until_slots_are(redis, 0, seconds=5)
    assert await redis.keys("*:lease:*") == []
    await eventually(lambda: not engine.runner.server.connections)
    await eventually(lambda: asyncio.all_tasks() <= tasks)
