import asyncio
import itertools
import random

import pytest

from kvfence.cli.demo.engine import MODEL, SimulatedEngine
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.telemetry import alerts
from kvfence.upstream.canary import monitor, runner, target
from tests.support.clocked import ClockedEngine
from tests.support.gateway import CHAT, chat, eventually
from tests.support.redis import free_port
from tests.support.upstream import JSONResponse, completion, held_answer, is_marked

OFTEN = {"canary": {"interval_seconds": 0.05}}
TENANTS_OWN = chat("from a tenant", model=MODEL, temperature=1)


def verdicts(gateway, route=CHAT):
    return [run["verdict"] for run in gateway.new_verdicts() if (run["route"], run["channel"]) == (route, "prefix")]


def tenant_requests(upstream):
    return [sent for sent in upstream.received if b"from a tenant" in sent.raw]


def short_context(upstream, model=MODEL):
    """Ruling reuse out then takes no long prompts."""
    upstream.pages["/v1/models"] = {"data": [{"id": model, "owned_by": "vllm", "max_model_len": 400}]}


def only_chat(upstream):
    """Checks go one at a time, so each further route would hold up the one that the test waits for."""
    upstream.pages |= dict.fromkeys(["/v1/completions", "/v1/responses", "/v1/messages"], JSONResponse({}, 404))


def round_robin(*pods):
    turns = itertools.cycle(pods)

    async def balancer(scope, receive, send):
        await next(turns)(scope, receive, send)

    return balancer


async def test_an_engine_that_honours_the_salt_is_isolated_at_a_small_cost(start, upstream, monkeypatch):
    monkeypatch.setattr(target, "LOOK_SECONDS", 1000)
    gateway = await start(main={"canary": {"require_verified": True}})
    assert (await gateway.post(TENANTS_OWN)).status_code == 200
    assert await eventually(lambda: verdicts(gateway)) == ["isolated"]
    (own,) = [sent.body["cache_salt"] for sent in tenant_requests(upstream)]
    canary = [sent.body["cache_salt"] for sent in upstream.received if sent.path == CHAT and len(sent.raw) > 600]
    assert (len(canary), len(set(canary)), own in canary) == (29, 5, False)


async def test_no_request_reaches_an_engine_that_ignores_the_salt(start, upstream, new_upstream, monkeypatch):
    monkeypatch.setattr(alerts, "GATHER_SECONDS", 0.02)
    upstream.engine.honours_salt, hook = False, await new_upstream()
    gateway = await start({"alerts": {"webhook_url": hook.url}}, main={"canary": True})
    for path, body in [
        ("/v1/chat/completions", TENANTS_OWN),
        ("/v1/completions", {"model": "unlisted", "prompt": "from a tenant"}),
        ("/v1/embeddings", {"model": MODEL, "input": "from a tenant"}),
    ]:
        reply = await gateway.post(body, path=path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "upstream_leaking")
    assert tenant_requests(upstream) == []
    await eventually(lambda: hook.received)
    assert (hook.last["kind"], hook.last["subject"]) == ("leak", "main")


async def test_a_leak_that_starts_later_is_cleared_only_by_proof(start, upstream):
    gateway = await start(main=OFTEN)
    assert (await gateway.post(TENANTS_OWN)).status_code == 200
    upstream.engine.honours_salt = False
    await eventually(lambda: "leaking" in verdicts(gateway))
    upstream.engine.reports_cached_tokens, seen = False, len(upstream.received)
    await gateway.reload(upstreams={"main": {"revision": "2"}})
    await eventually(lambda: len(upstream.received) > seen + 50)
    assert (await gateway.post(TENANTS_OWN)).status_code == 503
    assert len(tenant_requests(upstream)) == 1
    upstream.engine.honours_salt = upstream.engine.reports_cached_tokens = True
    await eventually(lambda: verdicts(gateway)[-1] == "isolated")
    assert (await gateway.post(TENANTS_OWN)).status_code == 200


@pytest.mark.parametrize(("required", "status"), [(False, 200), (True, 503)])
async def test_an_engine_that_shows_no_reuse_is_unverified_with_the_flag_named(
    start, upstream, monkeypatch, required, status
):
    upstream.engine = ClockedEngine(monkeypatch, caches=False)
    short_context(upstream)
    gateway = await start(main={"canary": {"require_verified": required}})
    assert (await gateway.post(TENANTS_OWN)).status_code == status
    event, *_ = await eventually(lambda: gateway.new_verdicts())
    assert event["verdict"] == "unverified"
    assert "--enable-prompt-tokens-details" in event["reason"]
    assert [(is_marked(sent), "cache_salt" in sent.body) for sent in tenant_requests(upstream)] == [(True, True)] * (
        not required
    )


@pytest.mark.parametrize(
    ("honoured", "verdict"),
    [
        ([False] * 3, "leaking"),
        ([True] * 3, "isolated"),
        *[([pod != leaky for pod in range(pods)], "leaking") for pods in (2, 3, 4) for leaky in range(pods)],
        *[([pod != leaky for pod in range(16)], "leaking") for leaky in (0, 9, 15)],
        ([False] * 6, "leaking"),
        ([True] * 16, "isolated"),
        ([True] * 33, "unverified"),
    ],
)
async def test_pods_behind_one_url(start, upstream, honoured, verdict):
    short_context(upstream)
    upstream.pages[CHAT] = round_robin(*[SimulatedEngine(honours_salt=honours) for honours in honoured])
    gateway = await start(main={"canary": True})
    assert await eventually(lambda: verdicts(gateway)) == [verdict]


async def test_a_cached_template_header_is_not_reuse(start, upstream):
    def with_header(sent):
        usage = {"prompt_tokens": 2000 + len(sent.raw.split()), "prompt_tokens_details": {"cached_tokens": 2000}}
        return completion(usage=usage)

    upstream.pages[CHAT] = lambda sent: with_header(sent)
    upstream.pages["/v1/responses"] = JSONResponse({}, 404)
    gateway = await start(main={"canary": True, "models": [MODEL]})
    assert await eventually(lambda: verdicts(gateway)) == ["unverified"]


async def test_a_marker_is_proven_too(start, upstream):
    upstream.engine.honours_salt = False
    gateway = await start(main={"canary": True, "engine": "generic"})
    assert await eventually(lambda: verdicts(gateway)) == ["isolated"]


async def test_an_engine_that_starts_later_is_checked_before_it_is_used(start, upstream):
    upstream.engine.honours_salt = False
    address = Address("127.0.0.1", free_port())
    gateway = await start(main={"canary": True, "url": f"http://{address}"})
    assert (await gateway.post(TENANTS_OWN)).status_code == 502
    async with listening(upstream, address):
        assert (await gateway.post(TENANTS_OWN)).status_code == 503
    assert tenant_requests(upstream) == []


async def test_the_wait_for_a_first_verdict_is_bounded(start, upstream, monkeypatch):
    monkeypatch.setattr(runner, "FIRST_VERDICT_SECONDS", 0.05)
    upstream.will(upstream.engine, held := held_answer())
    gateway = await start(main={"canary": True})
    await held.reached.wait()
    assert (await gateway.post(TENANTS_OWN)).status_code == 200
    assert is_marked(upstream.received[-1])


async def test_made_up_model_names_order_only_so_many_canaries(start, upstream, monkeypatch):
    monkeypatch.setattr(monitor, "MAX_UNLISTED", 2)
    gateway = await start(main={"canary": True})
    await gateway.ready()
    replies = await asyncio.gather(*[gateway.post(chat(model=f"made-up-{n}")) for n in range(10)])
    assert {reply.status_code for reply in replies} == {200}
    checked = {sent.body["model"] for sent in upstream.received if b"Hello?" not in sent.raw}
    assert len(checked - {MODEL}) == 2


async def test_a_paid_api_gets_no_canary_unless_asked(start, upstream, new_upstream):
    paid = await new_upstream()
    gateway = await start({"upstreams": {"paid": {"url": paid.url, "engine": "openai", "models": ["gpt"]}}})
    await gateway.post(chat(model="gpt"))
    assert (len(paid.received), paid.polled) == (1, [])


async def test_a_leak_on_one_route_puts_the_others_to_proof_again(start, upstream):
    gateway = await (await start(main={"canary": True})).ready()
    assert (await gateway.post(TENANTS_OWN)).status_code == 200
    upstream.engine.honours_salt = False
    assert (await gateway.post({"model": "another", "prompt": "x"}, path="/v1/completions")).status_code == 503
    assert (await gateway.post(TENANTS_OWN)).status_code == 503


async def test_an_engine_that_leaks_on_one_route_is_not_served_unproven_on_another(start, upstream):
    upstream.engine.honours_salt = False
    gateway = await start(main={"canary": True})
    await eventually(lambda: verdicts(gateway) == ["leaking"])
    upstream.engine.reports_cached_tokens = False
    reply = await gateway.post({"model": "another", "prompt": "from a tenant"}, path="/v1/completions")
    (run,) = await eventually(lambda: [run for run in gateway.new_verdicts() if run["model"] == "another"])
    assert run["verdict"] == "unverified"
    assert (reply.status_code, tenant_requests(upstream)) == (503, [])


@pytest.mark.usefixtures("_quick", "_no_noise")
async def test_a_leaking_model_that_has_been_replaced_blocks_nothing_else(start, upstream):
    only_chat(upstream)
    upstream.engine.honours_salt = False
    gateway = await start(main={"canary": True})
    await eventually(lambda: verdicts(gateway))
    upstream.engine = SimulatedEngine()
    upstream.engine.model = "new"
    short_context(upstream, "new")

    async def embeds():
        return (await gateway.post({"model": "new", "input": "x"}, path="/v1/embeddings")).is_success

    upstream.engine.reports_cached_tokens = False
    await eventually(embeds)


@pytest.mark.parametrize(("honours_salt", "verdict"), [(True, "isolated"), (False, "leaking")])
async def test_sixteen_pods_that_are_chosen_at_random(start, upstream, honours_salt, verdict):
    pods, draws = [SimulatedEngine(honours_salt=honours_salt) for _ in range(16)], random.Random(1)
    upstream.pages[CHAT] = lambda sent: draws.choice(pods)
    gateway = await start(main={"canary": True})
    assert await eventually(lambda: verdicts(gateway)) == [verdict]


async def test_a_first_check_that_is_turned_away_proves_nothing_until_it_is_made_again(start, upstream, monkeypatch):
    monkeypatch.setattr(target, "RETRY_SECONDS", 0.05)
    busy = JSONResponse({}, 429)
    upstream.pages[CHAT] = lambda sent: upstream.engine if b"from a tenant" in sent.raw else busy
    gateway = await start(main={"canary": True})
    await gateway.post(TENANTS_OWN)
    del upstream.pages[CHAT]
    await eventually(lambda: verdicts(gateway) == ["unverified", "isolated"])
    await gateway.post(TENANTS_OWN)
    assert list(map(is_marked, tenant_requests(upstream))) == [True, False]


@pytest.mark.usefixtures("_no_noise")
async def test_losing_the_proof_raises_an_alert(start, upstream, new_upstream, monkeypatch):
    monkeypatch.setattr(alerts, "GATHER_SECONDS", 0.02)
    hook = await new_upstream()
    short_context(upstream)
    only_chat(upstream)
    gateway = await start({"alerts": {"webhook_url": hook.url}}, main=OFTEN)
    await eventually(lambda: verdicts(gateway) == ["isolated"])
    upstream.engine.reports_cached_tokens = False
    await eventually(lambda: hook.received)
    assert (hook.last["kind"], hook.last["subject"]) == ("unproven", "main")
