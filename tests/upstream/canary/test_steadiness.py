"""Only evidence withdraws a proof, and a proof that is in use is watched."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from kvfence.cli.demo.engine import MODEL, SimulatedEngine
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream import heartbeat
from kvfence.upstream.canary import target
from kvfence.upstream.canary.target import FIRST_API, REPEATS, CanaryTarget
from kvfence.upstream.canary.verdict import Channel, Instrument, State, Verdict
from tests.support.gateway import ADMIN_KEY, CHAT, HIT, chat, eventually
from tests.support.redis import free_port
from tests.support.upstream import JSONResponse, held_answer, is_marked

ON = {"canary": True}
TENANTS_OWN = chat("from a tenant", model=MODEL, temperature=1)


def from_tenants(upstream):
    return [sent for sent in upstream.received if b"from a tenant" in sent.raw]


async def status_becomes(gateway, status):
    async def has_it():
        return (await gateway.post(TENANTS_OWN)).status_code == status

    await eventually(has_it)


async def problems_become(gateway, words):
    async def are_shown():
        found = (await gateway.admin("GET", "/problems")).json()["problems"]
        return any(words in problem["what"] for problem in found) if words else not found

    await eventually(are_shown)


@pytest.fixture
async def restartable(upstream):
    """An address for the upstream, and a function that stops it or starts it there."""
    address = Address("127.0.0.1", free_port())
    async with AsyncExitStack() as running:

        async def run(engine):
            await running.aclose()
            if engine:
                upstream.engine = engine
                await running.enter_async_context(listening(upstream, address, grace_seconds=0.1))

        yield f"http://{address}", run


@pytest.mark.parametrize("status", [429, 500, 503, 504])
async def test_an_engine_that_sheds_a_tenth_of_its_calls_keeps_its_proofs(start, upstream, monkeypatch, status):
    monkeypatch.setattr(target, "LOOK_SECONDS", 1000)
    engine, draws, shed = upstream.engine, random.Random(1), JSONResponse({}, status)
    upstream.engine = lambda sent: shed if draws.random() < 0.1 else engine
    gateway = await (await start(main=ON)).ready()
    before = len(upstream.received)
    for number in range(100):
        reply = await gateway.post(TENANTS_OWN, "ab"[number % 2])
    await gateway.record_of(reply)
    assert [is_marked(sent) for sent in from_tenants(upstream)] == [False] * 100
    assert len(upstream.received) - before == 100
    assert {run["verdict"] for run in gateway.audit("canary") if run["channel"] == "prefix"} == {"isolated"}


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("silent_seconds", [0, 1000])
async def test_a_spell_of_errors_costs_no_proof(start, upstream, monkeypatch, silent_seconds):
    monkeypatch.setattr(heartbeat, "SILENT_SECONDS", silent_seconds)
    gateway, engine = await (await start(main=ON, admin_key=ADMIN_KEY)).ready(), upstream.engine
    upstream.engine = JSONResponse({}, 503)
    await problems_become(gateway, "is down")
    upstream.engine = engine
    await problems_become(gateway, None)
    assert (await gateway.record_of(await gateway.post(TENANTS_OWN)))["status"] == 200
    assert not is_marked(from_tenants(upstream)[-1])
    assert {run["verdict"] for run in gateway.new_verdicts() if run["channel"] == "prefix"} == {"isolated"}


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("status", [429, 500])
async def test_a_list_of_models_that_is_shed_costs_no_proof(start, upstream, status):
    gateway = await (await start(main=ON)).ready()
    upstream.pages["/v1/models"], sent, asked = JSONResponse({}, status), len(upstream.received), len(upstream.polled)
    await eventually(lambda: len(upstream.polled) > asked + 10)
    del upstream.pages["/v1/models"]
    await eventually(lambda: len(upstream.polled) > asked + 20)
    assert (len(upstream.received), len(gateway.app._reports.upstreams()[0]["replicas"][0]["canary"])) == (sent, 5)


def test_an_erratic_check_is_repeated_before_it_withdraws_a_proof():
    proof, erratic = Verdict(State.ISOLATED, ""), Verdict(State.UNVERIFIED, "", is_weak=True)
    target, states = CanaryTarget("m", FIRST_API, Channel.PREFIX), []
    for now, verdict in enumerate([proof, *[erratic] * (REPEATS - 1), proof, *[erratic] * REPEATS], 1):
        target.on_verdict(verdict, now, now, 300)
        states.append(target.state)
        assert target.needs_check(now + 10, 300) == (verdict is erratic)
    assert states == [State.ISOLATED] * 2 * REPEATS + [State.UNVERIFIED]


def test_a_proof_that_the_clock_withdrew_is_soon_checked_again():
    target = CanaryTarget("m", FIRST_API, Channel.PREFIX)
    for now, state in enumerate([State.ISOLATED, State.UNVERIFIED], 1):
        target.on_verdict(Verdict(state, "", instrument=Instrument.CLOCK), now, now, 300)
        assert (target.state, target.needs_check(now + 10, 300)) == (state, state is State.UNVERIFIED)


@pytest.mark.usefixtures("_quick")
async def test_an_engine_that_stops_salting_is_caught_between_checks_and_served_once_it_is_mended(start, upstream):
    gateway = await (await start(main=ON)).ready()
    upstream.engine.honours_salt = False
    await status_becomes(gateway, 503)
    upstream.engine = SimulatedEngine()
    await status_becomes(gateway, 200)


@pytest.mark.usefixtures("_quick")
async def test_a_connector_that_starts_to_ignore_the_salt_is_caught_though_the_owner_still_hits(start, upstream):
    gateway, prefill = await (await start(main=ON)).ready(), upstream.engine.prefill

    async def also_from_the_connector(prompt, salt):
        return max(await prefill(prompt, salt), await prefill(prompt, None))

    upstream.engine.prefill = also_from_the_connector
    await status_becomes(gateway, 503)


@pytest.mark.usefixtures("_quick")
async def test_an_engine_that_nobody_uses_is_only_asked_for_its_models(start, upstream):
    await (await start(main=ON)).ready()
    sent, asked = len(upstream.received), len(upstream.polled)
    await eventually(lambda: len(upstream.polled) > asked + 20)
    assert len(upstream.received) == sent


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize(("honours_salt", "status", "sent"), [(True, 200, [False]), (False, 503, [])])
async def test_a_restarted_engine_is_checked_before_it_is_used(
    start, upstream, restartable, honours_salt, status, sent
):
    url, run = restartable
    await run(SimulatedEngine())
    gateway = await (await start(main={**ON, "url": url}, admin_key=ADMIN_KEY)).ready()
    await run(None)
    await problems_become(gateway, "is down")
    await run(SimulatedEngine(honours_salt=honours_salt))
    assert (await gateway.post(TENANTS_OWN)).status_code == status
    assert list(map(is_marked, from_tenants(upstream))) == sent


@pytest.mark.usefixtures("_quick")
async def test_a_restart_behind_a_proxy_shows_by_its_silence(start, upstream, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENT_SECONDS", 0)
    gateway = await (await start(main=ON, admin_key=ADMIN_KEY)).ready()
    upstream.engine = JSONResponse({}, 502)
    await problems_become(gateway, "is down")
    upstream.engine = SimulatedEngine(honours_salt=False)
    await status_becomes(gateway, 503)
    assert all(map(is_marked, from_tenants(upstream)))


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("main", [{"canary": False}, {"dedicated_to": "a"}], ids=str)
async def test_an_outage_shows_with_no_canary_and_no_traffic(start, restartable, main):
    url, run = restartable
    await run(SimulatedEngine())
    policy = {"upstreams": {"own": {"url": url, **main}}}
    gateway = await (await start(policy, admin_key=ADMIN_KEY)).ready()
    await problems_become(gateway, None)
    await run(None)
    await problems_become(gateway, f"own at {url} is down")
    await run(SimulatedEngine())
    await problems_become(gateway, None)


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("canary", [True, False])
async def test_an_engine_that_lists_its_models_and_fails_every_request_is_a_problem(start, upstream, canary):
    gateway = await (await start(main={"canary": canary}, admin_key=ADMIN_KEY)).ready()
    upstream.pages[CHAT] = JSONResponse({}, 500)
    for _ in range(heartbeat.FAILED_REQUESTS):
        await gateway.post(TENANTS_OWN)
    await problems_become(gateway, "fails every request")
    del upstream.pages[CHAT]
    await gateway.post(TENANTS_OWN)
    await problems_become(gateway, None)


async def test_a_route_that_the_engine_lacks_is_no_problem(start, upstream):
    upstream.pages |= {"/v1/messages": JSONResponse({}, 404), "/v1/responses": JSONResponse({}, 501)}
    gateway = await (await start(main=ON, admin_key=ADMIN_KEY)).ready()
    assert (await gateway.admin("GET", "/problems")).json()["problems"] == []


async def test_a_process_is_ready_once_no_first_request_would_wait_or_the_engine_is_down(start, upstream, restartable):
    upstream.pages["/v1/messages"] = held = held_answer()
    gateway = await start(main=ON)
    await held.reached.wait()
    assert [(await gateway.http.get(path)).status_code for path in ("/readyz", "/healthz")] == [503, 200]
    del upstream.pages["/v1/messages"]
    held.release.set()
    await gateway.ready()
    await (await start(main={**ON, "url": restartable[0]})).ready()


@pytest.mark.parametrize("pinned", [None, "Be brief."])
async def test_a_hit_does_not_wait_for_an_engine_that_is_silent(start, upstream, redis_url, pinned):
    shared = {"main": ON, "sanitize": {"system_prompt": pinned}, "redis_url": redis_url, "secret": f"{pinned} " * 9}
    await (await start(**shared)).status_of(chat(model=MODEL))
    upstream.engine = held = held_answer()
    restarted = await start(**shared)
    assert await restarted.status_of(chat(model=MODEL)) == HIT
    miss = asyncio.create_task(restarted.post(chat("new", model=MODEL)))
    assert await restarted.status_of(chat(model=MODEL)) == HIT
    # Every call to the engine is still open, so no wait for one has run out.
    assert (held.hung_up.is_set(), miss.done()) == (False, False)
    miss.cancel()


@pytest.mark.usefixtures("_quick")
@pytest.mark.parametrize("status", [400, 404])
async def test_a_refusal_in_passing_does_not_end_the_watch(start, upstream, status):
    gateway = await (await start(main=ON)).ready()
    for honours_salt, outcome in ((False, 503), (True, 200)):
        upstream.pages[CHAT], before = JSONResponse({}, status), len(upstream.received)

        async def has_met_it(before=before):
            await gateway.post(TENANTS_OWN)
            return any(sent.path == CHAT and b"a tenant" not in sent.raw for sent in upstream.received[before:])

        await eventually(has_met_it)
        upstream.engine.honours_salt = honours_salt
        del upstream.pages[CHAT]
        await status_becomes(gateway, outcome)


@pytest.mark.parametrize(("was_restarted", "state"), [(True, State.UNVERIFIED), (False, State.LEAKING)])
def test_a_leak_ends_with_a_restart_after_which_nothing_is_reused(was_restarted, state):
    target = CanaryTarget("m", FIRST_API, Channel.PREFIX)
    target.on_verdict(Verdict(State.LEAKING, ""), 1, 1, 300)
    if was_restarted:
        target.doubt(2)
    target.on_verdict(Verdict(State.UNVERIFIED, "", is_weak=True, grown_at=3), 3, 3, 300)
    assert (target.state, target.needs_check(100, 300)) == (state, False)


async def test_one_tenants_failures_move_no_other_tenant(start, upstream, new_upstream):
    pair = upstream, await new_upstream()
    gateway = await start(main={"url": [one.url for one in pair]}, cache={"ttl_seconds": 10**8})
    await gateway.post(TENANTS_OWN, "b")
    (home,) = [one for one in pair if from_tenants(one)]
    home.pages[CHAT] = lambda sent: JSONResponse({}, 500) if b"poison" in sent.raw else home.engine
    other = pair[home is pair[0]]
    for number in range(100):
        await gateway.post(chat(f"poison {number}"), "a")
    await gateway.post(TENANTS_OWN, "b")
    assert (len(from_tenants(home)), len(other.received) > 60) == (2, True)


async def test_a_paid_api_with_a_canary_does_not_hold_up_readiness(start):
    await (await start(main={**ON, "engine": "openai"})).ready()
