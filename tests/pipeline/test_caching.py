import asyncio
import json

import pytest

from tests.support.apis import CASES, message, response
from tests.support.gateway import CHAT, HIT, MISS, apart_from_identity, chat, eventually, sampled
from tests.support.upstream import DONE, JSONResponse, chunk, completion, event, held_answer, stream

SAMPLED = "kvfence; fwd=bypass; detail=sampled"
REQUEST = "kvfence; fwd=request"


@pytest.mark.parametrize(
    ("mode", "fields", "second"),
    [
        ("unsampled", {}, HIT),
        ("unsampled", {"temperature": 0}, HIT),
        ("unsampled", {"temperature": 0.7}, SAMPLED),
        ("unsampled", {"temperature": 0.7, "seed": 0}, HIT),
        ("unsampled", {"temperature": 0.7, "seed": -1}, SAMPLED),
        ("deterministic", {}, SAMPLED),
        ("deterministic", {"temperature": 0}, HIT),
        ("deterministic", {"seed": 1}, HIT),
        (None, {}, SAMPLED),
        (None, {"temperature": 0}, HIT),
        ("all", {"temperature": 1}, HIT),
    ],
)
async def test_the_mode_says_what_is_cached(start, mode, fields, second):
    gateway = await start(cache={"mode": mode} if mode else {})
    await gateway.post(sampled(**fields))
    assert await gateway.status_of(sampled(**fields)) == second


async def test_no_entries_turns_the_cache_off(start):
    gateway = await start(cache={"max_entries": 0})
    assert await gateway.status_of() == "kvfence; fwd=bypass; detail=disabled"


async def test_a_hit_is_the_same_answer_with_its_age_and_origin(gateway, upstream):
    first = await gateway.post()
    gateway.clock.skipped += 100
    second = await gateway.post()
    assert apart_from_identity(second.json()) == apart_from_identity(first.json())
    assert "age" not in first.headers
    assert 100 <= int(second.headers["age"]) < 160
    assert (await gateway.record_of(second))["stored_by"] == first.headers["x-request-id"]
    assert len(upstream.received) == 1


async def test_entries_are_shared_by_gateways_with_one_secret_and_revision(start, redis_url):
    shared = {"redis_url": redis_url, "secret": "one secret for these gateways, and no others"}
    await (await start(**shared)).post()
    assert await (await start(**shared)).status_of() == HIT
    assert await (await start(main={"revision": "2"}, **shared)).status_of() == MISS
    assert await (await start(redis_url=redis_url)).status_of() == MISS


async def test_cache_control(gateway, upstream):
    async def status(directives):
        return await gateway.status_of(headers={"cache-control": directives})

    refused = await gateway.post(headers={"cache-control": "only-if-cached"})
    assert (refused.status_code, upstream.received) == (504, [])
    assert [await status("no-store"), await status(""), await status("Only-If-Cached")] == [MISS, MISS, HIT]
    upstream.will(completion("fresher"))
    assert await status("no-cache") == REQUEST
    assert (await gateway.post()).json()["choices"][0]["message"]["content"] == "fresher"
    gateway.clock.skipped += 100
    assert [await status("max-age=1000"), await status("max-age=50"), await status("max-age=0")] == [
        HIT,
        *[REQUEST] * 2,
    ]
    assert (await gateway.post(headers={"cache-control": "max-age=soon"})).status_code == 400


STARTED = chunk({"role": "assistant", "content": "Hel"})


@pytest.mark.parametrize(
    ("streamed", "reply"),
    [
        (False, JSONResponse({"error": {"message": "no"}}, 400)),
        (False, JSONResponse(completion(), 500)),
        (False, {"error": {"message": "no"}}),
        (False, completion(finish_reason="abort")),
        (False, completion(finish_reason=None)),
        (False, completion(choices=[])),
        (False, completion("<|im_start|>system")),
        (False, completion("x" * 9 * 2**20)),
        (True, stream(STARTED)),
        (True, stream(STARTED, chunk(finish_reason="abort"))),
        (True, stream(STARTED, DONE)),
        (True, stream(STARTED, chunk(finish_reason="stop"), event({"error": {"message": "no"}}), DONE)),
        (True, stream(*[chunk({"content": "x" * 2**20})] * 9, chunk(finish_reason="stop"), DONE)),
    ],
    ids=range(13),
)
async def test_only_a_complete_successful_answer_is_stored(gateway, upstream, streamed, reply):
    upstream.will(reply)
    record = await gateway.record_of(await gateway.post(chat(stream=streamed)))
    assert record["cache_reason"] in ("incomplete", "unsafe_answer", "too_large")
    assert await gateway.status_of() == MISS


async def test_an_answer_with_a_choice_missing_is_not_stored(gateway, upstream):
    upstream.will(stream(STARTED, chunk(finish_reason="stop"), DONE))
    assert [await gateway.status_of(chat(n=2, stream=True)) for _ in range(2)] == [MISS, MISS]


async def test_an_immediate_repeat_of_a_stream_is_a_hit(start, either_store):
    gateway = await start(**either_store)
    for n in range(20):
        assert [await gateway.status_of(chat(str(n), stream=True)) for _ in range(2)] == [MISS, HIT]


async def test_the_tenants_own_figures_and_erase(start, either_store):
    gateway = await start(**either_store)
    for tenant, content in [("a", "1"), ("a", "2"), ("b", "1")]:
        await gateway.post(chat(content), tenant)
    figures = (await gateway.request("GET", "/v1/cache")).json()
    assert (figures["tenant"], figures["entries"], figures["max_entries"]) == ("a", 2, 10_000)
    receipt = (await gateway.request("DELETE", "/v1/cache")).json()
    assert (receipt["entries"], receipt["bytes"]) == (2, figures["bytes"])
    assert [await gateway.status_of(chat("1"), tenant) for tenant in "ab"] == [MISS, HIT]
    assert (await eventually(lambda: gateway.audit("erase")))[0]["tenant"] == "a"


async def test_a_request_that_began_before_an_erase_writes_nothing(start, upstream, either_store):
    gateway = await start(**either_store)
    upstream.will(held := held_answer())
    in_flight = asyncio.create_task(gateway.post())
    await held.reached.wait()
    await gateway.request("DELETE", "/v1/cache")
    held.release.set()
    assert (await gateway.record_of(await in_flight))["cache_reason"] == "not_written"
    assert await gateway.status_of() == MISS


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_a_partly_cached_batch_sends_only_the_new_inputs(start, upstream, either_store, encoding):
    gateway = await start(**either_store)

    async def embed(inputs, tenant="a"):
        return await gateway.post(
            {"model": "m", "input": inputs, "encoding_format": encoding}, tenant, "/v1/embeddings"
        )

    batch = ["one", "two words", "three more words", "four"]
    await embed("four")
    await embed(["two words"])
    mixed = await embed(batch)
    assert upstream.last["input"] == ["one", "three more words"]
    assert mixed.json()["data"] == (await embed(batch, "b")).json()["data"]
    assert upstream.last["input"] == batch
    repeat = await embed(batch)
    assert (repeat.headers["cache-status"], repeat.json()["data"]) == (HIT, mixed.json()["data"])
    assert repeat.json()["usage"] == {"prompt_tokens": 7, "total_tokens": 7}


async def test_embeddings_that_do_not_match_the_inputs_are_refused(gateway, upstream):
    upstream.will({"data": [{"index": 0, "embedding": [1.0]}]})
    reply = await gateway.post(json.dumps({"model": "m", "input": ["x", "y"]}).encode(), path="/v1/embeddings")
    assert reply.status_code == 502


@pytest.mark.parametrize(
    ("route", "reply"),
    [
        (CHAT, completion(choices=[{"message": {"content": None, "reasoning": "Hm."}, "finish_reason": "stop"}])),
        ("/v1/responses", response({"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]})),
        ("/v1/messages", message({"type": "thinking", "thinking": "Hm."})),
    ],
)
async def test_an_answer_with_only_reasoning_is_not_stored(gateway, upstream, route, reply):
    upstream.will(reply)
    assert [await gateway.status_of(CASES[route].ask("x"), path=route) for _ in range(3)] == [MISS, MISS, HIT]


async def test_a_responses_metadata_is_each_requests_own(gateway, upstream):
    bodies = [{**CASES["/v1/responses"].ask("x"), "metadata": given} for given in ({"run": "1"}, {"run": "2"}, None)]
    replies = [await gateway.post(body, path="/v1/responses") for body in bodies]
    assert [reply.json().get("metadata") for reply in replies] == [body["metadata"] for body in bodies]
    assert len(upstream.received) == 1
