import base64
import json
import math
import struct

import httpx
import pytest

from kvfence.cli.demo.engine import SimulatedEngine

LONG = " ".join(f"word{number}" for number in range(100))


async def call(engine, route, **body):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(engine), base_url="http://engine") as client:
        return await client.post(f"/v1/{route}", json={"model": "simulated", **body})


async def chat(engine, text="Hello", **body):
    return await call(engine, "chat/completions", messages=[{"role": "user", "content": text}], **body)


async def said(engine, text="Hello", **body):
    return (await chat(engine, text, **body)).json()["choices"][0]["message"]["content"]


async def cached(engine, **body):
    return (await chat(engine, LONG, **body)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def chunks_of(reply):
    *events, done, _ = reply.text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.fixture
def engine():
    return SimulatedEngine()


async def test_blocks_are_shared_under_one_salt_only(engine):
    assert [await cached(engine, cache_salt=salt) for salt in ("a", "a", "b", None, None)] == [0, 96, 0, 0, 96]


async def test_it_can_be_made_to_ignore_the_salt(engine):
    engine.honours_salt = False
    assert [await cached(engine, cache_salt=salt) for salt in "ab"] == [0, 96]


async def test_it_can_be_made_to_hide_cached_tokens(engine):
    engine.reports_cached_tokens = False
    assert (await chat(engine)).json()["usage"]["prompt_tokens_details"] is None


async def test_time_is_spent_on_uncached_tokens_only():
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    engine = SimulatedEngine(seconds_per_token=2, sleep=sleep)
    for _ in range(2):
        await engine.prefill(LONG.split(), "salt")
    assert slept == [200, 8]


@pytest.mark.parametrize("fixed", [{"temperature": 0}, {"temperature": 1, "seed": 7}])
async def test_an_unsampled_answer_depends_only_on_the_prompt(engine, fixed):
    first = await said(engine, **fixed)
    assert first.startswith("Simulated")
    assert first == await said(SimulatedEngine(), **fixed) != await said(engine, "Goodbye", **fixed)


async def test_sampled_answers_and_ids_are_fresh(engine):
    assert await said(engine) != await said(engine)
    assert len({(await chat(engine, temperature=0)).json()["id"] for _ in range(2)}) == 2


@pytest.mark.parametrize(("max_tokens", "reason"), [(None, "stop"), (3, "length")])
async def test_a_chat_stream_adds_up_to_the_plain_reply(engine, max_tokens, reason):
    body = {"n": 2, "seed": 1, "max_tokens": max_tokens}
    plain = (await chat(engine, **body)).json()
    *chunks, last = chunks_of(await chat(engine, stream=True, stream_options={"include_usage": True}, **body))
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert [choice["index"] for choice in plain["choices"]] == [0, 1]
    for choice in plain["choices"]:
        deltas = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert deltas[0]["delta"]["role"] == "assistant"
        assert "".join(delta["delta"]["content"] for delta in deltas) == choice["message"]["content"]
        assert deltas[-1]["finish_reason"] == choice["finish_reason"] == reason


async def test_a_completion_stream_has_no_usage_unless_asked(engine):
    plain = (await call(engine, "completions", prompt="Once", temperature=0)).json()
    chunks = chunks_of(await call(engine, "completions", prompt="Once", temperature=0, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == plain["choices"][0]["text"]
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize(("prompt", "choices"), [("a b c", 1), (["a b", "c"], 2), ([1, 2, 3], 1), ([[1, 2], [3]], 2)])
async def test_completions_take_every_form_of_prompt(engine, prompt, choices):
    reply = (await call(engine, "completions", prompt=prompt)).json()
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (choices, 3)


async def test_embeddings_are_the_same_unit_vectors_in_both_encodings(engine):
    a, b = (item["embedding"] for item in (await call(engine, "embeddings", input=["a", "b"])).json()["data"])
    packed = (await call(engine, "embeddings", input="b", encoding_format="base64")).json()["data"][0]["embedding"]
    assert a != b == list(struct.unpack(f"<{len(b)}f", base64.b64decode(packed)))
    assert math.hypot(*a) == pytest.approx(1)


async def test_an_unknown_model_is_a_404_unless_any_is_allowed(engine):
    reply = await chat(engine, model="other")
    assert (reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["param"]) == (404, 404, "model")
    assert (await chat(SimulatedEngine(any_model=True), model="other")).json()["model"] == "other"


@pytest.mark.parametrize("bad", [{"prompt": []}, {"prompt": [2**70]}, {"n": 0}, {"cache_salt": "a/b"}])
async def test_a_bad_field_is_a_400_that_names_it(engine, bad):
    reply = await call(engine, "completions", **{"prompt": "a", **bad})
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, list(bad))
