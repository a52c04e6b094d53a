"""What a request reserves of the month, and what it is billed however it ends."""

import asyncio

import aiohttp
import pytest
from redis import Redis

from kvfence.limits import quota
from kvfence.server.connection import ClientConnection
from tests.limits.support import outlast_a_lease
from tests.store.test_large_values import Narrows
from tests.support.gateway import CHAT, MISS, chat, eventually
from tests.support.redis import redis_server
from tests.support.upstream import USAGE, PausedReply, chunk, completion, event, held_answer, stream

BOTH = {"limit_policy": {"a": {"tokens_per_minute": 10_000, "tokens_per_month": 100_000}}}
MONTH = {"limit_policy": {"a": {"tokens_per_month": 1000}}}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
NOTHING = (None, None, False)


async def billed(gateway):
    """Returns the last record's counts, having checked that the minute and the month have paid the same."""
    record = (await eventually(gateway.audit))[-1]
    total = (record["prompt_tokens"] or 0) + (record["completion_tokens"] or 0)
    minute = await gateway.post(chat("never asked"), headers={"cache-control": "only-if-cached"})
    assert int(minute.headers["x-ratelimit-remaining-tokens"]) == 10_000 - total
    month = await gateway.post(chat("too long", max_tokens=200_000))
    assert f"has {100_000 - total} left" in month.text
    await eventually(lambda: gateway.audit()[-1]["status"] == 429)
    return record["prompt_tokens"], record["completion_tokens"], record["estimated"]


async def test_requests_in_flight_hold_their_part_of_the_month(start, upstream, either_store, monkeypatch):
    monkeypatch.setattr(quota, "RENEW_SECONDS", 0.01)
    gateway = await start(MONTH, **either_store)
    upstream.will(held := held_answer())
    first = asyncio.create_task(gateway.post(chat(max_tokens=900), headers={"cache-control": "no-store"}))
    await held.reached.wait()
    await outlast_a_lease(gateway, monkeypatch)
    replies = await asyncio.gather(*[gateway.post(chat(str(number), max_tokens=900)) for number in range(5)])
    assert [reply.status_code for reply in replies] == [429] * 5
    assert (replies[0].json()["error"]["code"], replies[0].headers["retry-after"]) == ("rate_limit_exceeded", "1")
    held.release.set()
    await first
    assert await gateway.status_of(chat("next", max_tokens=900)) == MISS


@pytest.mark.parametrize(("month", "at_once"), [(1000, 1), (40_000, 3)])
async def test_answers_with_no_limit_cannot_all_spend_the_same_tokens(start, upstream, either_store, month, at_once):
    gateway = await start({"limit_policy": {"a": {"tokens_per_month": month}}}, **either_store)
    upstream.will(*(answers := [held_answer() for _ in range(at_once)]))
    requests = [asyncio.create_task(gateway.post(chat(str(number)))) for number in range(at_once)]
    await eventually(lambda: all(answer.reached.is_set() for answer in answers))
    refusal = await gateway.post(chat("one more"))
    assert (refusal.status_code, refusal.headers.get("retry-after")) == (429, "1")
    for answer in answers:
        answer.release.set()
    await asyncio.gather(*requests)
    assert await gateway.status_of(chat("one more")) == MISS
    assert not any(b"max_tokens" in sent.raw for sent in upstream.received)


async def test_one_request_cannot_ask_for_more_than_the_month_has(start, upstream, either_store):
    gateway = await start(MONTH, **either_store)
    for body in (chat(max_tokens=100_000), chat(max_tokens=100, n=10), chat(min_tokens=1000), chat("word " * 1000)):
        reply = await gateway.post(body)
        assert (reply.status_code, reply.headers.get("x-should-retry")) == (429, "false")
        assert "has 1000 left" in reply.json()["error"]["message"]
    assert not upstream.received


def message_events(*usages):
    opening = {"role": "assistant", "content": [], "usage": {"input_tokens": 240, "output_tokens": 1}}
    return [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " ship"}}] * 3,
        *[{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage} for usage in usages],
        {"type": "message_stop"},
    ]


REFUSAL = {"error": {"code": 400, "message": "Too long."}}
FAILED = {"status": "failed", "error": {"message": "Oh."}, "usage": {"input_tokens": 70, "output_tokens": 30}}
ZEROS = {"input_tokens": 0, "output_tokens": 0, "cache_read_input_tokens": 0}
NO_USAGE = dict.fromkeys(USAGE, 0)
ENDINGS = {
    "refused by the first event": (CHAT, [REFUSAL], NOTHING),
    "refused in a plain reply": (CHAT, REFUSAL, NOTHING),
    "failed after some output": (CHAT, [chunk({"content": " ship"}), REFUSAL], (2, 1, True)),
    "an error with counts": (CHAT, [{**REFUSAL, "usage": USAGE}], (9, 4, False)),
    "zeros for counts": (CHAT, completion("ship", usage=NO_USAGE), (2, 1, True)),
    "zeros after a chat's counts": (
        CHAT,
        [chunk({"content": " ship"}, "stop"), *[{"choices": [], "usage": one} for one in (USAGE, NO_USAGE)]],
        (9, 4, False),
    ),
    "an error with zeros": (
        CHAT,
        [{"choices": [], "usage": USAGE}, {**REFUSAL, "usage": NO_USAGE}],
        (9, 4, False),
    ),
    "response.failed": (RESPONSES, [{"type": "response.failed", "response": FAILED}], (70, 30, False)),
    "response.failed at once": (RESPONSES, [{"type": "response.failed", "response": {"usage": None}}], NOTHING),
    "a plain failed response": (RESPONSES, FAILED, (70, 30, False)),
    "a zero prompt at the end": (MESSAGES, message_events({**ZEROS, "output_tokens": 7}), (240, 7, False)),
    "zeros after the counts": (MESSAGES, message_events({"output_tokens": 7}, ZEROS), (240, 7, False)),
    "zeros alone at the end": (MESSAGES, message_events(ZEROS), (240, 3, True)),
    "a cached prompt": (
        MESSAGES,
        message_events({"input_tokens": 0, "cache_read_input_tokens": 240, "output_tokens": 7}),
        (240, 7, False),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_the_record_the_minute_and_the_month_follow_one_rule(start, upstream, ending):
    path, reply, expected = ENDINGS[ending]
    gateway, is_stream = await start(BOTH), isinstance(reply, list)
    upstream.will(stream(*[one if type(one) is bytes else event(one) for one in reply]) if is_stream else reply)
    body = {"model": "m", "input": "Hello?"} if path == RESPONSES else chat(max_tokens=2000)
    await gateway.post({**body, "stream": is_stream}, path=path)
    assert await billed(gateway) == expected


async def test_a_client_that_leaves_while_the_gateway_connects_pays_nothing(start, monkeypatch):
    gateway, connecting, connect = await start(BOTH), asyncio.Event(), aiohttp.TCPConnector.connect
    await gateway.post(tenant="b")
    await eventually(gateway.audit)

    async def never_connect(connector, request, **options):
        if request.url.path != CHAT:
            return await connect(connector, request, **options)
        connecting.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(aiohttp.TCPConnector, "connect", never_connect)
        request = asyncio.create_task(gateway.post(chat(max_tokens=20_000)))
        await connecting.wait()
        request.cancel()
        await eventually(lambda: len(gateway.audit()) == 2)
    assert await billed(gateway) == NOTHING


@pytest.fixture
def hung_up(monkeypatch):
    """Is set once the gateway has seen a client leave."""
    seen, hang_up = asyncio.Event(), ClientConnection.hang_up
    monkeypatch.setattr(ClientConnection, "hang_up", lambda connection: (hang_up(connection), seen.set()))
    return seen


async def test_a_client_that_leaves_while_redis_decides_pays_nothing(start, hung_up):
    with redis_server() as server, Redis.from_url(server.url) as redis:
        gateway = await start(BOTH, redis_url=server.url + "?socket_timeout=30")
        await gateway.post(tenant="b")
        await eventually(gateway.audit)
        store, asking = gateway.app._store, asyncio.Event()
        begin = store.begin
        store.begin = lambda *arguments, **options: asking.set() or begin(*arguments, **options)
        redis.client_pause(30_000, all=False)
        request = asyncio.create_task(gateway.post(chat(max_tokens=20_000)))
        await asking.wait()
        hung_up.clear()
        request.cancel()
        await hung_up.wait()
        redis.client_unpause()
        await eventually(lambda: len(gateway.audit()) == 2)
        assert await billed(gateway) == NOTHING


async def test_a_client_that_leaves_during_a_large_write_is_settled(start, upstream, stack, hung_up):
    narrows = Narrows(stack.enter_context(redis_server()).port)
    relay = await asyncio.start_server(narrows.connect, "127.0.0.1", 0)
    stack.callback(relay.close)
    gateway = await start(BOTH, redis_url=f"redis://127.0.0.1:{relay.sockets[0].getsockname()[1]}")
    upstream.will(completion("ship " * 300_000))
    request = asyncio.create_task(gateway.post(chat(max_tokens=5000)))
    await narrows.stopped.wait()
    hung_up.clear()
    request.cancel()
    await hung_up.wait()
    narrows.opened.set()
    assert await billed(gateway) == (9, 4, False)


async def test_an_abandoned_call_keeps_its_reservation_in_the_minute_only(start, upstream):
    gateway = await start(BOTH)
    upstream.will(held := PausedReply())
    request = asyncio.create_task(gateway.post(chat(max_tokens=5000)))
    await held.reached.wait()
    request.cancel()
    await eventually(gateway.audit)
    refusal = await gateway.post(chat(max_tokens=200_000))
    assert ("has 99998 left" in refusal.text, refusal.headers["x-ratelimit-remaining-tokens"]) == (True, "4998")
