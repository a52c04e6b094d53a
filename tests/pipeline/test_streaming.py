import asyncio
import gzip
import json

import openai
import pytest

from tests.support.gateway import CHAT, HIT, apart_from_identity, chat, eventually, key_of
from tests.support.observer import unpadded
from tests.support.upstream import DONE, USAGE, PausedReply, chunk, completion, event, held_answer, stream

DETAILED_USAGE = {**USAGE, "prompt_tokens_details": {"cached_tokens": 3}}
TOKEN = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}
CALLS = [
    {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
    {"id": "call_2", "type": "function", "function": {"name": "time", "arguments": "{}"}},
]
RICH = completion(
    usage=DETAILED_USAGE,
    choices=[
        {
            "index": 0,
            "message": {"role": "assistant", "content": None, "reasoning": "Let me see.", "tool_calls": CALLS},
            "logprobs": None,
            "finish_reason": "tool_calls",
        },
        {
            "index": 1,
            "message": {"role": "assistant", "content": "Hi Hi"},
            "logprobs": {"content": [TOKEN, TOKEN]},
            "finish_reason": "stop",
        },
    ],
)
RICH_EVENTS = [
    chunk({"role": "assistant", "content": "Hi"}, index=1, logprobs={"content": [TOKEN]}),
    chunk({"role": "assistant", "content": "", "reasoning": "Let me"}),
    chunk({"reasoning": " see."}),
    chunk({"tool_calls": [{**CALLS[0], "index": 0, "function": {"name": "weather", "arguments": '{"city"'}}]}),
    chunk({"content": " Hi"}, "stop", index=1, logprobs={"content": [TOKEN]}),
    chunk({"tool_calls": [{"index": 0, "function": {"arguments": ': "Oslo"}'}}, {**CALLS[1], "index": 1}]}),
    chunk(finish_reason="tool_calls"),
    chunk(usage=DETAILED_USAGE),
    DONE,
]


def open_stream(gateway, body=None):
    return gateway.http.stream("POST", CHAT, json=body or chat(stream=True), headers={"x-api-key": key_of("a")})


async def text_of(gateway):
    events = await gateway.sdk().chat.completions.create(**chat(), stream=True)
    return "".join([part.choices[0].delta.content or "" async for part in events])


async def test_a_stream_is_served_again_as_a_plain_reply(gateway, upstream):
    upstream.will(stream(*RICH_EVENTS))
    await gateway.post(chat(n=2, stream=True))
    plain = await gateway.post(chat(n=2))
    assert (plain.headers["cache-status"], apart_from_identity(plain.json())) == (HIT, apart_from_identity(RICH))


async def test_a_plain_reply_is_served_again_as_a_stream(gateway, upstream):
    upstream.will(RICH)
    plain = await gateway.sdk().chat.completions.create(**chat(n=2))
    async with gateway.sdk().chat.completions.stream(**chat(n=2), stream_options={"include_usage": True}) as events:
        final = await events.get_final_completion()
    assert len(upstream.received) == 1
    assert final.usage == plain.usage
    called, answered = final.choices
    assert (called.finish_reason, called.message.reasoning) == ("tool_calls", "Let me see.")
    assert len({call.id for call in called.message.tool_calls} - {call["id"] for call in CALLS}) == len(CALLS)
    assert [(call.function.name, call.function.arguments) for call in called.message.tool_calls] == [
        tuple(call["function"].values()) for call in CALLS
    ]
    assert (answered.message.content, answered.logprobs) == ("Hi Hi", plain.choices[1].logprobs)


@pytest.mark.parametrize("first_streamed", [False, True])
async def test_completions_share_entries_too(gateway, upstream, first_streamed):
    async def texts(streamed):
        reply = await gateway.sdk().completions.create(model="m", prompt=["one", "two"], temperature=0, stream=streamed)
        found = ["", ""]
        for part in [part async for part in reply] if streamed else [reply]:
            for choice in part.choices:
                found[choice.index] += choice.text
        return found

    first = await texts(first_streamed)
    assert all(first)
    assert (await texts(not first_streamed), len(upstream.received)) == (first, 1)


@pytest.mark.parametrize("wanted", [False, True])
async def test_usage_goes_only_to_a_client_that_asked(gateway, wanted):
    for _ in ("miss", "hit"):
        reply = await gateway.post(chat(stream=True, stream_options={"include_usage": wanted}))
        assert reply.text.count('"prompt_tokens"') == wanted
        assert reply.content.endswith(DONE)
        assert (await gateway.record_of(reply))["completion_tokens"] > 0


TEXT = "naïve\u2028日本語 😀"
WHOLE = b": ping\n\n" + chunk({"role": "assistant", "content": TEXT}) + chunk(finish_reason="stop") + DONE


@pytest.mark.parametrize(
    "reply",
    [
        stream(*[WHOLE[n : n + 1] for n in range(len(WHOLE))]),
        stream(WHOLE.replace(b"\n", b"\r\n")),
        stream(WHOLE.replace(b"data: ", b"data:").rstrip()),
        stream(gzip.compress(WHOLE), headers={"content-encoding": "gzip"}),
        completion(TEXT),
    ],
    ids=["byte by byte", "crlf", "terse", "gzip", "not streamed"],
)
async def test_every_legal_form_of_a_stream_is_relayed_and_stored(gateway, upstream, reply):
    upstream.will(reply)
    assert [await text_of(gateway), await text_of(gateway)] == [TEXT, TEXT]
    assert len(upstream.received) == 1


async def test_an_event_is_passed_on_unchanged_before_the_next_is_sent(gateway, upstream):
    upstream.will(held := PausedReply(first := chunk({"content": "Hel"}), chunk(finish_reason="stop") + DONE))
    async with open_stream(gateway) as reply:
        parts = reply.aiter_bytes()
        assert unpadded(await anext(parts)) == first
        held.release.set()
        assert b"".join([part async for part in parts]).endswith(DONE)


@pytest.mark.parametrize("ending", [b"", event({"error": {"message": "boom", "code": 500}}) + DONE, b"data: {oops\n\n"])
async def test_a_broken_stream_is_an_error_to_the_sdk(gateway, upstream, ending):
    upstream.will(stream(chunk({"content": "Hel"}), ending))
    with pytest.raises(openai.APIError, match="upstream"):
        await text_of(gateway)
    assert (await eventually(gateway.audit))[0]["status"] == 502


async def test_hanging_up_mid_stream_closes_the_upstream_call(gateway, upstream):
    upstream.will(held := PausedReply(chunk({"content": "Hel"})))
    async with open_stream(gateway) as reply:
        await anext(reply.aiter_bytes())
    await eventually(held.hung_up.is_set)
    assert (await eventually(gateway.audit))[0]["status"] == 499


@pytest.mark.parametrize("words", [1, 20_000, 200_000])
async def test_hanging_up_while_waiting_closes_the_upstream_call(gateway, upstream, words):
    upstream.will(held := held_answer())
    waiting = asyncio.create_task(gateway.post(chat("word " * words)))
    await held.reached.wait()
    waiting.cancel()
    await eventually(held.hung_up.is_set)


async def test_a_reader_that_stops_holds_the_upstream_back(gateway, upstream):
    sent = 0

    async def endless(scope, receive, send):
        nonlocal sent
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        while sent < 2000:
            await send({"type": "http.response.body", "body": chunk({"content": "x" * 2**16}), "more_body": True})
            sent += 1

    async def stalled():
        before = sent
        await asyncio.sleep(0.3)
        return sent == before

    upstream.will(endless)
    async with open_stream(gateway):
        await eventually(stalled)
        assert sent < 1000


async def test_far_more_than_a_hundred_calls_can_be_open(gateway, upstream):
    replies = [held_answer() for _ in range(150)]
    upstream.will(*replies)
    calls = asyncio.gather(*[gateway.post(chat(str(n))) for n in range(150)])
    await eventually(lambda: all(held.reached.is_set() for held in replies))
    for held in replies:
        held.release.set()
    assert {json.loads(reply.text)["id"] for reply in await calls} == {"chatcmpl-1"}


async def test_a_stream_that_has_finished_every_choice_needs_no_done(gateway, upstream):
    finished = chunk({"content": "Hi"}, "stop")
    upstream.will(stream(finished, chunk(usage=USAGE)), stream(finished))
    assert ([await text_of(gateway), await text_of(gateway)], len(upstream.received)) == (["Hi", "Hi"], 1)
    assert "upstream_cut" in (await gateway.post(chat(n=2, stream=True))).text


def custom_call(**fields):
    return {"tool_calls": [{"index": 0, "type": "custom", "custom": fields}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [custom_call(name="f", input="ab"), custom_call(input="ab")],
        [{"audio": {"data": "AA"}}, {"audio": {"data": "BB"}}],
        [{"reasoning_details": [{"index": 0, "text": text}]} for text in "ab"],
        [{"tool_calls": [{**call, "index": 0}]} for call in CALLS],
        [{"content": [{"type": "thinking"}]}],
    ],
)
async def test_an_answer_whose_fragments_cannot_be_joined_is_passed_on_but_not_stored(gateway, upstream, deltas):
    events = [*map(chunk, deltas), chunk({"content": "Hi"}, "stop"), DONE]
    upstream.will(stream(*events))
    reply = await gateway.post(chat(stream=True))
    assert unpadded(reply.content) == b"".join(events)
    assert (await gateway.record_of(reply))["cache_reason"] == "unjoined"
    assert await gateway.status_of() != HIT
