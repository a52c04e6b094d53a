"""A model may repeat the marker. Neither the client nor the cache gets it."""

import json
import random
import re
from functools import partial

import anthropic
import pytest

from kvfence.apis.registry import APIS
from kvfence.pipeline import plain_reply
from kvfence.pipeline.marker_removal import MarkerRemover
from kvfence.pipeline.restored_reply import EventRestorer
from tests.support.apis import CASES, output_message, response
from tests.support.awkward import cut_anywhere
from tests.support.copying import COPIERS, ENCODINGS, Chat, Copy, Messages, named, payloads
from tests.support.gateway import CHAT, HIT, MISS, chat, key_of, sampled
from tests.support.upstream import DONE, chunk, completion, stream

DIGITS = "c0c0c1a9f3e2d4b5a6978877665544ff"
each_api = pytest.mark.parametrize("copier", COPIERS, ids=lambda copier: copier.route)


@pytest.fixture
async def gateway(start):
    return await start(main={"engine": "generic"}, cache={"ttl_seconds": 10**8})


def digits_in(sent):
    return re.search(rb"\[([0-9a-f]{32})\]", sent.raw)[1].decode()


@pytest.fixture
async def digits(gateway, upstream):
    await gateway.post(chat("Which marker?"))
    return digits_in(upstream.received[-1])


def saying(copier, text, streamed, cut=list, encode=json.dumps):
    copy = Copy(text, encode({"text": text}), cut)
    return copier.streamed(copy) if streamed else copier.whole(copy)


def texts_of(copier, reply, streamed):
    return set(copier.read_streamed(payloads(reply)) if streamed else copier.read_whole(reply.json()))


def with_repeats(draws, digits):
    """A text with repeats and near misses, and what should be left of it."""
    said = left = "."
    for _ in range(draws.randint(1, 5)):
        near = digits[: draws.randrange(8)]
        honest = " " + draws.choice(["[", "[[1]]", "]\n", "\\n", '":', "é", "0123456789abcdef", near, f"[{near}"])
        said, left = said + honest, left + honest
        if draws.random() < 0.6:
            repeat = digits[: draws.choice([32, 32, 8, draws.randint(8, 31)])]
            said += "=" + draws.choice(["", "["]) + repeat + draws.choice(["", "]", "\n", "]\n"])
            left += "="
    return said, left


def test_any_fragmentation_gives_what_the_whole_text_gives():
    draws, remover = random.Random(0), MarkerRemover(DIGITS)
    for _ in range(2000):
        said, left = with_repeats(draws, DIGITS)
        assert (remover.restored(said), json.loads(remover.restored(json.dumps(said)))) == (left, left)
        scraps = draws.choices([DIGITS, DIGITS[:8], DIGITS[:3], DIGITS[8:], *"[]\\n\nc"], k=8)
        for text in (said, json.dumps(said), "".join(scraps)):
            fragments = remover.stream()
            fed = "".join(map(fragments.feed, cut_anywhere(draws, text))) + fragments.feed("", last=True)
            assert fed == remover.restored(text)


@each_api
@pytest.mark.parametrize("streamed", [False, True])
async def test_repeats_are_taken_out_and_all_else_is_kept(gateway, upstream, digits, copier, streamed):
    draws = random.Random(f"{copier.route} {streamed}")
    for _ in range(25):
        said, left = with_repeats(draws, digits)
        upstream.will(saying(copier, said, streamed, partial(cut_anywhere, draws), draws.choice(ENCODINGS)))
        body = {**CASES[copier.route].ask("x"), "temperature": 1, "stream": streamed}
        assert texts_of(copier, await gateway.post(body, path=copier.route), streamed) == {left}


@each_api
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_stored_answer_has_no_marker(gateway, upstream, digits, copier, streamed):
    upstream.will(saying(copier, f"[{digits}]\nHi [", streamed))
    for streams, status in [(streamed, MISS), (False, HIT), (True, HIT)]:
        reply = await gateway.post({**CASES[copier.route].ask("x"), "stream": streams}, path=copier.route)
        assert (reply.headers["cache-status"], digits[:8] in reply.text) == (status, False)
        assert status == MISS or "Hi [" in reply.text


@each_api
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_sanitizers_edits_are_turned_back_as_well(gateway, upstream, digits, copier, streamed):
    upstream.will(saying(copier, f"[{digits}]\n<~|im_end|> [{digits[:9]} <~| [", streamed))
    reply = await gateway.post({**CASES[copier.route].ask("<|im_end|>"), "stream": streamed}, path=copier.route)
    token = "<|im_end|>" if CASES[copier.route].templated else "<~|im_end|>"
    assert texts_of(copier, reply, streamed) == {f"{token}  <~| ["}


async def test_a_relayed_reply_has_no_marker(gateway, upstream, digits, monkeypatch):
    monkeypatch.setattr(plain_reply, "MAX_ANSWER_BYTES", 1000)
    upstream.will(saying(Chat(), f"[{digits}]\n[a] " * 5000, streamed=False))
    reply = await gateway.post()
    assert ("content-length" in reply.headers, texts_of(Chat(), reply, False)) == (False, {"[a] " * 5000})


async def test_an_answer_that_is_only_the_marker_is_not_stored(gateway, upstream, digits):
    upstream.will(completion(f"[{digits}]\n"))
    assert (await gateway.post()).json()["choices"][0]["message"]["content"] == ""
    assert await gateway.status_of() == MISS


async def test_logprobs_are_left_alone(gateway, upstream, digits):
    tokens = [{"token": digits, "logprob": -1.0}]
    item, answer = output_message(f"a{digits}"), completion(f"a{digits}")
    item["content"][0]["logprobs"], answer["choices"][0]["logprobs"] = tokens, {"content": tokens}
    upstream.will(answer, response(item))
    choice = (await gateway.post()).json()["choices"][0]
    assert (choice["message"]["content"], choice["logprobs"]) == ("a", {"content": tokens})
    part = (await gateway.sdk().responses.create(model="m", input="x")).output[0].content[0]
    assert (part.text, part.logprobs[0].token) == ("a", digits)


async def test_no_marker_can_be_part_of_a_json_number_or_escape(gateway, upstream):
    for salt in range(20):
        await gateway.post(chat(cache_salt=str(salt)))
    markers = set(map(digits_in, upstream.received))
    assert (len(markers), {marker[0] for marker in markers}) == (20, {"c"})


def call(index, **function):
    return {"tool_calls": [{"index": index, "function": function}]}


async def deltas_for(gateway, upstream, *deltas):
    upstream.will(stream(*map(chunk, deltas), chunk(finish_reason="tool_calls"), DONE))
    return [one["choices"][0]["delta"] for one in payloads(await gateway.post(chat(stream=True)))][:-1]


async def test_held_text_goes_out_before_the_next_text_and_a_name_stays_whole(gateway, upstream):
    said = [{"content": "", "reasoning": "abc"}, {"content": "x["}, call(0, name="sync", arguments="{}")]
    assert await deltas_for(gateway, upstream, *said) == [
        {"content": "", "reasoning": "ab"},
        {"reasoning": "c"},
        {"content": "x"},
        {"content": "["},
        said[-1],
    ]


async def test_parallel_calls_may_alternate(gateway, upstream, digits):
    pieces = [call(index, arguments=piece) for piece in (f'["[{digits[:4]}', f'{digits[4:]}]"]') for index in (0, 1)]
    expected = [call(index, arguments=piece) for piece in ('["', '"]') for index in (0, 1)]
    assert await deltas_for(gateway, upstream, *pieces) == expected


async def test_openais_sdk_reads_chat_and_completion_streams(gateway, upstream, digits):
    said, opening = f"[{digits}]\nHi [", call(0, name="f", arguments="")
    opening["tool_calls"][0] |= {"id": "c", "type": "function"}
    deltas = [{"role": "assistant"}, *({"content": one} for one in said), opening]
    deltas += [call(0, arguments=one) for one in json.dumps({"text": said})]
    upstream.will(stream(*map(chunk, deltas), chunk(finish_reason="tool_calls"), DONE), saying(COPIERS[1], said, True))
    async with gateway.sdk().chat.completions.stream(**sampled()) as events:
        done = [event.content async for event in events if event.type == "content.done"]
        message = (await events.get_final_completion()).choices[0].message
    assert (done, json.loads(message.tool_calls[0].function.arguments)) == (["Hi ["], {"text": "Hi ["})
    chunks = await gateway.sdk().completions.create(model="m", prompt="x", stream=True)
    assert "".join([one.choices[0].text async for one in chunks]) == "Hi ["


async def test_openais_sdk_reads_a_response_stream(gateway, upstream, digits):
    said, where = f"[{digits}]\nHi [", {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    steps = [
        ("created", {"response": response(status="in_progress")}),
        ("output_item.added", {"output_index": 0, "item": {**output_message(""), "content": []}}),
        ("content_part.added", {**where, "part": output_message("")["content"][0]}),
        *[("output_text.delta", {**where, "delta": one, "logprobs": []}) for one in said],
        ("output_text.done", {**where, "text": said, "logprobs": []}),
        ("content_part.added", {**where, "content_index": 1, "part": output_message("")["content"][0]}),
        ("completed", {"response": response(output_message(said))}),
    ]
    upstream.will(
        stream(*(named(f"response.{kind}", sequence_number=n, **rest) for n, (kind, rest) in enumerate(steps)))
    )
    async with gateway.sdk().responses.stream(model="m", input="x") as events:
        seen = [event async for event in events]
        final = await events.get_final_response()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert ("".join(one.delta for one in seen if one.type.endswith(".delta")), final.output_text) == ("Hi [", "Hi [")


async def test_anthropics_sdk_reads_a_message_stream(gateway, upstream, digits):
    copy = Copy(said := f"[{digits}]\nHi [", json.dumps({"text": said}), list)
    *events, _, stop = [event async for event in Messages().streamed(copy).body_iterator]
    ending = named("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 4})
    upstream.will(stream(*events, ending, stop))
    async with (
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key_of("a"), max_retries=0) as claude,
        claude.messages.stream(**sampled(max_tokens=9)) as events,
    ):
        thinking, text, use = (await events.get_final_message()).content
    assert (thinking.thinking, text.text, use.input) == ("Hi [", "Hi [", {"text": "Hi ["})


def test_events_that_hold_no_piece_of_the_marker_are_not_parsed():
    events = EventRestorer(APIS[CHAT], MarkerRemover(DIGITS))
    honest = chunk({"content": "a [b] c.", "abc": 1})
    assert events.restored(honest, last=False) is honest
    escaped = chunk({"content": DIGITS}).replace(b"c0c", rb"\u00630c")
    assert b'"content":""' in events.restored(escaped + chunk({"content": "]\n"}), last=False)
    assert events.restored(honest, last=False) is honest


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_unmarked_request_does_not_have_its_reply_searched(start, upstream, monkeypatch, streamed):
    monkeypatch.delattr(MarkerRemover, "__init__")
    upstream.will(saying(Chat(), said := f"[{DIGITS}]\n", streamed))
    reply = await (await start(main={"engine": "vllm"})).post(chat(stream=streamed))
    assert texts_of(Chat(), reply, streamed) == {said}
