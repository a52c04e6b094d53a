"""vllm-router before two vLLMs with the plugin. CONTRIBUTING.md has the variables."""

import asyncio
import json
import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import cycle

import httpx
import pytest

from kvfence.server.listener import listening
from tests.real_engine.test_plugin import status, url_of
from tests.support.flood import Tenant, new_prompt
from tests.support.gateway import ADMIN_KEY, ANY_PORT, eventually
from tests.support.redis import free_port
from tests.support.router import FakeRouter

pytestmark = pytest.mark.timeout(1800)


def command_in(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


@contextmanager
def running(command):
    with subprocess.Popen(command, shell=True, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


async def until(check, seconds=900):
    """Returns how long it took."""

    async def slowly():
        await asyncio.sleep(0.3)
        return await check()

    began = time.monotonic()
    await eventually(slowly, seconds)
    return time.monotonic() - began


async def until_up(http, url):
    async def is_up():
        with suppress(httpx.TransportError):
            return (await http.get(url + "/health")).is_success

    await until(is_up)


class Fleet:
    def __init__(self, gateway, pods):
        self.gateway, self.pods = gateway, pods

    async def states(self):
        (upstream,) = (await self.gateway.admin("GET", "/upstreams")).json()["upstreams"]
        return [one["state"] for one in upstream["routers"] + upstream["replicas"]]

    async def is_proven(self):
        return await self.states() == ["isolated"] * 3

    async def is_public(self):
        (prefix,) = (await self.gateway.admin("GET", "/prefixes")).json()["prefixes"]
        return [one["state"] for one in prefix["engines"]] == ["public"] * 2

    async def is_pinned_on_second(self):
        (rank,) = (await self.gateway.http.get(self.pods[1] + "/v1/kvfence/status")).json()["ranks"]
        return [one["state"] for one in rank["public"]["prefixes"].values()] == ["pinned"]

    async def resident(self, tenant):
        partition = self.gateway.app.policy.current.directory.find(tenant).partition
        replies = [await self.gateway.http.get(pod + "/v1/kvfence/status") for pod in self.pods]
        return [reply.json()["ranks"][0]["resident_tokens"].get(partition, 0) for reply in replies]

    async def cached(self, tenant, model, messages):
        reply = await self.gateway.post({"model": model, "messages": messages, "max_tokens": 1}, tenant)
        assert reply.status_code == 200, reply.text
        return (reply.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


async def test_a_fleet(start, stack, tmp_path, redis_url):
    pods, engine = [url_of("PLUGIN"), url_of("SECOND")], command_in("KVFENCE_TEST_VLLM_SECOND_COMMAND")
    router_command, port = command_in("KVFENCE_TEST_ROUTER"), free_port()
    http = await stack.enter_async_context(httpx.AsyncClient(timeout=600))
    (second := stack.enter_context(ExitStack())).enter_context(running(engine))
    await asyncio.gather(*(until_up(http, pod) for pod in pods))
    flags = f"--port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} --health-check-interval-secs 2"
    flags += " --policy consistent_hash --cb-failure-threshold 3"
    stack.enter_context(running(f"{router_command} {flags} --worker-urls {' '.join(pods)}"))
    await until_up(http, router := f"http://127.0.0.1:{port}")

    block, model = status()["block_tokens"], (await http.get(pods[0] + "/v1/models")).json()["data"][0]["id"]
    opening = [{"role": "system", "content": new_prompt(2 * block + 8)}]
    (tmp_path / "app.json").write_text(json.dumps({"model": model, "messages": opening}))
    main = {"url": router, "pods": pods, "router": "vllm-router", "canary": {"interval_seconds": 3600}}
    policy = {"public_prefixes": {"app": {"request": str(tmp_path / "app.json")}}}
    settings = {"cache": {"ttl_seconds": 10**8}, "admin_key": ADMIN_KEY, "redis_url": redis_url}
    fleet = Fleet(gateway := await start(policy, main=main, **settings), pods)
    print("proven after", await until(fleet.is_proven), "and public after", await until(fleet.is_public))
    await gateway.ready()

    await a_conversation_stays_on_one_pod(fleet, model, block)
    await the_prefix_is_warm_on_both_and_an_erase_frees_both(fleet, model, block, opening)
    async with under_load(gateway, model, block) as outcomes:
        killed_at = time.monotonic()
        second.close()
        await until(lambda: has_state(fleet, "down"))
        second.enter_context(running(engine))
        await until_up(http, pods[1])
        pinned = await until(fleet.is_pinned_on_second)
        print("pinned after", pinned, "and proven after", pinned + await until(fleet.is_proven))
    print(Counter(outcome for _, outcome in outcomes))
    assert "leaked" not in [outcome for _, outcome in outcomes]
    assert {outcome for began, outcome in outcomes if began > killed_at} == {"served"}

    dropping = FakeRouter(http, [router])
    dropping.drops_salt = True
    main["url"] = await stack.enter_async_context(listening(dropping, ANY_PORT))
    misled = await start(main=main, secret=gateway.settings.secret, **settings)
    await until(lambda: has_problem(misled, "the router drops cache_salt"))
    secret = [{"role": "user", "content": new_prompt(block + 8)}]
    assert [await Fleet(misled, pods).cached(tenant, model, secret) for tenant in "aaabbb"] == [0] * 6


async def has_state(fleet, state):
    return state in await fleet.states()


async def has_problem(gateway, words):
    return words in (await gateway.admin("GET", "/problems")).text


async def a_conversation_stays_on_one_pod(fleet, model, block):
    messages, cached = [{"role": "user", "content": new_prompt(block + 8)}], []
    for turn in range(6):
        cached.append(await fleet.cached("a", model, messages))
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": f"And {turn}?"}]
    assert cached == [0, *[block] * 5]
    assert sorted(map(bool, await fleet.resident("a"))) == [False, True]


async def the_prefix_is_warm_on_both_and_an_erase_frees_both(fleet, model, block, opening):
    while not all(await fleet.resident("b")):
        assert await fleet.cached("b", model, [*opening, {"role": "user", "content": new_prompt(block)}]) == 2 * block
    held = await fleet.resident("b")
    receipt = (await fleet.gateway.admin("DELETE", "/tenants/b/cache")).json()
    assert [(one["url"], one["freed_tokens"], one["zeroed"]) for one in receipt["engines"]] == [
        (pod, tokens, True) for pod, tokens in zip(fleet.pods, held, strict=True)
    ]
    assert await fleet.resident("b") == [0, 0]


@asynccontextmanager
async def under_load(gateway, model, block):
    """Two clients keep sending a new prompt as one tenant, and then as the other. Yields each start and outcome."""
    outcomes = []

    async def client():
        while True:
            prompt = new_prompt(block + 8)
            for name in "ab":
                began = time.monotonic()
                try:
                    answered = await Tenant(gateway.http, gateway.url, model, name).ask(prompt)
                    outcomes.append((began, "leaked" if answered.cached_tokens else "served"))
                except AssertionError as error:
                    outcomes.append((began, str(error)))
                await asyncio.sleep(1)

    async def agent():
        """The router does not retry these routes."""
        for path, field in cycle([("/v1/responses", "input"), ("/v1/messages", "messages")]):
            began, limit = time.monotonic(), "max_output_tokens" if field == "input" else "max_tokens"
            body = {"model": model, field: [{"role": "user", "content": new_prompt(8)}], limit: 1}
            reply = await gateway.post(body, path=path)
            outcomes.append((began, "served" if reply.is_success else f"{path}: {reply.text}"))
            await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(one()) for one in (client, client, agent)]
        await asyncio.sleep(3)
        yield outcomes
        await asyncio.sleep(10)
        for one in clients:
            one.cancel()
