"""The canary beside a connector that ignores the salt, and beside a plugin that fails closed."""

import secrets
import time
from random import Random

import pytest

from kvfence.cli.check.run import results
from kvfence.cli.demo.engine import MODEL
from kvfence.upstream.canary.check import check
from kvfence.upstream.canary.sharing import CanaryFinding
from kvfence.upstream.canary.target import FIRST_API, CanaryTarget
from kvfence.upstream.canary.verdict import Channel, Instrument, State, Verdict
from kvfence.upstream.canary.watch import Sight, look
from kvfence_vllm.label import SaltWatch, new_salt
from tests.plugin.installed import Plugin, replica_of
from tests.support.fleet import Fleet
from tests.support.gateway import ADMIN_KEY, CHAT, base_policy, eventually, merged, sampled, write_policy
from tests.support.upstream import is_marked

IGNORES = "the KV connector LMCacheConnectorV1 ignores the salt"
EMBEDDINGS = "/v1/embeddings"


def in_state(state):
    return lambda replica: replica["state"] == state


async def is_sent_marked(gateway, upstream):
    await gateway.status_of({**sampled(text := secrets.token_hex()), "model": MODEL})
    return is_marked(next(one for one in upstream.received if text.encode() in one.raw))


@pytest.mark.usefixtures("_quick_looks")
async def test_a_connector_that_ignores_the_salt_withdraws_a_shared_proof_until_it_is_gone(start, upstream, redis_url):
    plugin, settings = Plugin(upstream), {"redis_url": redis_url, "secret": secrets.token_hex(32)}
    gateways = [await (await start(main={"canary": True}, admin_key=ADMIN_KEY, **settings)).ready() for _ in range(2)]
    for connectors, state in ([], "isolated"), (["LMCacheConnectorV1"], "unverified"), (["NixlConnector"], "isolated"):
        plugin.rank.connectors = connectors
        for gateway in gateways:
            await replica_of(gateway, lambda replica, s=state: {one["verdict"] for one in replica["canary"]} == {s})
            assert await is_sent_marked(gateway, upstream) == (state == "unverified")
    for gateway in gateways:
        await eventually(lambda one=gateway: IGNORES in [run["reason"] for run in one.new_verdicts()])


async def test_the_withdrawal_waits_for_no_check(start, upstream):
    plugin = Plugin(upstream)
    gateway = await (await start(main={"canary": {"require_verified": True}}, admin_key=ADMIN_KEY)).ready()
    upstream.pages[CHAT] = {"usage": "no check gets past this"}
    plugin.rank.connectors = ["LMCacheConnectorV1"]
    await replica_of(gateway, lambda replica: replica["plugin"]["problems"])
    reply = await gateway.post({**sampled(), "model": MODEL})
    assert (reply.status_code, IGNORES in reply.text) == (503, True)


def test_no_proof_of_another_process_or_of_a_check_under_way_outweighs_the_connector_but_a_leak_does():
    target, now = CanaryTarget("m", FIRST_API, Channel.PREFIX), time.time()
    proof = Verdict(State.UNCACHED, "none was reused", covers=1000)
    target.on_verdict(proof, now, now, 300)
    shared = target.finding
    target.distrust(IGNORES, now + 1)
    assert target.finding.is_newer_than(shared)
    target.on_verdict(proof, now, now + 2, 300)
    assert (target.state, target.verdict.clears(1)) == (State.UNVERIFIED, False)
    target.on_shared(CanaryFinding(proof, now + 3, now + 3, now + 3), now + 3)
    assert (target.state, target.verdict.clears(1)) == (State.UNVERIFIED, False)
    target.on_verdict(Verdict(State.LEAKING, "it was reused"), now + 4, now + 4, 300)
    target.distrust("another connector ignores the salt", now + 5)
    assert target.state is State.LEAKING


@pytest.mark.parametrize(("honours_salt", "finding"), [(True, f"unverified: {IGNORES}"), (False, "leaking: ")])
async def test_check_finds_such_an_engine_unverified_or_leaking(tmp_path, upstream, honours_salt, finding):
    upstream.engine.honours_salt = honours_salt
    Plugin(upstream, connectors=["LMCacheConnectorV1"])
    policy = merged(base_policy(upstream.url), {"upstreams": {"main": {"canary": True}}})
    write_policy(tmp_path / "policy.yaml", policy)
    routes = [one async for one in results(tmp_path) if "\n/v1/" in one.subject]
    assert [one.finding[: len(finding)] for one in routes] == [finding] * 4


@pytest.mark.usefixtures("_quick_looks")
async def test_nothing_that_the_gateway_sends_lacks_a_salt(start, upstream):
    async def chat_that_reports_no_reuse(scope, receive, send):
        def hiding(sent):
            return send(sent | {"body": sent.get("body", b"").replace(b"cached", b"hidden")})

        await plugin(scope, receive, hiding)

    upstream.pages[CHAT] = chat_that_reports_no_reuse
    plugin = Plugin(upstream)
    gateway = await (await start(main={"canary": True}, admin_key=ADMIN_KEY)).ready()
    bodies = {
        EMBEDDINGS: {"input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/v1/score": {"text_1": "a", "text_2": "b"},
    }
    upstream.received.clear()

    async def chats_proof_was_looked_at_from_responses():
        assert not await is_sent_marked(gateway, upstream)
        return sum(one.path == "/v1/responses" for one in upstream.received) > 4

    await eventually(chats_proof_was_looked_at_from_responses)
    for path, body in bodies.items():
        await gateway.status_of({"model": MODEL, **body}, path=path)
    assert [one async for one in results(gateway.settings.policy) if one.level == "fault"] == []
    assert plugin.rank.salts.unsalted_requests == 0


@pytest.mark.usefixtures("_quick_looks")
async def test_a_router_that_starts_to_drop_the_salt_is_a_problem_and_no_leak(start, upstream):
    plugin, gateway = Plugin(upstream), await (await start(main={"canary": True}, admin_key=ADMIN_KEY)).ready()
    upstream.pages["/v1/models"] = {"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 500}]}
    plugin.router_drops_salt = True
    await is_sent_marked(gateway, upstream)
    await eventually(lambda: [run for run in gateway.new_verdicts() if "router drops cache_salt" in run["reason"]])
    replica = await replica_of(gateway, in_state("unverified"))
    assert [problem["kind"] for problem in replica["plugin"]["problems"]] == ["unsalted"]
    assert "leaking" not in [run["verdict"] for run in gateway.audit("canary")]


def failing_closed(**options):
    watch = SaltWatch()
    watch.salt_for(new_salt("0" * 16, 0))
    return Fleet(has_plugin=True, salt_watch=watch, max_model_len=1000, **{"draws": Random(1), **options})


@pytest.mark.parametrize("ranks", [1, 3])
async def test_a_route_is_proven_and_watched_from_another_with_no_unsalted_read(monkeypatch, ranks):
    fleet = failing_closed(stock=True, ranks=ranks)
    proof = await check(caller := fleet.caller(monkeypatch), Channel.PREFIX)
    assert (proof.state, proof.instrument) == (State.ISOLATED, Instrument.OTHER_ROUTE)
    assert (await look(caller, proof, with_stranger=True), fleet.salt_watch.unsalted_requests) == (Sight.HELD, 0)
    fleet.drops_salt_on = CHAT
    assert await look(caller, proof, with_stranger=False) is Sight.LOST


@pytest.mark.parametrize(
    ("route", "channel"), [(CHAT, Channel.PREFIX), (EMBEDDINGS, Channel.PREFIX), (CHAT, Channel.GRAMMAR)]
)
@pytest.mark.parametrize("stock", [True, False])
async def test_a_dropped_salt_clears_nothing_since_the_engine_leaks_after_a_restart(monkeypatch, route, channel, stock):
    fleet = failing_closed(stock=stock, drops_salt_on=route, compile_seconds=0.1)
    verdict = await check(fleet.caller(monkeypatch, route), channel)
    assert (verdict.state, verdict.clears(1), "router drops" in verdict.reason) == (State.UNVERIFIED, False, True)


async def test_a_plugin_that_has_seen_no_salt_hides_no_leak(monkeypatch):
    fleet = Fleet(has_plugin=True, salt_watch=SaltWatch(), salts=False)
    assert (await check(fleet.caller(monkeypatch), Channel.PREFIX)).state is State.LEAKING
