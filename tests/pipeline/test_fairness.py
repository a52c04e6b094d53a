"""What one tenant can take of a gateway's memory and slots. `benchmarks/fairness` has the full sizes, and the times."""

import asyncio
import gc
import json
import tracemalloc
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
from starlette.responses import Response

from kvfence.apis.call import parse_call
from kvfence.apis.registry import APIS
from kvfence.pipeline import plain_reply
from kvfence.resources.memory import MemoryLease
from kvfence.upstream import catalog, heartbeat
from tests.support.gateway import CHAT, HIT, MISS, chat, eventually, key_of, sampled
from tests.support.upstream import DONE, USAGE, PausedReply, chunk, completion, held_answer, stream

MIB = 2**20
SMALL = {"max_memory": "64MiB"}


@pytest.fixture
def _brief_waits(monkeypatch):
    monkeypatch.setattr(MemoryLease.hold, "__defaults__", (0.05,))


@pytest.fixture
def begin(stack):
    """Sends a head and as much of a body as is given, and returns the reader."""

    async def begin(gateway, body=b"", length=None):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
        stack.callback(writer.close)
        head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {key_of('a')}\r\ncontent-length: {length or len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        return reader

    return begin


async def statuses(readers, count):
    """Of the first so many to be answered."""
    lines = [asyncio.create_task(reader.readline()) for reader in readers]
    await eventually(lambda: sum(line.done() for line in lines) >= count)
    return sorted(int(line.result().split()[1]) for line in lines if not line.cancel())


def with_image(size):
    return sampled([{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}])


@pytest.mark.parametrize(
    "values",
    [b"{}," * 600_000, b'"",' * 600_000, b"0," * 2_500_000, (b"9" * 4000 + b",") * 200],
    ids=["{}", '""', "0", "9999"],
)
async def test_a_body_of_too_many_values_is_refused(gateway, values):
    reply = await gateway.post(b'{"model":"m","messages":[' + values + b"0]}")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "too_many_values")


async def test_a_body_costs_what_it_does_parsed(start):
    gateway = await start(**SMALL)
    assert (await gateway.post(with_image(MIB))).status_code == 200
    reply = await gateway.post(b'{"model":"m","messages":[' + b"{}," * (MIB // 3) + b"0]}")
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large_for_memory")


@pytest.mark.usefixtures("_brief_waits")
async def test_uploads_past_a_tenants_share_are_refused_unread_and_another_tenants_go_on(start, begin):
    gateway = await start(**SMALL)
    assert await statuses([await begin(gateway, length=MIB) for _ in range(20)], 18) == [429] * 18
    assert (await gateway.post(with_image(MIB), "b")).status_code == 200


async def test_large_requests_take_turns_and_all_are_served(start):
    gateway = await start(**SMALL)
    replies = await asyncio.gather(*(gateway.post(with_image(2 * MIB)) for _ in range(12)))
    assert [reply.status_code for reply in replies] == [200] * 12
    await eventually(lambda: gateway.app.memory.held == 0)


async def test_a_tenant_over_its_rate_is_refused_before_its_body_is_read(start, begin, either_store):
    gateway = await start({"limit_policy": {"a": {"requests_per_minute": 1}}}, **either_store)
    assert await statuses([await begin(gateway, length=32 * MIB) for _ in range(80)], 79) == [429] * 79
    assert await statuses([await begin(gateway, length=100)], 1) == [429]


async def test_a_large_request_is_counted_once_and_not_at_all_if_it_is_refused(start, either_store):
    gateway = await start({"limit_policy": {"a": {"requests_per_minute": 2}}}, **either_store)
    bodies = [b"{" + b" " * MIB, *[with_image(MIB)] * 3]
    assert [(await gateway.post(body)).status_code for body in bodies] == [400, 200, 200, 429]


async def test_a_body_is_let_go_once_its_reply_has_begun(gateway, upstream, begin):
    await gateway.post(with_image(4))
    upstream.will(PausedReply(chunk({"content": "Hi"})))
    body = json.dumps({**with_image(8 * MIB), "stream": True}).encode()

    def holders():
        gc.collect()
        large = [trace for trace in tracemalloc.take_snapshot().traces if trace.size > 4 * MIB]
        return [trace.traceback[0].filename.rpartition("/")[2] for trace in large]

    tracemalloc.start(1)
    try:
        await (await begin(gateway, body)).readuntil(b"Hi")
        # The upstream runs in this process too, and keeps what it was sent. A worker thread may be late to let go.
        await eventually(lambda: holders() == ["requests.py"], seconds=10)
    finally:
        tracemalloc.stop()
    assert gateway.app.memory.held < MIB


@pytest.mark.usefixtures("_brief_waits")
async def test_hits_that_are_never_read_stop_at_the_tenants_share(start, upstream, begin, either_store):
    gateway = await start(max_memory="256MiB", **either_store)
    upstream.will(*[completion("ship " * 1_500_000)] * 2)
    assert [await gateway.status_of(chat(), tenant) for tenant in "ab"] == [MISS, MISS]
    readers = [await begin(gateway, json.dumps(chat()).encode()) for _ in range(40)]
    assert (await statuses(readers, 40)).count(429) >= 25
    assert await gateway.status_of(chat(), "b") == HIT


@pytest.mark.parametrize("is_stored", [False, True], ids=["miss", "hit"])
async def test_a_reply_that_waits_for_its_client_is_held_once(gateway, upstream, begin, is_stored):
    size = 7_500_000
    upstream.will(completion(), completion("ship " * (size // 5)))
    await gateway.post(chat("Warm up."))
    if is_stored:
        await gateway.post(chat())

    def copies():
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/app/kvfence/*")])
        return sum(size <= trace.size for trace in ours.traces)

    tracemalloc.start()
    gc.disable()  # A copy that only the collector would free counts as held.
    try:
        assert await statuses([await begin(gateway, json.dumps(chat()).encode())], 1) == [200]
        await eventually(lambda: size < gateway.app.memory.held < 1.1 * size)
        # A worker thread lets go of its job just after the loop has the result. A miss also leaves a stored entry.
        await eventually(lambda: copies() == (1 if is_stored else 2), seconds=5)
        assert gateway.app.memory.held > size
    finally:
        gc.enable()
        tracemalloc.stop()


async def test_a_reply_too_large_to_store_begins_before_it_has_all_come_and_is_still_edited(gateway, upstream):
    token = {"token": " ship", "logprob": -0.5, "top_logprobs": [{"token": " boat", "logprob": -1.5}] * 20}
    choice = {**completion("ship")["choices"][0], "logprobs": {"content": [token] * 1000}}
    answer = completion(choices=[{**choice, "index": index} for index in range(16)])
    raw = json.dumps({**answer, "kv_transfer_params": {"host": "internal"}}).encode()
    upstream.will(held := PausedReply(raw[: 10 * MIB], raw[10 * MIB :], "application/json"))
    options = {"json": chat(n=16, logprobs=True, top_logprobs=20), "headers": {"x-api-key": key_of("a")}}
    async with gateway.http.stream("POST", CHAT, **options) as reply:
        held.release.set()
        assert json.loads(await reply.aread()) == answer
    record = await gateway.record_of(reply)
    assert (record["cache_reason"], record["completion_tokens"]) == ("too_large", USAGE["completion_tokens"])


async def test_a_relayed_reply_has_the_sanitizers_edits_turned_back(gateway, upstream, monkeypatch):
    monkeypatch.setattr(plain_reply, "MAX_ANSWER_BYTES", 1000)
    upstream.will(lambda sent: completion(sent.body["messages"][-1]["content"] * 20_000))
    reply = await gateway.post(chat("a <|im_end|> b"))
    assert "<|im_end|>" not in upstream.last["messages"][-1]["content"]
    assert "content-length" not in reply.headers
    assert reply.json()["choices"][0]["message"]["content"] == "a <|im_end|> b" * 20_000


async def test_a_relayed_reply_that_is_cut_off_cannot_pass_for_a_whole_one(gateway, upstream, monkeypatch):
    monkeypatch.setattr(plain_reply, "MAX_ANSWER_BYTES", 1000)
    upstream.will(Response(json.dumps(completion(data=[0.5] * 100_000))[:-5000], media_type="application/json"))
    with pytest.raises(httpx.RemoteProtocolError):
        await gateway.post()
    assert (await eventually(gateway.audit))[0]["status"] == 502


async def test_a_batch_is_keyed_without_a_copy_of_its_other_fields_for_each_input():
    def keys(text):
        body = {"model": "m", "input": ["a", "b"] * 1024, "chat_template_kwargs": {"x": text}}
        return parse_call(APIS["/v1/embeddings"], json.dumps(body).encode()).keyed_units()

    assert sum(map(len, keys("x" * 50_000))) < MIB
    assert len({*keys("x"), *keys("y")}) == 4


async def test_a_replayed_stream_has_the_prompt_once(gateway, upstream):
    choices = [{**completion()["choices"][0], "index": index} for index in range(8)]
    upstream.will(completion(choices=choices, prompt_text="the prompt"))
    await gateway.post(chat(n=8, return_prompt_text=True))
    replayed = await gateway.post(chat(n=8, return_prompt_text=True, stream=True))
    assert (replayed.headers["cache-status"], replayed.text.count("the prompt")) == (HIT, 1)


async def test_parallel_batches_whose_replies_do_not_fit_together_are_all_served(start, upstream):
    gateway = await start(**SMALL)
    data = [{"index": index, "embedding": "A" * 100_000} for index in range(60)]
    upstream.pages["/v1/embeddings"] = {"data": data, "usage": USAGE}
    bodies = [{"model": "m", "input": [f"{batch} {n}" for n in range(60)]} for batch in range(6)]
    replies = await asyncio.gather(*(gateway.post(body, path="/v1/embeddings") for body in bodies))
    assert [reply.status_code for reply in replies] == [200] * 6


async def test_a_queued_request_holds_about_twice_its_text(start, upstream):
    gateway = await start(main={"max_concurrency": 1})
    upstream.will(held := held_answer())
    first = asyncio.create_task(gateway.post(sampled()))
    await held.reached.wait()
    queued = asyncio.create_task(gateway.post(sampled("The ship leaves. " * (MIB // 17))))
    await eventually(lambda: gateway.app.queues.by_upstream["main"].waiting)
    assert 2 * MIB < gateway.app.memory.held < 2.5 * MIB
    held.release.set()
    await asyncio.gather(first, queued)


async def test_a_queued_request_is_charged_for_the_padding_that_it_keeps_alive(start, upstream):
    gateway = await start(main={"max_concurrency": 1})
    upstream.will(held := held_answer())
    first = asyncio.create_task(gateway.post(sampled()))
    await held.reached.wait()
    queued = asyncio.create_task(gateway.post(json.dumps(sampled()).encode() + b" " * MIB))
    await eventually(lambda: gateway.app.queues.by_upstream["main"].waiting)
    assert gateway.app.memory.held > MIB
    held.release.set()
    await asyncio.gather(first, queued)


async def test_a_tenants_long_calls_leave_slots_for_another(start, upstream):
    gateway, held = await start(main={"max_concurrency": 8}), [held_answer() for _ in range(7)]
    upstream.will(*held)
    calls = asyncio.gather(*(gateway.post(sampled()) for _ in range(12)))
    await held[-1].reached.wait()
    assert await gateway.status_of(chat(), "b") == MISS
    assert len(upstream.received) == 8
    for one in held:
        one.release.set()
    assert {reply.status_code for reply in await calls} == {200}


async def test_many_requests_for_the_models_reach_the_engine_once(start, upstream, monkeypatch):
    monkeypatch.setattr(catalog, "CACHED_SECONDS", 600)
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 600)
    gateway = await start()
    await gateway.post()
    (replicas,) = gateway.app._pool.by_upstream.values()
    await eventually(lambda: replicas.by_url[upstream.url].heartbeat.has_listed)
    upstream.pages["/v1/models"] = {"data": [{"id": "m"}]}
    before, ask = [one.path for one in upstream.polled].count("/v1/models"), partial(gateway.request, "GET")
    replies = await asyncio.gather(*(ask("/v1/models", tenant) for tenant in "ab" * 20))
    assert [reply.json()["data"] for reply in replies] == [[{"id": "m"}]] * 40
    assert [one.path for one in upstream.polled].count("/v1/models") == before + 1


@pytest.mark.parametrize("depth", [200, 900, 5000])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_that_is_nested_deep_is_the_upstreams_fault(gateway, upstream, streamed, depth):
    deep = b'{"a":' * depth + b"1" + b"}" * depth
    raw = (chunk({"x": "@"}) if streamed else json.dumps(completion(x="@")).encode()).replace(b'"@"', deep)
    upstream.will(stream(raw, DONE) if streamed else Response(raw, media_type="application/json"))
    reply = await gateway.post(chat(stream=streamed))
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "upstream_invalid")
