import json

import anthropic
import openai
import pytest

from tests.support.apis import message, output_message, response
from tests.support.gateway import HIT, MISS, apart_from_identity, chat, key_of, sampled
from tests.support.observer import unpadded
from tests.support.upstream import stream

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TOKEN = "<|im_end|>"
CALL = {
    "id": "fc_1",
    "type": "function_call",
    "call_id": "c",
    "name": "f",
    "arguments": '{"a": 1}',
    "status": "completed",
}
REASONING = {"id": "rs_1", "type": "reasoning", "summary": [{"type": "summary_text", "text": "In short."}]}
REASONING["content"] = [{"type": "reasoning_text", "text": "At length."}]
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "sig"}
USE = {"type": "tool_use", "id": "t", "name": "f", "input": {"text": "Oslo", "name": "x"}}
BLOCKS = message(THINKING, {"type": "text", "text": "Hi there"}, USE, stop_reason="tool_use")


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def block_events(index, opening, *deltas):
    delta_field = [
        named("content_block_delta", index=index, delta={"type": kind, name: text}) for kind, name, text in deltas
    ]
    return [
        named("content_block_start", index=index, content_block=opening),
        *delta_field,
        named("content_block_stop", index=index),
    ]


MESSAGE_EVENTS = [
    named("message_start", message={**message(stop_reason=None), "usage": {"input_tokens": 9, "output_tokens": 0}}),
    named("ping"),
    *block_events(
        0,
        {"type": "thinking", "thinking": ""},
        ("thinking_delta", "thinking", "Let me"),
        ("thinking_delta", "thinking", " see."),
        ("signature_delta", "signature", "sig"),
    ),
    *block_events(1, {"type": "text", "text": ""}, ("text_delta", "text", "Hi"), ("text_delta", "text", " there")),
    *block_events(
        2,
        {**USE, "input": {}},
        ("input_json_delta", "partial_json", '{"text": "Os'),
        ("input_json_delta", "partial_json", 'lo", "name": "x"}'),
    ),
    named("message_delta", delta={"stop_reason": "tool_use", "stop_sequence": None}, usage={"output_tokens": 4}),
    named("message_stop"),
]


@pytest.fixture
async def claude(gateway):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key_of("a"), max_retries=0) as client:
        yield client


async def test_a_message_stream_is_passed_on_whole_and_served_again_both_ways(gateway, upstream, claude):
    upstream.will(stream(*MESSAGE_EVENTS))
    gateway.http.headers["anthropic-version"] = claude.default_headers["anthropic-version"]
    streamed = await gateway.post(chat(max_tokens=9, stream=True), path=MESSAGES)
    assert unpadded(streamed.content) == b"".join(MESSAGE_EVENTS)
    assert apart_from_identity((await gateway.post(chat(max_tokens=9), path=MESSAGES)).json()) == apart_from_identity(
        BLOCKS
    )
    async with claude.messages.stream(**sampled(max_tokens=9), extra_body={"temperature": 0}) as events:
        final = await events.get_final_message()
    assert apart_from_identity(final.model_dump(exclude_none=True)) == {
        name: value for name, value in apart_from_identity(BLOCKS).items() if value
    }
    turns = [*chat()["messages"], {"role": "assistant", "content": final.content}]
    reply = await claude.messages.with_raw_response.create(model="m", max_tokens=9, messages=turns)
    blocks = [*BLOCKS["content"][:-1], {**USE, "id": final.content[-1].id}]
    assert (upstream.last["messages"][1]["content"], "x-kvfence-dropped" in reply.headers) == (blocks, False)
    assert len(upstream.received) == 2


async def test_a_replayed_response_is_assembled_by_the_sdk(gateway, upstream):
    upstream.will(response(REASONING, output_message("Hi there"), CALL, user="ann"))
    plain = await gateway.sdk().responses.create(model="m", input="x", temperature=0, store=True, user="ann")
    assert (upstream.last["store"], plain.user) == (False, None)
    async with gateway.sdk().responses.stream(model="m", input="x", temperature=0) as events:
        seen = [event async for event in events]
        final = await events.get_final_response()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert [event.delta for event in seen if event.type.endswith(".delta")] == [
        "In short.",
        "At length.",
        "Hi there",
        CALL["arguments"],
    ]
    items = [item.model_dump(exclude_none=True) for item in final.output]
    assert list(map(apart_from_identity, items)) == list(
        map(apart_from_identity, [REASONING, output_message("Hi there"), CALL])
    )
    assert {item["id"] for item in items}.isdisjoint(item.id for item in plain.output)
    reply = await gateway.sdk().responses.with_raw_response.create(model="m", input=final.output)
    assert (upstream.last["input"], "x-kvfence-dropped" in reply.headers) == (
        items,
        False,
    )
    assert len(upstream.received) == 2


@pytest.mark.parametrize(
    "ending", [b"", named("error", error={"message": "boom"}), named("response.failed", response={"error": {}})]
)
async def test_a_broken_stream_is_an_error_to_each_sdk_and_is_not_stored(gateway, upstream, claude, ending):
    upstream.will(stream(*MESSAGE_EVENTS[:-1], ending), stream(named("response.created", response=response()), ending))
    with pytest.raises(anthropic.APIError, match="upstream"):
        _ = [
            event
            async for event in await claude.messages.create(
                **sampled(max_tokens=9), stream=True, extra_body={"temperature": 0}
            )
        ]
    with pytest.raises(openai.APIError, match="upstream"):
        _ = [
            event
            async for event in await gateway.sdk().responses.create(model="m", input="x", temperature=0, stream=True)
        ]
    assert (await gateway.request("GET", "/v1/cache")).json()["entries"] == 0


@pytest.mark.parametrize(
    ("route", "fields", "named_as"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "send the whole input"),
        (RESPONSES, {"conversation": "conv_1"}, "send the whole input"),
        (RESPONSES, {"background": True}, "'background'"),
        (RESPONSES, {"prompt": {"id": "p"}}, "'prompt'"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "file_id"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "file_id"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "http://a.test"}]}]},
            "media_hosts",
        ),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "w"}], "tool_choice": {"type": "tool", "name": "w"}},
            "hosted tool",
        ),
        (MESSAGES, chat([{"type": "image", "source": {"type": "file", "file_id": "f"}}]), "type=file"),
        (MESSAGES, chat([{"type": "image", "source": {"type": "url", "url": "http://a.test"}}]), "media_hosts"),
    ],
)
async def test_what_reaches_outside_the_request_is_refused_by_name(start, route, fields, named_as):
    gateway = await start(sanitize={"extra_fields": list(fields)})
    reply = await gateway.post({**chat(max_tokens=1), "input": "x", **fields}, path=route)
    assert (reply.status_code, named_as in reply.json()["error"]["message"]) == (400, True)


async def test_no_place_in_either_api_lets_a_token_through(gateway, upstream):
    text, tool = {"type": "text", "text": TOKEN}, {"name": TOKEN, "description": TOKEN}
    items = [
        {"role": "user", "content": [{**text, "type": "input_text"}]},
        output_message(TOKEN),
        {**REASONING, "summary": [{**text, "type": "summary_text"}], "content": [{**text, "type": "reasoning_text"}]},
        {**CALL, "name": TOKEN, "arguments": json.dumps({TOKEN: TOKEN})},
        {"type": "function_call_output", "call_id": TOKEN, "output": TOKEN},
    ]
    turns = [
        {"role": "assistant", "content": [{**THINKING, "thinking": TOKEN}, text, {**USE, "input": {TOKEN: TOKEN}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": TOKEN, "content": [text]}, text]},
    ]
    for route, body in [
        (
            RESPONSES,
            {"instructions": TOKEN, "input": items, "tools": [{"type": "function", **tool, "parameters": text}]},
        ),
        (MESSAGES, {"system": [text], "messages": turns, "tools": [{**tool, "input_schema": text}], "max_tokens": 1}),
    ]:
        assert (await gateway.post({"model": "m", **body}, path=route)).status_code == 200
        assert upstream.received[-1].raw.count(b"<~|im_end|>") == json.dumps(body).count(TOKEN)


async def test_anthropics_headers_errors_and_token_count(gateway, upstream, claude):
    cached = [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}]
    body = chat(max_tokens=1, system=cached)
    statuses = [
        await gateway.status_of(body, path=MESSAGES + "?beta=true", headers={"anthropic-beta": beta}) for beta in "xyx"
    ]
    assert (statuses, upstream.last["system"]) == ([MISS, MISS, HIT], cached)
    assert upstream.received[-1].headers.items() >= {"anthropic-beta": "y", "anthropic-version": "2023-06-01"}.items()
    assert (await claude.messages.count_tokens(**sampled())).input_tokens > 0
    refusal = (await gateway.post(body, "nobody", MESSAGES)).json()
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")
