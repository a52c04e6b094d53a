import asyncio
import json
import re

import httpx
import pytest

from kvfence.apis.engines import ENGINES
from kvfence.cache.receipt import unconfirmed_in
from kvfence.policy.models import UpstreamPolicy
from kvfence.upstream.routing import Upstream
from tests.support.apis import CASES
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, chat, eventually, running_gateway
from tests.support.upstream import JSONResponse, completion, held_answer, is_marked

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


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "part"),
    [(CHAT, "messages", "text"), ("/v1/messages", "messages", "text"), ("/v1/responses", "input", "input_text")],
)
async def test_the_first_turn_is_marked_once_others_follow_it(start, upstream, route, field, part, in_parts):
    """Mistral's templates put the system text in the last user turn."""
    gateway = await start(main={"engine": "ollama"})
    first = {"role": "user", "content": [{"type": part, "text": "One"}] if in_parts else "One"}
    later = [{"role": "assistant", "content": "Two"}, {"role": "user", "content": "Three"}]
    limit = {"max_tokens": 5} if field == "messages" else {}
    system = {"role": "system", "content": "Be brief."}
    await gateway.post({"model": "m", field: [system, first], **limit}, path=route)
    assert upstream.last[field][-1] == first
    await gateway.post({"model": "m", field: [system, first, *later], **limit}, path=route)
    opened, *rest = upstream.last[field][-3:]
    text = "".join(one["text"] for one in opened["content"]) if in_parts else opened["content"]
    assert re.fullmatch(MARKER + "One", text)
    assert rest == later
    assert not in_parts or {one["type"] for one in opened["content"]} == {part}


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


@pytest.mark.parametrize(
    ("owners", "engine"),
    [
        (["vllm"], "vllm"),
        (["sglang"], "sglang"),
        (["library"], "ollama"),
        (["llamacpp"], "llamacpp"),
        (["system"], "generic"),
        (["openai"], "generic"),
        (["vllm", "somebody"], "generic"),
        ([None], "generic"),
        ([], "generic"),
    ],
)
async def test_an_engine_is_recognised_by_what_it_says_of_itself(start, upstream, owners, engine):
    upstream.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": owner} for owner in owners]}
    gateway, named = await start(cache={"prefix_cache": False}), await start(main={"engine": engine})
    await gateway.post()
    await named.post()
    by_word, by_policy = (sent for sent in upstream.received if sent.path == CHAT)
    assert (by_word.body.keys(), is_marked(by_word)) == (by_policy.body.keys(), is_marked(by_policy))
    assert gateway.app._reports.upstreams()[0]["engine"] == engine


@pytest.mark.parametrize(
    ("owners", "engine"),
    [
        ({"qwen3:8b": "library", "ann/tuned:latest": "ann"}, "ollama"),
        ({"hf.co/Org/Model-GGUF:Q4_K_M": "Org", "registry.example:5000/ann/tuned:v1": "ann"}, "ollama"),
        ({"nvidia/nemotron:latest": "nvidia"}, "ollama"),
        ({"nvidia/nemotron": "nvidia"}, "dynamo"),
        ({"org/model-GGUF:Q4_K_M": "llamacpp"}, "llamacpp"),
        ({"org/model": "org"}, "generic"),
        ({"ann/tuned:latest": "ann", "m": "vllm"}, "generic"),
    ],
)
async def test_ollama_is_recognised_whatever_its_models_namespaces(start, upstream, owners, engine):
    upstream.pages["/v1/models"] = {"data": [{"id": name, "owned_by": owner} for name, owner in owners.items()]}
    gateway = await start()
    await gateway.post()
    assert gateway.app._reports.upstreams()[0]["engine"] == engine


AZURE = [
    "openai.azure.com",
    "cognitiveservices.azure.com",
    "services.ai.azure.com",
    "openai.azure.us",
    "openai.azure.cn",
]


@pytest.mark.parametrize(
    ("host", "engine"),
    [
        *[(host, "openai") for host in ("api.openai.com", "Acme.OpenAI.Azure.com:443/openai")],
        *[(f"acme.{domain}", "openai") for domain in AZURE],
        *[(host, "generic") for domain in AZURE for host in (f"acme.{domain}.example", f"acme-{domain}")],
        *[(host, "generic") for host in ("api.openai.com.example", "acme.azure.com", "a.example/b.openai.azure.com")],
    ],
)
def test_only_openais_and_azures_own_hosts_are_taken_for_it_and_spared_the_canary(host, engine):
    upstream = Upstream("main", UpstreamPolicy(url=f"https://{host}"), None, None)
    assert (upstream.engine_name, upstream.canary is None) == (engine, engine == "openai")


async def test_a_provider_whose_key_may_not_list_models_is_not_asked_to_and_owes_no_erase(tmp_path):
    paths = []

    def reply(request):
        paths.append(request.url.path)
        return httpx.Response(200 if request.method == "POST" else 403, json=completion())

    policy = base_policy("https://api.openai.com")
    async with running_gateway(tmp_path, policy, httpx.MockTransport(reply), admin_key=ADMIN_KEY) as gateway:
        assert (await gateway.post()).status_code == 200
        assert unconfirmed_in((await gateway.admin("DELETE", "/tenants/a/cache")).json()) == []
    assert paths == ["/v1/chat/completions"]


async def test_one_failed_listing_does_not_change_the_engine(start, upstream):
    gateway = await start()
    await gateway.post()
    upstream.pages["/v1/models"] = JSONResponse({}, 500)
    await gateway.post(chat(model="unlisted"))
    await gateway.post(chat("again"))
    assert "cache_salt" in upstream.last


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
async def test_dynamo_and_sglang_are_salted_on_the_agents_routes(start, upstream, route):
    for engine in ("dynamo", "sglang"):
        await (await start(main={"engine": engine})).post(
            CASES[route].ask("x"), path=route, headers={"x-tenant-id": "b"}
        )
    dynamo, sglang = upstream.received
    assert (dynamo.headers["x-tenant-id"], is_marked(dynamo)) == (dynamo.body["cache_salt"], False)
    assert ("cache_salt" in sglang.body, "x-tenant-id" in sglang.headers, is_marked(sglang)) == (True, False, False)


async def test_a_namespaces_first_tool_and_the_first_that_is_not_deferred_are_marked(start, upstream):
    inner = [{"type": "function", "name": "f", "defer_loading": True}, *[{"type": "function", "name": "g"}] * 2]
    tools = [{"type": "apply_patch"}, {"type": "namespace", "name": "n", "tools": inner}]
    await (await start(main={"engine": "generic"})).post(
        {"model": "m", "input": "x", "tools": tools}, path="/v1/responses"
    )
    built_in, namespace = upstream.last["tools"]
    assert ["description" in tool for tool in (built_in, *namespace["tools"])] == [False, True, True, False]


def listing(*adapters):
    return {"data": [{"id": name, "owned_by": "vllm", "parent": "m" * (name != "m")} for name in ("m", *adapters)]}


async def test_only_a_tenant_with_a_list_of_models_gets_an_adapter(start, upstream, new_upstream):
    other = await new_upstream()
    upstream.pages["/v1/models"] = other.pages["/v1/models"] = listing("tuned")
    main = {"url": [upstream.url, other.url], "aliases": {"fast": "tuned"}}
    gateway = await start({"tenants": {"b": {"models": ["*"]}}}, main=main)
    assert [[one.id async for one in gateway.sdk(tenant).models.list()] for tenant in "ab"] == [
        ["m"],
        ["m", "tuned", "fast"],
    ]
    assert (await gateway.post()).status_code == 200
    other.pages["/v1/models"] = listing("tuned", "loaded later")
    for model in ("tuned", "fast", "m:tuned", "loaded later"):
        assert [(await gateway.post(chat(model=model), tenant)).status_code for tenant in "ab"] == [403, 200]


async def test_a_queued_request_takes_the_new_key_to_the_new_host(start, upstream, new_upstream, monkeypatch):
    monkeypatch.setenv("OLD_KEY", "old")
    monkeypatch.setenv("NEW_KEY", "new")
    gateway, new = await start(main={"api_key_env": "OLD_KEY", "max_concurrency": 1}), await new_upstream()
    upstream.will(held := held_answer())
    requests = asyncio.gather(*[gateway.post(chat(text)) for text in "12"])
    await eventually(lambda: gateway.app.queues.by_upstream["main"].waiting and held.reached.is_set())
    await gateway.reload(upstreams={"main": {"url": new.url, "api_key_env": "NEW_KEY"}})
    await eventually(lambda: new.polled)
    held.release.set()
    assert [reply.status_code for reply in await requests] == [200, 200]
    keys = [{sent.headers["authorization"] for sent in (*one.received, *one.polled)} for one in (upstream, new)]
    assert (keys, len(new.received)) == ([{"Bearer old"}, {"Bearer new"}], 1)
