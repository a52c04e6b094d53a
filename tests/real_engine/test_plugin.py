"""Two like vLLMs with a small pool, one with the plugin. CONTRIBUTING.md has their flags."""

import asyncio
import os
import random
import re

import httpx
import pytest

from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from tests.real_engine.conftest import WORDS
from tests.support.flood import Tenant, new_prompt
from tests.support.gateway import eventually, key_of

pytestmark = pytest.mark.timeout(1800)


def url_of(engine):
    return os.environ.get(name := f"KVFENCE_TEST_VLLM_{engine}_URL") or pytest.skip(f"{name} is not set")


@pytest.fixture
async def serve(start):
    """Starts a gateway, and returns it with its two tenants. They are erased afterwards."""
    gateways = []

    async def serve(engine="PLUGIN", policy=None, ttl_seconds=10**8, canary=True):
        url = url_of(engine)
        gateway = await start(policy, main={"url": url, "canary": canary}, cache={"ttl_seconds": ttl_seconds})
        gateways.append(gateway)
        assert not canary or (await eventually(lambda: gateway.new_verdicts(), 600))[0]["verdict"] == "isolated"
        model = (await gateway.http.get(url + "/v1/models")).json()["data"][0]["id"]
        return gateway, *(Tenant(gateway.http, gateway.url, model, name) for name in "ab")

    yield serve
    for gateway in gateways:
        for name in "ab":
            await gateway.request("DELETE", "/v1/cache", name)


def status():
    (rank,) = httpx.get(url_of("PLUGIN") + "/v1/kvfence/status", timeout=120).json()["ranks"]
    assert rank["active"], rank["reason"]
    return rank


@pytest.fixture
def block():
    return status()["block_tokens"]


@pytest.fixture
def flood(block):
    """Over twice the pool, in a multiple of 16 prompts."""
    return {"prompts": 16 * (status()["pool_tokens"] // (40 * block) + 1), "tokens": 5 * block}


def resident(gateway, tenant):
    return status()["resident_tokens"].get(gateway.app.policy.current.directory.find(tenant).partition, 0)


def checksums():
    reply = httpx.post(url_of("PLUGIN") + "/collective_rpc", json={"method": "block_checksums"}, timeout=120)
    return reply.json()["results"][0]["checksums"]


async def blocks_written_by(asking):
    """Block 0 is vLLM's placeholder."""
    before = checksums()
    await asking
    return [number for number, checksum in enumerate(checksums()) if number and checksum not in (0, before[number])]


def are_zero(blocks):
    now = checksums()
    return {not now[number] for number in blocks}


def preemptions(engine):
    return float(
        re.search(r"^vllm:num_preemptions_total\S* (\S+)", httpx.get(url_of(engine) + "/metrics").text, re.M)[1]
    )


async def probed(gateway, check, api="chat", **plan):
    target = Target(gateway.url, key_of("a"), key_of("b"), api=APIS[api])
    (found,) = (await run_probe(target, ProbePlan(only=frozenset({check}), **plan))).checks
    print(found)
    return found.verdict


@pytest.mark.parametrize(("engine", "verdict"), [("SMALL", "leak"), ("PLUGIN", "isolated")])
async def test_the_probe_finds_eviction_only_without_the_plugin(serve, engine, verdict, flood):
    gateway, *_ = await serve(engine)
    plan = {"prompt_tokens": flood["tokens"], "prefix_flood": 2 * flood["prompts"]}
    assert await probed(gateway, "prefix_eviction", trials=1, **plan) == verdict


@pytest.mark.parametrize("at_once", [1, 16])
async def test_a_quiet_tenant_keeps_its_whole_prefix_through_a_flood(serve, at_once, block, flood):
    _, quiet, busy = await serve()
    await quiet.ask(prefix := new_prompt(6 * block + 6))
    await busy.flood(**flood, at_once=at_once)
    assert (await quiet.ask(prefix)).cached_tokens == 6 * block


async def test_a_hard_partitions_hits_are_the_same_beside_a_flood(serve, block):
    gateway, quiet, busy = await serve(policy={"cache_policy": {"a": {"engine_tokens": 6 * block}}})

    async def pattern():
        prompts = [new_prompt(3 * block + 6) for _ in range(4)]
        await gateway.request("DELETE", "/v1/cache")
        return [(await quiet.ask(prompts[which])).cached_tokens for which in (0, 1, 0, 2, 1, 0, 3, 2, 3, 0, 1, 1)]

    alone = await pattern()
    flood = asyncio.create_task(busy.flood(10**6, 5 * block, at_once=8))
    await eventually(lambda: resident(gateway, "b"), 120)
    beside_a_flood = await pattern()
    assert not flood.done()
    flood.cancel()
    print(alone)
    assert (beside_a_flood, len(set(alone)) > 1, resident(gateway, "a")) == (alone, True, 6 * block)


async def test_an_erase_leaves_none_of_the_tenants_blocks_and_all_of_anothers(serve, block):
    gateway, erased, other = await serve(canary=False)
    prefix, kept = new_prompt(4 * block + 6), 4 * block
    others = await blocks_written_by(other.ask(prefix))
    before = await other.ask(prefix, max_tokens=12)
    written = await blocks_written_by(erased.ask(prefix))
    assert (resident(gateway, "a"), resident(gateway, "b")) == (kept, kept)
    await gateway.request("DELETE", "/v1/cache")
    (engine,) = (await eventually(lambda: gateway.audit("erase")))[0]["engines"]
    assert (engine["confirmed"], engine["freed_tokens"], engine["zeroed"]) == (True, kept, True)
    assert (resident(gateway, "a"), len(written) > 4, are_zero(written)) == (0, True, {True})
    assert False in are_zero(others)
    assert (await other.ask(prefix, max_tokens=12))[:2] == (before.text, kept)


async def test_blocks_expire_on_an_idle_engine(serve, block):
    gateway, tenant, _ = await serve(ttl_seconds=15, canary=False)

    async def cached_blocks():
        written = await blocks_written_by(tenant.ask(new_prompt(block + 6)))
        return resident(gateway, "a") and written

    written = await eventually(cached_blocks, 120)
    await asyncio.sleep(17)
    assert (resident(gateway, "a"), are_zero(written)) == (0, {True})


async def test_a_request_with_no_salt_reuses_nothing_and_is_counted(serve, block):
    gateway, tenant, _ = await serve(canary=False)
    await tenant.ask("a")
    direct, prompt = Tenant(gateway.http, url_of("PLUGIN"), tenant.model, "a"), new_prompt(2 * block)
    before = status()["unsalted_requests"]
    assert [(await direct.ask(prompt)).cached_tokens for _ in range(3)] == [0, 0, 0]
    assert status()["unsalted_requests"] == before + 3


async def test_answers_are_the_same_through_preemption_and_aborts(serve, block):
    if block > 128:
        pytest.skip("These prompts are for small blocks")
    draws = random.Random()
    opening = " ".join(draws.choices(WORDS, k=130))
    prompts = [f"{opening} {' '.join(draws.choices(WORDS, k=195))}. Tell story {number}." for number in range(24)]

    async def answers_of(engine):
        _, *tenants = await serve(engine)
        before, options = preemptions(engine), {"max_tokens": 60, "ignore_eos": True}
        asks = [asyncio.create_task(tenants[n % 3 == 0].ask(one, **options)) for n, one in enumerate(prompts * 2)]
        await asyncio.wait(asks, return_when=asyncio.FIRST_COMPLETED)
        aborted = [ask.cancel() for ask in asks[3::4]]
        texts = [answer.text for answer in await asyncio.gather(*asks[::2], *asks[1::4])]
        assert (any(aborted), preemptions(engine) > before) == (True, True)
        return texts

    assert await answers_of("PLUGIN") == await answers_of("SMALL")


async def test_grammars_are_partitioned_so_that_the_gateway_holds_none_back(serve):
    gateway, tenant, _ = await serve()
    schema = {"name": "s", "schema": {"type": "object"}}

    async def is_proven():
        """Noise counts as unverified, and a channel is checked again only while it is in use."""
        await tenant.ask("a", response_format={"type": "json_schema", "json_schema": schema})
        await asyncio.sleep(30)
        return [one["verdict"] for one in gateway.new_verdicts() if one["channel"] == "grammar"][-1:] == ["isolated"]

    await eventually(is_proven, 900)
    assert await probed(gateway, "grammar_timing", trials=40, prompt_tokens=300) == "isolated"


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_media_are_partitioned_with_no_tag_or_id(serve, api, monkeypatch):
    for defence in ("kvfence.upstream.isolation.tag_images", "kvfence.upstream.fence.name_media"):
        monkeypatch.setattr(defence, lambda *_: None)
    gateway, *_ = await serve("PLUGIN_VISION")
    assert await probed(gateway, "media_timing", api, trials=24, prompt_tokens=300) == "isolated"
