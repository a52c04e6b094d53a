import json
import re

import pytest

from kvfence.protocol.engines import ENGINES
from tests.support.gateway import chat
from tests.support.upstream import JSONResponse

LONG = " ".join(f"word{n}" for n in range(200))
MARKER = r"\[[0-9a-f]{32}\]\n"
COMPLETIONS = "/v1/completions"


@pytest.mark.parametrize(
    ("engine", "on_chat", "on_completions"),
    [
        *[(engine, {"cache_salt"}, {"cache_salt"}) for engine in ("vllm", "sglang", "dynamo")],
        ("trtllm", {"cache_salt"}, {"marker"}),
        ("llamacpp", {"cache_prompt"}, {"cache_prompt"}),
        ("openai", {"marker", "prompt_cache_key"}, {"marker", "prompt_cache_key"}),
        *[(engine, {"marker"}, {"marker"}) for engine in ("ollama", "generic")],
    ],
)
async def test_each_engine_gets_its_own_fence_and_no_other(start, upstream, engine, on_chat, on_completions):
    gateway = await start(main={"engine": engine})
    for path, body, added in [
        ("/v1/chat/completions", chat(), on_chat),
        (COMPLETIONS, {"model": "m", "prompt": "x"}, on_completions),
    ]:
        await gateway.post(body, path=path)
        marked = {"marker"} if re.search(r"\[[0-9a-f]{32}\]", json.dumps(upstream.last)) else set()
        assert (set(upstream.last) - set(body)) | marked == added
        assert upstream.last.get("cache_prompt") in (None, False)


def test_the_profiles_are_the_documented_ones():
    assert set(ENGINES) == {"vllm", "sglang", "trtllm", "dynamo", "llamacpp", "ollama", "openai", "generic"}


async def test_a_marker_isolates_on_an_engine_that_ignores_salts(start, upstream):
    upstream.engine.honours_salt = False
    gateway = await start(main={"engine": "generic"}, cache={"ttl_seconds": 10**8})
    replies = [await gateway.post(chat(f"{LONG} {n}"), tenant) for n, tenant in enumerate("aab")]
    first, own, other = (reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert (first, own > 150, other) == (0, True, 0)


async def test_the_marker_precedes_a_pinned_prompt_and_the_first_tools_description(start, upstream):
    gateway = await start(main={"engine": "ollama"}, sanitize={"system_prompt": "Be brief."})
    await gateway.post(chat(tools=[{"function": {"name": "f", "parameters": {}}}]))
    assert re.fullmatch(MARKER + "Be brief.", upstream.last["messages"][0]["content"])
    tool = upstream.last["tools"][0]["function"]
    assert list(tool) == ["name", "description", "parameters"]
    assert re.fullmatch(MARKER, tool["description"])


async def test_nothing_shows_or_skips_the_marker(start, upstream):
    gateway = await start(main={"engine": "generic"})
    for fields in [{"prompt": [1, 2]}, {"prompt": "x", "echo": True}, {"prompt": "x", "suffix": "y"}]:
        assert (await gateway.post({"model": "m", **fields}, path=COMPLETIONS)).status_code == 400
    upstream.will(lambda sent: JSONResponse({"error": {"message": f"bad: {sent.body}"}}, 400))
    reply = await gateway.post()
    assert upstream.last["messages"][0]["content"][1:17] not in reply.text


async def test_a_dedicated_upstream_serves_its_tenant_alone_and_always(start, upstream, new_upstream):
    own = await new_upstream()
    gateway = await start({"upstreams": {"own": {"url": own.url, "dedicated_to": "a"}}}, main={"models": ["m"]})
    await gateway.post(chat("from a"), "a")
    await gateway.post(chat("from b"), "b")
    assert (await gateway.post(chat(model="other"), "b")).status_code == 404
    assert [[sent.body["messages"][0]["content"] for sent in one.received] for one in (own, upstream)] == [
        ["from a"],
        ["from b"],
    ]
