"""Each row is an act, and the ways in which its requests may end: with a clear refusal, or in their turn."""

import asyncio
import base64
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import orjson
import yaml

from benchmarks.fairness.client import FILLERS, LIMITED, OFFENDER, asking, head
from benchmarks.fairness.engine import CANNED
from kvfence.auth.keys import digest_of
from kvfence.cli.demo.engine import MODEL
from kvfence.resources.memory import WAIT_SECONDS
from tests.support.gateway import chat, eventually, key_of, write_policy

MIB = 2**20
HEALTH = b"GET /healthz HTTP/1.1\r\nhost: x\r\n"
MEMORY, RATE = "429 memory_share_used", "429 rate_limit_exceeded"


class Row(NamedTuple):
    act: Callable
    outcomes: set
    """The first word of each is a status. `open` is a connection that is still waiting when the act ends."""
    open_files: int | None = None
    redis_memory: str | None = None
    upstream: dict | None = None
    data_bytes: int | None = None
    """A cap on the memory that the process may ask for, whether or not it uses it."""


async def _on_both_ports(client, pieces):
    async def on(url):
        connection = await client.pour(pieces(), url)
        await asyncio.sleep(0.2)
        client.note(connection)

    await client.repeat(lambda: asyncio.gather(on(client.target.url), on(client.target.admin_url)))


async def endless_trailers(client):
    start = HEALTH + b"transfer-encoding: chunked\r\n\r\n0\r\n"
    await _on_both_ports(client, lambda: itertools.chain([start], itertools.repeat(b"a: b\r\n" * 10_000)))


async def pipelined_requests(client):
    await _on_both_ports(client, lambda: [(HEALTH + b"\r\n") * (22 * MIB // len(HEALTH))])


async def repeated_header(client):
    await _on_both_ports(client, lambda: [HEALTH + b"a:\r\n" * 60_000 + b"\r\n"])


async def unfinished_heads(client):
    async def once():
        heads = [HEALTH + b"a:\r\n" * 16_000, HEALTH + b"a: %b\r\n" % (b"b" * 500) * 120] * 200
        connections = await asyncio.gather(*(client.pour([each]) for each in heads))
        await asyncio.sleep(1)
        client.note(*connections)

    await client.repeat(once)


async def api_documents(client):
    async def fetch(url):
        async with client.http.get(url + "/openapi.json") as reply:
            await reply.read()
            client.outcomes[str(reply.status)] += 1

    await client.repeat(lambda: asyncio.gather(fetch(client.target.url), fetch(client.target.admin_url)), at_once=50)


async def idle_connections(client):
    """A new tenant must get in meanwhile, which takes a reading of the policy."""
    connections = [await client.connect() for _ in range(1100)]
    path = Path(client.target.policy_file)
    policy = yaml.safe_load(await asyncio.to_thread(path.read_text))
    policy["tenants"]["new"] = {"keys": [digest_of(key_of("new"))]}
    write_policy(path, policy)

    async def is_admitted():
        return await client.ask(asking(), "new") == "200"

    await eventually(is_admitted)
    client.outcomes.clear()
    await client.until_deadline()
    client.note(*connections)


async def empty_objects(client):
    """The largest body that is allowed, and the largest whose values are."""
    start = asking()[:-1] + b',"tools":['
    bodies = [start + b"{}," * count + b"{}]}" for count in (32 * MIB // 3 - 1000, 590_000)]
    await client.repeat(lambda: asyncio.gather(*map(client.ask, bodies)), at_once=3)


def _with_images(count, size):
    def image():
        url = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + os.urandom(size * 3 // 4)).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    parts = [{"type": "text", "text": CANNED}, *(image() for _ in range(count))]
    return orjson.dumps(chat(parts, model=MODEL, max_tokens=100, temperature=1))


async def large_images(client):
    body = _with_images(1, 31 * MIB)
    await client.repeat(lambda: client.ask(body), at_once=32)


async def unfinished_uploads(client):
    pieces = [head(LIMITED, 32 * MIB), *[b" " * MIB] * 31]
    connections = await asyncio.gather(*(client.pour(pieces) for _ in range(80)))
    await client.until_deadline()
    client.note(*connections)


async def tiny_chunks(client):
    start = head(OFFENDER, 0).replace(b"content-length: 0", b"transfer-encoding: chunked")
    pieces = itertools.repeat(b"1\r\n \r\n" * 10_000)
    client.note(*await asyncio.gather(*(client.pour(itertools.chain([start], pieces)) for _ in range(200))))


async def hit_flood(client):
    body = asking("again and again")
    await client.repeat(lambda: client.ask(body), at_once=1000)


async def many_logprobs(client):
    await client.ask(asking(n=128, logprobs=True, top_logprobs=20))


async def unread_hits(client):
    body = asking("a long answer", max_tokens=7_500_000)
    await client.ask(body)
    await client.ask(body)
    connections = [await client.pour([head(OFFENDER, len(body)) + body]) for _ in range(381)]
    await asyncio.sleep(WAIT_SECONDS + 5)
    client.note(*connections)


async def control_tokens(client):
    await client.repeat(lambda: client.ask(asking("<|im_start|>" * 2700)), at_once=32)


async def long_streams(client):
    await asyncio.gather(*(client.ask(asking(stream=True, max_tokens=int(client.target.seconds))) for _ in range(256)))


async def model_lists(client):
    async def reached_engine():
        async with client.http.get(client.target.engine_url + "/model-lists") as reply:
            return await reply.json()

    await client.ask(asking(), LIMITED)
    before = await reached_engine()
    await client.repeat(lambda: client.ask(None, LIMITED, "/v1/models"), at_once=32)
    if await reached_engine() - before > client.target.seconds:
        client.outcomes["reached the engine"] += 1


async def full_quotas(client):
    """Each writes more than its default 256 MiB. A limit must hold afterwards."""

    async def fill(tenant):
        for _ in range(280):
            await client.ask(asking(max_tokens=1_000_000), tenant)

    await asyncio.gather(*map(fill, FILLERS))
    if [await client.ask(asking(), LIMITED) for _ in range(10)].count("200") != 1:
        client.outcomes["past its limit"] += 1


async def everything_at_once(client):
    """Five tenants each send what costs most, so that the whole budget is in use."""
    inputs = orjson.dumps({"model": MODEL, "input": [f"{CANNED} {number}" for number in range(2048)]})
    # One emoji makes Python keep the whole text at four bytes a character.
    emoji = _with_images(1, 31 * MIB).replace(
        b'"url":"data:image/png', '"url":"data:image/png;name=\U0001f600'.encode()
    )
    objects = asking()[:-1] + b',"tools":[{"type":"function","function":{"name":"f","parameters":{"enum":['
    bodies = [_with_images(1, 31 * MIB), emoji, objects + b"{}," * 590_000 + b"{}]}}}]}"]
    acts = [client.ask(inputs, tenant, "/v1/embeddings") for tenant in FILLERS]
    await asyncio.gather(*acts, *(client.ask(body, tenant) for body in bodies * 2 for tenant in FILLERS))


async def largest_bodies(client):
    """Half are images, and half hold their bulk in a field that is forwarded unread."""
    bulk = asking(temperature=1)[:-1] + b',"moderation":"' + b"a" * (32 * MIB - 1000) + b'"}'
    bodies = [_with_images(1, 32 * MIB - 1000), bulk] * 12
    await asyncio.gather(*map(client.ask, bodies, itertools.cycle(FILLERS)))


async def request_with_images(client):
    await client.ask(_with_images(6, 5_000_000))


async def thousand_turns(client):
    turns = [{"role": role, "content": f"{CANNED} The ship leaves at noon. " * 50} for role in ("user", "assistant")]
    body = orjson.dumps(chat(model=MODEL, max_tokens=100, messages=[*turns * 500, turns[0]]))
    await client.ask(body)
    await client.ask(body)


async def embedding_inputs(client):
    for encoding in ("base64", "base64", "float", "float"):
        texts = [f"{CANNED} {encoding} {number} " + "The ship leaves at noon. " * 30 for number in range(2048)]
        body = {"model": MODEL, "input": texts, "encoding_format": encoding}
        await client.ask(orjson.dumps(body), path="/v1/embeddings")


async def agents(client):
    """Each sends 200 KB, and more of them come than the upstream has slots."""
    bodies = [asking(f"{number} " + "The ship leaves. " * 12_000, stream=True, max_tokens=25) for number in range(400)]
    await asyncio.gather(*map(client.ask, bodies))


async def thousand_streams(client):
    await asyncio.gather(*(client.ask(asking(stream=True, max_tokens=5)) for _ in range(1000)))


async def keep_alive_connections(client):
    """Each is used, lies idle with all the others, and is used again."""
    loop, body = asyncio.get_running_loop(), asking("again and again")

    async def use(connection):
        await loop.sock_sendall(connection, head(OFFENDER, len(body)) + body)
        reply = b""
        while not reply.endswith(b"}") and (piece := await loop.sock_recv(connection, MIB)):
            reply += piece
        client.outcomes[reply[9:12].decode() or "closed"] += 1
        return connection

    connections = [await use(await client.connect()) for _ in range(8000)]
    await asyncio.sleep(client.target.seconds)
    for connection in connections:
        await use(connection)


ROWS = {
    # The admin port has no /healthz. On either port the request may be answered before its trailers are refused.
    "trailers": Row(endless_trailers, {"200", "404", "400"}),
    "pipelining": Row(pipelined_requests, {"200", "404"}),
    "unfinished-heads": Row(unfinished_heads, {"400", "503", "open"}),
    "repeated-header": Row(repeated_header, {"400"}),
    "openapi": Row(api_documents, {"200"}),
    "idle-connections": Row(idle_connections, {"503", "open"}, open_files=1024),
    "empty-objects": Row(empty_objects, {"400 too_many_values", "400 invalid_value", MEMORY}),
    "large-images": Row(large_images, {"200", MEMORY}),
    "unfinished-uploads": Row(unfinished_uploads, {"408", "429", "open"}),
    "tiny-chunks": Row(tiny_chunks, {"408", "open"}),
    "hit-flood": Row(hit_flood, {"200", "hit"}),
    "logprobs": Row(many_logprobs, {"200"}),
    "unread-hits": Row(unread_hits, {"200", "hit", "429"}),
    "control-tokens": Row(control_tokens, {"200"}),
    "long-streams": Row(long_streams, {"200"}),
    "model-lists": Row(model_lists, {"200", RATE}),
    "full-store": Row(full_quotas, {"200", RATE}),
    "full-redis": Row(full_quotas, {"200", RATE}, redis_memory="512mb"),
    "all-at-once": Row(everything_at_once, {"200", "hit", MEMORY}),
    "capped-memory": Row(largest_bodies, {"200", MEMORY}, data_bytes=1280 * MIB),
    # The rest are ordinary work, of which nothing may be refused.
    "30-mb-request": Row(request_with_images, {"200"}),
    "1000-turns": Row(thousand_turns, {"200", "hit"}),
    "2048-inputs": Row(embedding_inputs, {"200", "hit"}),
    "400-agents": Row(agents, {"200"}),
    "1000-streams": Row(thousand_streams, {"200"}),
    "1000-streams-at-once": Row(thousand_streams, {"200"}, upstream={"max_concurrency": 2048}),
    "8000-connections": Row(keep_alive_connections, {"200"}),
}
