"""Public prefixes on the vLLM at KVFENCE_TEST_VLLM_PLUGIN_URL. It needs room for one of four blocks."""

import asyncio
import json
import os

import pytest

from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.opening import PublicOpening
from kvfence.cli.probe.run import ProbePlan, run_probe
from tests.real_engine.test_plugin import block, flood, status, url_of  # noqa: F401
from tests.support.flood import Tenant, new_prompt
from tests.support.gateway import ADMIN_KEY, CHAT, eventually, key_of

# ruff: noqa: F811
pytestmark = pytest.mark.timeout(1800)
BODIES = {
    CHAT: lambda system, user: {"messages": [{"role": "system", "content": system}, {"role": "user", "content": user}]},
    "/v1/completions": lambda system, user: {"prompt": f"{system}\n{user}"},
    "/v1/responses": lambda system, user: {"instructions": system, "input": user},
    "/v1/messages": lambda system, user: {"system": system, "messages": [{"role": "user", "content": user}]},
}


async def state_of(gateway):
    (prefix,) = (await gateway.admin("GET", "/prefixes")).json()["prefixes"]
    return prefix["engines"] and prefix["engines"][0]["state"]


async def until_public(gateway):
    async def is_public():
        await asyncio.sleep(0.5)
        return await state_of(gateway) == "public"

    await eventually(is_public, 900)


@pytest.fixture
async def publish(start, tmp_path, block):
    """Returns a gateway that has published an opening of four blocks and a bit, the model, and the opening's text."""

    async def publish(route=CHAT, canary=False):
        main = {"url": url_of("PLUGIN"), "canary": canary}
        gateway = await start(main=main, cache={"ttl_seconds": 10**8}, admin_key=ADMIN_KEY)
        model = (await gateway.http.get(url_of("PLUGIN") + "/v1/models")).json()["data"][0]["id"]
        (file := tmp_path / "app.json").write_text(json.dumps({"model": model, **BODIES[route](text, "Hello")}))
        await gateway.reload(public_prefixes={"app": {"route": route, "request": str(file)}})
        await until_public(gateway)
        return gateway, model, text

    text = new_prompt(4 * block + 8)
    return publish


async def reuse_of(gateway, tenant, model, system, user, route=CHAT):
    most = {"max_output_tokens" if route == "/v1/responses" else "max_tokens": 1}
    reply = await gateway.post({"model": model, **BODIES[route](system, user), **most}, tenant, route)
    assert reply.status_code == 200, reply.text
    record = await gateway.record_of(reply)
    return record["cached_tokens"] or 0, record["public_tokens"]


@pytest.mark.parametrize("route", BODIES)
async def test_a_new_tenant_reuses_the_prefix_and_none_of_anothers_text_after_it(publish, block, route):
    gateway, model, text = await publish(route)
    secret = new_prompt(block)
    reused = [await reuse_of(gateway, tenant, model, text, secret, route) for tenant in "aba"]
    assert reused == [(4 * block, 4 * block), (4 * block, 4 * block), (5 * block, 4 * block)]


async def test_it_outlasts_a_flood_and_an_erase_and_is_reused_up_to_where_a_tenant_leaves_it(publish, block, flood):
    gateway, model, text = await publish()
    await Tenant(gateway.http, gateway.url, model, "b").flood(flood["prompts"] // 2, flood["tokens"], at_once=4)
    await gateway.request("DELETE", "/v1/cache", "b")
    half = " ".join(text.split()[: 2 * block + 8])
    reused = [await reuse_of(gateway, tenant, model, system, "Hi") for tenant in "ab" for system in (half, text)]
    assert reused == [(2 * block, 2 * block), (4 * block, 4 * block)] * 2


async def test_the_canary_proves_it_and_the_probe_agrees(publish, block):
    gateway, model, text = await publish(canary=True)
    assert [one["verdict"] for one in gateway.new_verdicts() if one["channel"] == "public"] == ["isolated"]
    target = Target(gateway.url, key_of("a"), key_of("b"), model=model, api=APIS["chat"])
    opening, only = PublicOpening(BODIES[CHAT](text, "Hello")), frozenset({"public_tail", "public_branch"})
    tail, branch = (await run_probe(target, ProbePlan(12, 2 * block, only=only, opening=opening))).checks
    print(tail, branch)
    assert (tail.verdict, branch.verdict in ("isolated", "no cache seen")) == ("isolated", True)


async def test_greedy_answers_are_those_with_no_public_prefix(publish, start, block):
    gateway, model, text = await publish()
    private = await start(main={"url": url_of("PLUGIN")})

    async def answer(through, question):
        body = {"model": model, **BODIES[CHAT](text, question), "temperature": 0, "max_tokens": 24, "logprobs": True}
        reply = (await through.post(body | {"cache_salt": question})).json()
        return [one["token"] for one in reply["choices"][0]["logprobs"]["content"]], reply["usage"]

    for question in ("Name three rivers.", "What is a cache?", "Count to ten."):
        (shared, usage), (alone, _) = await answer(gateway, question), await answer(private, question)
        assert (shared, usage["prompt_tokens_details"]["cached_tokens"]) == (alone, 4 * block)


async def test_it_is_published_again_after_a_restart_and_withdrawn_when_it_leaves_the_policy(publish, block):
    command = os.environ.get("KVFENCE_TEST_VLLM_RESTART") or pytest.skip("KVFENCE_TEST_VLLM_RESTART is not set")
    gateway, model, text = await publish()
    assert await (await asyncio.create_subprocess_shell(command)).wait() == 0
    await eventually(lambda: [one for one in status()["public"]["prefixes"].values() if one["state"] == "pinned"], 300)
    await until_public(gateway)
    assert await reuse_of(gateway, "a", model, text, "Hi") == (4 * block, 4 * block)
    await gateway.reload(public_prefixes=None)
    await eventually(lambda: not status()["public"]["prefixes"], 30)
    assert await reuse_of(gateway, "b", model, text, "Hi") == (0, None)
