"""A router with its pods named: each pod's own canary, the router's, and pods that come and go."""

import asyncio
import json
import secrets
import socket
from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response

from kvfence.apis.registry import APIS
from kvfence.cache.receipt import unconfirmed_in
from kvfence.cli.check.run import results
from kvfence.cli.demo.engine import MODEL
from kvfence.policy.models import UpstreamPolicy
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream import attempt, engine_replica, heartbeat, polls, replica, replicas, routing
from kvfence.upstream.canary import runner, target
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.router import Pod, router_verdict
from kvfence.upstream.canary.verdict import State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.plugin import monitor as plugin_monitor
from kvfence.upstream.transport import PooledTransport
from kvfence_vllm.label import call_id_of
from tests.plugin.installed import Plugin, console_page
from tests.support.gateway import ADMIN_KEY, ANY_PORT, CHAT, Clock, chat, eventually, sampled
from tests.support.redis import free_port
from tests.support.router import FakeRouter, taking_any_salt
from tests.support.upstream import Upstream, is_marked

LONG = " ".join(f"private{number}" for number in range(80))
SYSTEM = {"role": "system", "content": " ".join(f"rule{number}" for number in range(100))}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(replica, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(replicas, "RESOLVE_PODS_SECONDS", 0.05)
    monkeypatch.setattr(runner, "IN_USE_SECONDS", 0.5)
    monkeypatch.setattr(target, "RETRY_SECONDS", 0.5)
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.2)


@pytest.fixture
async def fleet(stack, start, monkeypatch):
    """Pods have one port on several loopback addresses, and the name pods.test has those in `names`."""
    router = FakeRouter(await stack.enter_async_context(httpx.AsyncClient()))
    url, port, names = await stack.enter_async_context(listening(router, ANY_PORT, grace_seconds=1)), free_port(), []
    resolve, failing = socket.getaddrinfo, set()

    def with_pods(host, *args, **options):
        if host in failing:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        found = [one for name in (names if host == "pods.test" else [host]) for one in resolve(name, *args, **options)]
        return found or resolve("", "no such service")

    async def add(number, plugin=False, validates=True, **options):
        pod, host = Upstream(**options), f"127.0.0.{number}"
        pod.plugin = Plugin(pod) if plugin else None
        if not validates:
            taking_any_salt(pod)
        pod.life = await stack.enter_async_context(AsyncExitStack())
        pod.url = await pod.life.enter_async_context(listening(pod, Address(host, port), grace_seconds=0))
        names[:], router.pods = {*names, host}, sorted({*router.pods, pod.url})
        return pod

    async def serve(policy=None, main=None, **settings):
        main = {"url": url, "pods": f"http://pods.test:{port}", "router": "vllm-router", "canary": True, **(main or {})}
        return await (await start(policy, main=main, admin_key=ADMIN_KEY, **settings)).ready()

    monkeypatch.setattr(socket, "getaddrinfo", with_pods)
    monkeypatch.setattr(
        asyncio.get_running_loop(), "getaddrinfo", lambda *a, **k: asyncio.to_thread(with_pods, *a, **k)
    )
    return SimpleNamespace(url=url, router=router, add=add, serve=serve, names=names, failing=failing)


def with_prefix(folder):
    (prefix := folder / "prefix.json").write_text(json.dumps({"model": MODEL, "messages": [SYSTEM]}))
    return {"public_prefixes": {"rules": {"request": str(prefix)}}}


async def described(gateway):
    return (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]


async def has_pod_down(gateway):
    return "down" in [one["state"] for one in (await described(gateway))["replicas"]]


async def until_states(gateway, router, *pods):
    async def are_so():
        upstream = await described(gateway)
        states = [one["state"] for one in upstream["routers"]], sorted(one["state"] for one in upstream["replicas"])
        return states == ([router], sorted(pods))

    await eventually(are_so)


async def ask(gateway, tenant="a", text=LONG, **fields):
    return await gateway.post(sampled(text, model=MODEL, max_tokens=1, **fields), tenant)


def cached_in(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


async def goes_marked(gateway, fleet):
    text = secrets.token_hex()
    assert (await ask(gateway, text=text)).status_code == 200
    return is_marked(next(one for one in reversed(fleet.router.received) if text.encode() in one.raw))


async def until_marked(gateway, fleet, wanted):
    async def is_so():
        return await goes_marked(gateway, fleet) == wanted

    await eventually(is_so)


async def test_traffic_goes_to_the_router_and_an_erase_and_a_prefix_to_every_pod(fleet, tmp_path):
    pods = [await fleet.add(number, plugin=True) for number in (2, 3, 4)]
    gateway = await fleet.serve(with_prefix(tmp_path))
    await until_states(gateway, "isolated", *["isolated"] * 3)
    assert (await described(gateway))["engine"] == "vllm"
    assert [one["owned_by"] for one in (await gateway.request("GET", "/v1/models")).json()["data"]] == ["vllm"]
    replies = [await ask(gateway, tenant) for tenant in "aaab"]
    assert [cached_in(reply) > 0 for reply in replies] == [False, True, True, False]

    async def is_public_on_all():
        engines = (await gateway.admin("GET", "/prefixes")).json()["prefixes"][0]["engines"]
        return [one["state"] for one in engines] == ["public"] * 3

    await eventually(is_public_on_all)
    await asyncio.sleep(0.1)
    for number in range(12):
        body = {
            "model": MODEL,
            "max_tokens": 1,
            "messages": [SYSTEM, {"role": "user", "content": f"Question {number}"}],
        }
        assert cached_in(await gateway.post(body, "b")) >= 96
    assert len({one.body["cache_salt"] for one in fleet.router.received if b"Question" in one.raw}) == 1

    partition = gateway.app.policy.current.directory.find("a").partition
    for pod in pods:
        pod.plugin.rank.resident[partition] = 32
    receipt = (await gateway.admin("DELETE", "/tenants/a/cache")).json()
    assert sorted((one["url"], one["freed_tokens"]) for one in receipt["engines"]) == [(pod.url, 32) for pod in pods]
    page = await console_page(gateway)
    assert ("Tenants are isolated now" in page, page.count("<summary>Pod"), "<summary>Router" in page) == (
        True,
        3,
        True,
    )


@pytest.mark.parametrize("validates", [False, True], ids=["by reuse", "by a bad salt"])
async def test_a_router_that_begins_to_drop_the_salt_is_caught_and_served_again_once_mended(fleet, validates):
    for number in (2, 3):
        await fleet.add(number, validates=validates)
    gateway = await fleet.serve()
    assert not await goes_marked(gateway, fleet)

    async def gets(status):
        return (await ask(gateway, text=secrets.token_hex())).status_code == status

    fleet.router.drops_salt = True
    await eventually(lambda: gets(503))
    assert "the router drops cache_salt" in (await ask(gateway)).text
    problems = (await gateway.admin("GET", "/problems")).json()
    assert "main's router" in problems["problems"][0]["what"]
    assert problems["summary"]["level"] == "fault"
    assert any("the router drops" in one.finding for one in [one async for one in results(gateway.settings.policy)])
    fleet.router.drops_salt = False
    await eventually(lambda: gets(200))


async def test_with_the_plugin_a_dropped_salt_is_reported_and_requests_go_on_with_a_marker(fleet):
    for number in (2, 3):
        await fleet.add(number, plugin=True)
    fleet.router.drops_salt = True
    gateway = await fleet.serve()
    await until_states(gateway, "unverified", "isolated", "isolated")
    assert await goes_marked(gateway, fleet)
    assert [cached_in(await ask(gateway, tenant)) for tenant in "abab"] == [0] * 4
    assert "the router drops cache_salt" in (await gateway.admin("GET", "/problems")).text


async def test_a_dropped_salt_is_no_longer_a_leak_once_every_plugin_vouches(fleet, monkeypatch):
    monkeypatch.setattr(plugin_monitor, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(engine_replica, "POLL_SECONDS", 0.1)
    pod = await fleet.add(2, plugin=True)
    pod.pages["/v1/kvfence/status"], fleet.router.drops_salt = Response(status_code=503), True
    gateway = await fleet.serve()
    await until_states(gateway, "leaking", "isolated")
    pod.pages.clear()
    await until_states(gateway, "unverified", "isolated")


async def test_no_plugin_contains_a_dropped_salt_that_strangers_are_seen_to_gain_by(fleet):
    await fleet.add(2, plugin=True)
    unnamed = await fleet.add(3)
    fleet.names.remove("127.0.0.3")
    fleet.router.pods, fleet.router.drops_salt = [unnamed.url], True
    await until_states(await fleet.serve(), "leaking", "isolated")


async def test_a_router_that_loses_the_salt_on_the_way_to_one_pod_is_caught(fleet):
    pods = [await fleet.add(number) for number in (2, 3)]
    fleet.router.drops_salt = pods[1].url
    # Taking the pods in turn, it is sure to use that one.
    await until_states(await fleet.serve(main={"router": None}), "leaking", "isolated", "isolated")


@pytest.mark.parametrize("fault", ["key", "tls"])
async def test_a_pod_that_listens_and_cannot_be_checked_is_not_taken_for_one_that_is_away(fleet, fault):
    good, hidden = await fleet.add(2, plugin=True), await fleet.add(3, honours_salt=False)
    hidden.pages["/v1/models"], fleet.router.pods = Response(status_code=401), [good.url]
    gateway = await fleet.serve(main={"pods": [good.url, hidden.url.replace("http", "https", fault == "tls")]})
    assert await goes_marked(gateway, fleet)
    tokens = await gateway.post({"model": MODEL, "prompt": list(range(99))}, path="/v1/completions")
    assert tokens.json()["error"]["code"] == "upstream_unverified"


async def test_dns_that_fails_hides_no_pod_at_the_start_or_after_a_reload(fleet):
    good, leaky = await fleet.add(2), await fleet.add(3, honours_salt=False)
    fleet.names[:], fleet.router.pods = ["127.0.0.3"], [good.url]
    fleet.failing.add("pods.test")
    gateway = await fleet.serve(main={"pods": [good.url, leaky.url.replace("127.0.0.3", "pods.test")]})
    assert await goes_marked(gateway, fleet)
    assert "DNS does not answer" in (await gateway.admin("GET", "/problems")).text
    assert "pods.test" in unconfirmed_in((await gateway.admin("DELETE", "/tenants/a/cache")).json())[0]

    fleet.failing.clear()
    await until_states(gateway, "isolated", "isolated", "leaking")
    fleet.failing.add("pods.test")
    await gateway.reload(tenants={"c": {}})
    await asyncio.sleep(0.2)
    assert (await ask(gateway)).json()["error"]["code"] == "upstream_leaking"


async def test_no_plugin_vouches_for_a_pod_once_a_stranger_has_had_a_hit(fleet, monkeypatch):
    monkeypatch.setattr(target, "LOOK_SECONDS", 0.2)
    pod = await fleet.add(2, plugin=True)
    gateway = await fleet.serve()
    await until_marked(gateway, fleet, False)

    async def never_ends(*args):
        await asyncio.Event().wait()

    monkeypatch.setattr(runner, "check", never_ends)
    monkeypatch.setattr(runner, "FIRST_VERDICT_SECONDS", 0.1)
    pod.plugin._engine.honours_salt = False
    await until_marked(gateway, fleet, True)


async def test_a_repeat_that_is_refused_is_not_billed(fleet):
    pod = await fleet.add(2)
    gateway = await fleet.serve(main={"canary": {"require_verified": True}, "timeouts": {"connect_seconds": 60}})
    usual = fleet.router._reply

    async def reply(request):
        if LONG.encode() not in await request.body():
            return await usual(request)
        await pod.life.aclose()
        await eventually(lambda: has_pod_down(gateway))
        await asyncio.sleep(0.1)
        return Response(status_code=502)

    fleet.router._reply = reply
    record = await gateway.record_of(await ask(gateway))
    assert (record["error"], record.get("prompt_tokens")) == ("upstream_unverified", None)


async def test_a_pod_counts_only_for_the_models_that_it_lists(fleet):
    ours, other, unserved = [await fleet.add(number) for number in (2, 3, 4)]
    other.engine.model, unserved.engine.model, fleet.router.pods = "other", "unserved", [ours.url]
    gateway = await fleet.serve(main={"models": [MODEL, "other"]})
    assert {one["id"] for one in (await gateway.request("GET", "/v1/models")).json()["data"]} == {MODEL, "other"}
    await other.life.aclose()

    await eventually(lambda: has_pod_down(gateway))
    await asyncio.sleep(0.1)
    assert not await goes_marked(gateway, fleet)
    assert (await gateway.post({"model": "other", "prompt": [1, 2]}, path="/v1/completions")).status_code == 503


async def test_a_router_that_used_a_pod_before_dns_had_it_is_soon_proven(fleet):
    await fleet.add(2)
    late = await fleet.add(3)
    fleet.names.remove("127.0.0.3")
    fleet.router.pods = [late.url]
    gateway = await fleet.serve()
    await until_states(gateway, "unverified", "isolated")
    fleet.names.append("127.0.0.3")
    await until_states(gateway, "isolated", "isolated", "isolated")


async def test_pods_that_are_not_the_routers_prove_nothing_even_after_a_reload(fleet):
    unused, used = await fleet.add(2), await fleet.add(3)
    fleet.router.pods = [used.url]
    gateway = await fleet.serve(main={"pods": used.url})
    await until_states(gateway, "isolated", "isolated")
    await gateway.reload(upstreams={"main": {"pods": unused.url}})
    await until_states(gateway, "unverified", "isolated")
    assert await goes_marked(gateway, fleet)


async def test_without_the_plugin_a_pod_that_is_away_or_unproven_gets_everyone_a_marker(fleet):
    await fleet.add(2)
    second = await fleet.add(3)
    gateway = await fleet.serve()
    await until_marked(gateway, fleet, False)
    await second.life.aclose()
    await until_marked(gateway, fleet, True)

    # The router uses the replacement at once, and that ignores the salt.
    leaky = await fleet.add(3, honours_salt=False)
    fleet.router.pods = [leaky.url]
    replies = [await ask(gateway, tenant) for tenant in "abab"]
    assert all(reply.status_code == 503 or cached_in(reply) == 0 for reply in replies[:2])
    await eventually(lambda: any(one["verdict"] == "leaking" for one in gateway.new_verdicts()))
    await asyncio.sleep(0.1)
    assert (await ask(gateway)).json()["error"]["code"] == "upstream_leaking"

    fleet.names.remove("127.0.0.3")
    fleet.router.pods = [leaky.url.replace("0.3", "0.2")]
    await until_states(gateway, "isolated", "isolated")
    await asyncio.sleep(0.1)
    await until_marked(gateway, fleet, False)


async def test_with_the_plugin_pods_come_and_go_and_nobody_loses_their_prefixes(fleet):
    await fleet.add(2, plugin=True)
    second = await fleet.add(3, plugin=True)
    gateway = await fleet.serve()
    await until_states(gateway, "isolated", "isolated", "isolated")
    await second.life.aclose()
    fleet.names.append("127.0.0.4")
    await until_states(gateway, "isolated", "isolated", "down", "down")
    await asyncio.sleep(0.1)
    assert not await goes_marked(gateway, fleet)

    new = await fleet.add(4, plugin=True)
    answering = asyncio.Event()

    async def slow_for_the_canary(scope, receive, send):
        await answering.wait()
        await new.engine(scope, receive, send)

    for route in (CHAT, "/v1/completions", "/v1/responses", "/v1/messages"):
        new.pages[route] = slow_for_the_canary
    fleet.router.pods.remove(new.url)

    async def is_vouched_for():
        return "Its plugin vouches" in json.dumps(await described(gateway))

    await eventually(is_vouched_for)
    await asyncio.sleep(0.1)
    assert not await goes_marked(gateway, fleet)
    answering.set()
    await until_states(gateway, "isolated", "isolated", "isolated", "down")


async def test_a_new_pod_that_nothing_vouches_for_keeps_a_prefix_closed_until_its_proof(fleet, tmp_path):
    await fleet.add(2, plugin=True)
    gateway = await fleet.serve(with_prefix(tmp_path))

    async def opens_prefix(wanted):
        text = secrets.token_hex()
        await gateway.post({"model": MODEL, "max_tokens": 1, "messages": [SYSTEM, {"role": "user", "content": text}]})
        sent = next(one for one in reversed(fleet.router.received) if text.encode() in one.raw)
        return not is_marked(sent) and bool(call_id_of(sent.body["cache_salt"])) == wanted

    await eventually(lambda: opens_prefix(True))
    new, answering = await fleet.add(3, plugin=True), asyncio.Event()
    new.plugin.rank.unfenced["unsalted requests"] = "Upgrade the plugin."
    fleet.router.pods.remove(new.url)

    async def held(scope, receive, send):
        await answering.wait()
        await new.engine(scope, receive, send)

    new.pages[CHAT] = lambda received: held if call_id_of(received.body.get("cache_salt")) else new.engine
    await until_states(gateway, "isolated", "isolated", "isolated")
    await eventually(lambda: opens_prefix(False))
    answering.set()
    await eventually(lambda: opens_prefix(True))


@pytest.mark.parametrize(
    ("failures", "status", "sent"),
    [([502] * 3, 200, 4), ([502] * 4, 502, 4), ([500], 502, 1), (["late"], 502, 1)],
)
async def test_only_a_routers_prompt_502_is_repeated_and_only_three_times(
    start, upstream, monkeypatch, failures, status, sent
):
    async def late(scope, receive, send):
        clock.skipped += patience
        await Response(status_code=502)(scope, receive, send)

    patience, clock = 60, Clock()
    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=clock))
    gateway = await start(main={"pods": upstream.url, "timeouts": {"connect_seconds": patience}})
    upstream.will(*(late if one == "late" else Response(status_code=one) for one in failures))
    reply = await ask(gateway)
    assert (reply.status_code, len(upstream.received)) == (status, sent)
    assert len({one.raw for one in upstream.received}) == 1
    assert LONG in upstream.last["messages"][0]["content"]


async def test_a_schema_is_compiled_on_every_pod_and_an_unknown_model_starts_no_canary(fleet):
    pods = [await fleet.add(number) for number in (2, 3)]
    gateway = await fleet.serve()
    schema = {"type": "json_schema", "json_schema": {"name": "mine", "schema": {"type": "object"}}}
    assert (await ask(gateway, response_format=schema)).status_code == 200
    assert sorted(sum(b'"mine"' in one.raw for one in pod.received) for pod in pods) == [1, 2]
    assert (await gateway.post(chat(model="no-such-model"))).status_code == 404
    assert sum(b"no-such-model" in one.raw for pod in pods for one in pod.received) == 0


async def test_further_gateways_add_no_check_and_no_poll(fleet, redis_url, monkeypatch):
    for module in (heartbeat, replica):
        monkeypatch.setattr(module, "BEAT_SECONDS", 0.5)
    # After a stall the shared answer would be too old for all, and each gateway would ask for itself.
    monkeypatch.setattr(polls, "_OLDEST", 100)
    pods = [await fleet.add(number, plugin=True) for number in (2, 3)]
    shared = {"redis_url": redis_url, "secret": secrets.token_hex(32)}
    await until_states(await fleet.serve(**shared), "isolated", "isolated", "isolated")
    canaries = [one for pod in pods for one in pod.received]
    for _ in range(3):
        await until_states(await fleet.serve(**shared), "isolated", "isolated", "isolated")
    assert len([one for pod in pods for one in pod.received]) < 1.2 * len(canaries)

    beats, beat = [], heartbeat.model_names_at
    monkeypatch.setattr(heartbeat, "model_names_at", lambda *asked: beats.append(asked[2]) or beat(*asked))
    pods[0].polled.clear()
    await eventually(lambda: beats.count(pods[0].url) >= 16)
    assert sum(one.path == "/v1/models" for one in pods[0].polled) <= 10


@pytest.mark.parametrize(
    ("router", "affinity", "fairness"),
    [
        ("llm-d", "x-session-id", "x-llm-d-inference-fairness-id"),
        ("vllm-router", "x-session-id", None),
        ("smg", "x-smg-routing-key", "x-smg-tenant-id"),
        ("aibrix", "x-aibrix-session-key", None),
    ],
)
async def test_routing_headers_follow_the_conversation_and_the_tenant_and_no_client(
    start, upstream, router, affinity, fairness
):
    gateway = await start(main={"router": router})
    forged = dict.fromkeys([affinity, fairness or "x-user-id", "routing-strategy", "x-smg-target-worker"], "mine")
    later = [*chat("One")["messages"], {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
    for body, tenant in [(chat("One"), "a"), (chat(messages=later), "a"), (chat("Two"), "a"), (chat("One"), "b")]:
        await gateway.post(body, tenant, headers=forged)
    sent = [one.headers for one in upstream.received]
    assert [one[affinity] == sent[0][affinity] for one in sent] == [True, True, False, False]
    assert not fairness or [one[fairness] == sent[0][fairness] for one in sent] == [True, True, True, False]
    assert "mine" not in [value for one in sent for value in one.values()]
    assert sent[0].get("routing-strategy") == ("session-affinity" if router == "aibrix" else None)

    await (await start(main={"router": router})).post(chat("One"))
    assert all(upstream.received[-1].headers[name] != sent[0][name] for name in filter(None, (affinity, fairness)))


@pytest.mark.parametrize(
    ("validates", "drops", "state"),
    [(True, False, State.ISOLATED), (True, True, State.LEAKING), (False, False, State.UNVERIFIED)],
)
async def test_where_no_cached_tokens_are_reported_only_a_pods_refusal_proves_the_router(
    fleet, stack, validates, drops, state
):
    pod = await fleet.add(2, validates=validates, reports_cached_tokens=False)
    fleet.router.drops_salt = drops
    stack.push_async_callback((client := UpstreamClient(PooledTransport())).close)
    upstream = routing.Upstream("main", UpstreamPolicy(url=fleet.url, engine="vllm"), None, None)
    caller = CanaryClient(client, upstream, fleet.url, APIS[CHAT], MODEL)
    assert (await router_verdict(caller, [Pod(pod.url)])).state is state
