"""Processes share their findings through Redis, which is not trusted."""

import asyncio
import secrets
import time

import pytest
from redis.asyncio import Redis

from kvfence.cli.demo.engine import MODEL
from kvfence.store.redis import RedisStore
from kvfence.telemetry.logs import open_log
from kvfence.upstream.canary import runner, target
from kvfence.upstream.canary.sharing import CanaryFinding, SharedFindings
from kvfence.upstream.canary.verdict import State, Verdict
from tests.support.gateway import chat, eventually
from tests.support.redis import documented_user, redis_server
from tests.support.upstream import is_marked

TENANTS_OWN = chat("from a tenant", model=MODEL, temperature=1)


@pytest.fixture
async def redis(stack):
    """One of this test's own, which the gateways reach with the rights that the docs give."""
    server = stack.enter_context(redis_server(config=documented_user()))
    client = await stack.enter_async_context(Redis.from_url(server.url))
    client.url = server.url.replace("//", "//kvfence:PASSWORD@")
    return client


@pytest.fixture
def process(start, redis):
    secret = secrets.token_hex(32)

    async def process():
        return await (await start(main={"canary": True}, redis_url=redis.url, secret=secret)).ready()

    return process


@pytest.fixture
def findings(redis, stack):
    store = RedisStore(redis.url, open_log())
    stack.push_async_callback(store.close)
    return lambda key=b"key": SharedFindings(store, key)


def prompts_sent(upstream):
    """Each check of a route has one long prompt of its own."""
    return {(sent.path, sent.raw[:400]) for sent in upstream.received if len(sent.raw) > 700}


async def copy_of(redis):
    return {key: await redis.get(key) for key in await redis.keys("*:notice")}


async def test_processes_that_start_together_or_later_check_each_route_once(process, upstream, monkeypatch):
    monkeypatch.setattr(target, "TRUSTED_SECONDS", 1000)
    await asyncio.gather(process(), process(), process())
    calls, later = len(upstream.received), await process()
    assert (len(prompts_sent(upstream)), len(upstream.received)) == (4, calls)
    assert (await later.post(TENANTS_OWN)).status_code == 200
    assert not any(map(is_marked, upstream.received))
    assert await eventually(lambda: sum(run["verdict"] == "isolated" for run in later.new_verdicts()) == 4)


@pytest.mark.usefixtures("_quick")
async def test_a_leak_that_one_process_finds_closes_the_engine_for_an_idle_one(process, upstream):
    busy, idle = await process(), await process()
    upstream.engine.honours_salt = False

    async def is_refused():
        return (await busy.post(TENANTS_OWN)).status_code == 503

    await eventually(is_refused)
    await eventually(lambda: sum(run["verdict"] == "leaking" for run in idle.new_verdicts()) == 4)
    assert (await idle.post(TENANTS_OWN)).status_code == 503


async def test_an_old_proof_that_is_put_back_is_not_taken_at_its_word(process, upstream, redis, monkeypatch):
    await process()
    old = {key: value for key, value in (await copy_of(redis)).items() if value}
    upstream.engine.honours_salt = False
    monkeypatch.setattr(target, "TRUSTED_SECONDS", 0)
    await redis.mset(old)
    assert (await (await process()).post(TENANTS_OWN)).status_code == 503
    assert [sent for sent in upstream.received if b"from a tenant" in sent.raw] == []


async def test_redis_shows_no_url_model_or_salt_and_keeps_nothing_for_good(process, upstream, redis):
    await process()
    stored, salts = repr(await copy_of(redis)), {salt[:64] for salt in upstream.salts}
    assert [secret for secret in (upstream.url, MODEL, "isolated", *salts) if secret in stored] == []
    lifetimes = [await redis.ttl(key) for key in await redis.keys("*:notice")]
    assert (300 < max(lifetimes) <= 360, -1 in lifetimes) == (True, False)


async def test_a_finding_opens_only_in_its_place_under_its_key_and_in_its_time(findings, redis):
    now = time.time()
    finding = CanaryFinding(Verdict(State.ISOLATED, "a reason"), now - 100, now, now)
    await findings().post(b"this", finding, 300)
    ((name, sealed),) = (await copy_of(redis)).items()
    assert (await findings().read(b"this", 300), await findings().read(b"this", 50)) == (finding, None)
    await findings().post(b"that", finding, 300)
    await findings(b"other key").post(b"this", finding, 300)
    await redis.mset(dict.fromkeys(await redis.keys("*:notice"), sealed))
    assert (await findings().read(b"that", 300), await findings(b"other key").read(b"this", 300)) == (None, None)
    for damaged in (sealed[:-9] + b"A" * 9, b"\xff\x00", b"A" * 10**6):
        await redis.set(name, damaged)
        assert await findings().read(b"this", 300) is None
    await redis.delete(name)
    await redis.rpush(name, "a list")
    assert await findings().read(b"this", 300) is None


async def test_only_a_live_holder_keeps_another_process_from_checking(findings, redis):
    one, other = findings(), findings()
    assert [await one.claim(b"it"), await other.claim(b"it"), await one.claim(b"it")] == [True, False, True]
    await one.release(b"it")
    assert [await other.claim(b"it"), await one.claim(b"it")] == [True, False]
    await redis.mset(dict.fromkeys(await redis.keys("*:notice"), b"forged"))
    assert await one.claim(b"it")


async def test_a_lease_that_never_ends_only_delays_a_check(process, monkeypatch):
    async def refused(findings, subject):
        return False

    monkeypatch.setattr(SharedFindings, "claim", refused)
    monkeypatch.setattr(runner, "LEASE_WAIT_SECONDS", 0.05)
    assert await eventually((await process()).new_verdicts)
