"""Padded streams, on every API."""

import asyncio
import json
import shutil
import subprocess

import anthropic
import pytest

from kvfence.apis.registry import APIS
from kvfence.apis.sse import EventDecoder
from tests.support.apis import CASES
from tests.support.gateway import CHAT, HIT, MISS, chat, key_of, sampled
from tests.support.observer import NO_PADDING, events_in, unpadded
from tests.support.upstream import DONE, chunk, event, stream

streaming = pytest.mark.parametrize("route", [route for route, api in APIS.items() if api.generates])


def asking(route, **fields):
    return {**CASES[route].ask("x"), "stream": True, **fields}


def fillers(reply):
    assert reply.status_code == 200, reply.text
    events = EventDecoder().feed(reply.content)
    return [json.loads(one.data).get("obfuscation") for one in events if one.data != b"[DONE]"]


@streaming
async def test_a_miss_and_its_hits_are_each_padded_anew_unless_they_opt_out(gateway, route):
    bodies = [asking(route), asking(route), asking(route, **NO_PADDING), asking(route, stream=False)]
    miss, hit, opted_out, plain = replies = [await gateway.post(body, path=route) for body in bodies]
    assert [reply.headers["cache-status"] for reply in replies] == [MISS, HIT, HIT, HIT]
    padding = fillers(miss) + fillers(hit)
    assert all(padding)
    assert len(set(padding)) == len(padding)
    assert b"obfuscation" not in opted_out.content + plain.content
    assert miss.headers["cache-control"] == hit.headers["cache-control"] == "no-store, no-transform"


@streaming
@pytest.mark.parametrize("wanted", [True, False])
async def test_the_option_is_obeyed_and_never_reaches_the_engine(start, upstream, route, wanted):
    gateway = await start(sanitize={"unknown_fields": "reject"})
    reply = await gateway.post(asking(route, stream_options={"include_obfuscation": wanted}), path=route)
    assert set(map(bool, fillers(reply))) == {wanted}
    assert upstream.last.get("stream_options") == ({"include_usage": True} if "completions" in route else None)
    refused = await gateway.post(asking(route, stream_options={"include_obfuscation": "no"}), path=route)
    assert refused.status_code == 400
    assert "include_obfuscation' must be true or false" in refused.text


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
async def test_other_stream_options_are_left_out_however_long(start, upstream, route):
    gateway = await start(sanitize={"unknown_fields": "reject"})
    options = {"include_obfuscation": False, "delivery": "x" * 10_000}
    for _ in range(2):
        assert not any(fillers(await gateway.post(asking(route, stream_options=options), path=route)))
    assert "stream_options" not in upstream.last


@streaming
async def test_an_upstreams_own_padding_is_neither_passed_on_nor_stored(gateway, upstream, route):
    replayed = APIS[route].replay(CASES[route].saying("Hi"), {})
    upstream.will(stream(replayed.replace(b"}\n\n", b',"obfuscation":"theirs"}\n\n')))
    miss, hit = [await gateway.post(asking(route, stream=streamed), path=route) for streamed in (True, False)]
    assert all(fillers(miss))
    assert hit.headers["cache-status"] == HIT
    assert b"theirs" not in miss.content + hit.content


async def test_a_long_replay_is_padded_whole(gateway, upstream):
    texts = [str(index) * 3000 for index in range(20)]
    upstream.will(stream(*(chunk({"content": text}, "stop", index) for index, text in enumerate(texts)), DONE))
    body = chat(stream=True, n=20)
    _, padded, bare = [await gateway.post(body | fields) for fields in ({}, {}, NO_PADDING)]
    assert all(fillers(padded))
    assert padded.content.endswith(DONE)
    choices = [
        [one.partition(b'"choices"')[2] for one in events_in(unpadded(reply.content))] for reply in (padded, bare)
    ]
    assert choices[0] == choices[1]
    assert all(text in padded.text for text in texts)


async def test_an_error_is_not_padded_since_sdks_quote_it(gateway, upstream):
    upstream.will(stream(chunk({"content": "Hi"}), event({"error": {"message": "broken"}})))
    assert list(map(bool, fillers(await gateway.post(chat(stream=True))))) == [True, False]


async def test_no_padding_ends_up_in_an_sdks_final_message(gateway):
    claude = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key_of("a"), max_retries=0)
    async with claude, claude.messages.stream(**sampled(max_tokens=64)) as events:
        finals = [await events.get_final_message()]
    async with gateway.sdk().chat.completions.stream(**chat()) as events:
        finals.append(await events.get_final_completion())
    async with gateway.sdk().responses.stream(model="m", input="x") as events:
        finals.append(await events.get_final_response())
    for final in map(repr, finals):
        assert "Simulated answer:" in final
        assert "obfuscation" not in final


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
async def test_a_shell_pipeline_reads_the_text(gateway):
    padded, whole = await gateway.post(chat(stream=True), path=CHAT), await gateway.post(chat())
    command = "sed 's/^data: //' | grep -v DONE | jq -j '.choices[0].delta.content // empty'"
    printed = await asyncio.to_thread(subprocess.check_output, ["sh", "-c", command], input=padded.content, timeout=30)
    assert printed.decode() == whole.json()["choices"][0]["message"]["content"]
