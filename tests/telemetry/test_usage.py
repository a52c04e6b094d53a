"""Every token is on the record, however the request ends."""

import asyncio

import pytest

from tests.support.gateway import CHAT, chat, eventually, key_of, sampled
from tests.support.upstream import DONE, USAGE, PausedReply, chunk, completion, event, stream
from tests.telemetry.test_metrics import scrape

WORDS = b"".join(chunk({"content": " ship"}) for _ in range(7))
PROMPT = "The ship leaves at noon. " * 40
MESSAGE_EVENTS = [
    {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": {"input_tokens": 240}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " ship"}}] * 7,
]
RESPONSE_EVENTS = [{"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": " ship"}] * 7


def counts(record):
    return tuple(record[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "estimated"))


@pytest.mark.parametrize(
    ("path", "body", "events"),
    [
        (CHAT, chat(PROMPT), WORDS),
        (CHAT, sampled(PROMPT), WORDS + chunk(finish_reason="stop")),
        ("/v1/messages", chat(PROMPT, max_tokens=99), b"".join(map(event, MESSAGE_EVENTS))),
        ("/v1/responses", {"model": "m", "input": PROMPT}, b"".join(map(event, RESPONSE_EVENTS))),
    ],
    ids=["half-way", "at finish_reason", "messages", "responses"],
)
async def test_a_stream_that_the_client_closes_is_estimated(gateway, upstream, path, body, events):
    upstream.will(PausedReply(events))
    options = {"json": {**body, "stream": True}, "headers": {"x-api-key": key_of("a")}}
    async with gateway.http.stream("POST", path, **options) as reply:
        text, pieces = "", reply.aiter_text()
        while text.count(" ship") < 7:
            text += await anext(pieces)
    prompt, *rest = counts(await gateway.record_of(reply))
    assert (prompt, *rest) == (pytest.approx(240, rel=0.3), 7, None, True)
    assert (await scrape(gateway))["kvfence_tokens_total", "completion", "a"] == 7


async def test_a_plain_request_that_the_client_leaves_has_its_prompt_estimated(gateway, upstream):
    upstream.will(held := PausedReply())
    request = asyncio.create_task(gateway.post(chat(PROMPT)))
    await held.reached.wait()
    request.cancel()
    assert counts((await eventually(gateway.audit))[0]) == (pytest.approx(240, rel=0.3), 0, None, True)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_answer_with_no_usage_is_estimated(gateway, upstream, streamed):
    upstream.will(stream(WORDS, chunk(finish_reason="stop"), DONE) if streamed else completion(" ship" * 7, usage=None))
    record = await gateway.record_of(await gateway.post(chat(PROMPT, stream=streamed)))
    assert counts(record) == (pytest.approx(240, rel=0.3), pytest.approx(7, abs=2), None, True)


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_engines_cached_tokens_are_recorded_once(gateway, upstream, streamed):
    usage = {**USAGE, "prompt_tokens_details": {"cached_tokens": 8}}
    events = stream(WORDS, chunk(finish_reason="stop"), chunk(usage=usage), DONE)
    upstream.will(events if streamed else completion(usage=usage))
    records = [await gateway.record_of(await gateway.post(chat(stream=streamed))) for _ in range(2)]
    assert list(map(counts, records)) == [(9, 4, 8, False), (9, 4, None, False)]
    assert (await scrape(gateway))["kvfence_tokens_total", "cached", "a"] == 8
