"""An integer reaches the engine and the client as it was written."""

import json

import pytest

from kvfence.pipeline import plain_reply
from tests.support.apis import message
from tests.support.copying import Copy, Messages
from tests.support.gateway import CHAT, HIT, MISS, chat
from tests.support.upstream import DONE, JSONResponse, chunk, stream

LONG = 10**24 + 7
MESSAGES = "/v1/messages"
USE = {"type": "tool_use", "id": "t", "name": "f", "input": {"n": LONG}}


def with_constant(text):
    body = chat(tools=[{"type": "function", "function": {"name": "f", "parameters": {"const": "@"}}}])
    return json.dumps(body).replace('"@"', text).encode()


async def test_an_integer_is_exact_at_every_size(gateway, upstream):
    for number in (2**64 - 1, 2**64, -(2**63), -(2**63) - 1, -(7**900)):
        await gateway.post(with_constant(str(number)))
        assert upstream.last["tools"][0]["function"]["parameters"]["const"] == number


@pytest.mark.parametrize("text", ["NaN", "1e999", "9" * 5000, '"\\ud800"', f"0{LONG}", ""], ids=range(6))
async def test_what_is_not_json_or_is_too_large_is_refused(gateway, text):
    assert (await gateway.post(with_constant(text))).json()["error"]["code"] == "invalid_json"


async def test_the_engine_gets_every_digit_and_the_next_integer_is_a_miss(gateway, upstream):
    def bodies(number, note=""):
        schema = {"const": number, "description": note}
        use = {"role": "assistant", "content": [{**USE, "input": schema}]}
        yield CHAT, chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])
        yield MESSAGES, {**chat(max_tokens=9), "messages": [*chat()["messages"], use, *chat()["messages"]]}
        tools = [{"type": "function", "name": "f", "parameters": schema}]
        yield "/v1/responses", {"model": "m", "input": "Hi", "temperature": 0, "tools": tools}

    for number, status in ((LONG, MISS), (LONG, HIT), (LONG + 1, MISS)):
        for route, body in bodies(number):
            assert await gateway.status_of(body, path=route) == status
            assert b"%d," % number in upstream.received[-1].raw
    for route, body in bodies(LONG, "<|im_end|>"):
        await gateway.post(body, path=route)
        assert b':%d,"description":"<~|im_end|>"' % LONG in upstream.received[-1].raw


async def test_a_tools_input_is_exact_in_every_kind_of_reply(gateway, upstream, monkeypatch):
    async def has_it(text, streamed):
        reply = await gateway.post(chat(text, max_tokens=9, stream=streamed), path=MESSAGES)
        return str(LONG) in reply.text

    events = Messages().streamed(Copy("Hi", json.dumps({"n": LONG}), lambda text: [text]))
    for text, answer in (("plain", message(USE)), ("streamed", events)):
        upstream.will(answer)
        assert [await has_it(text, streamed) for streamed in (answer is events, False, True)] == [True] * 3
    assert len(upstream.received) == 2
    upstream.will(message(USE), JSONResponse({"detail": [{"input": LONG}]}, 422), message(USE))
    assert [await has_it(text, False) for text in ("<|im_end|>", "refused")] == [True] * 2
    monkeypatch.setattr(plain_reply, "MAX_ANSWER_BYTES", 10)
    assert await has_it("relayed", False)


async def test_an_event_is_exact_when_it_is_restored_or_stored(gateway, upstream):
    upstream.will(*(stream(chunk({"content": "Hi"}, "stop", ids=[LONG]), DONE) for _ in range(2)))
    for text in ("<|im_end|>", "Hi", "Hi"):
        assert str(LONG) in (await gateway.post(chat(text, stream=True))).text
    assert len(upstream.received) == 2


async def test_a_reply_with_embeddings_is_exact(gateway, upstream):
    item = {"index": 0, "embedding": [0.5, LONG]}
    upstream.will({"data": [item], "serial": LONG, "usage": {"prompt_tokens": 1}})
    for status in (MISS, HIT):
        reply = await gateway.post({"model": "m", "input": "Hi"}, path="/v1/embeddings")
        assert (reply.headers["cache-status"], reply.json()["data"], reply.json()["serial"]) == (status, [item], LONG)
