from collections import defaultdict

import pytest

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence_vllm.label import label_of
from tests.support.gateway import key_of


async def check(gateway, flood=200):
    plan = ProbePlan(trials=1, prompt_tokens=200, only=frozenset({"prefix_eviction"}), prefix_flood=flood)
    advanced = []
    report = await run_probe(Target(gateway.url, key_of("a"), key_of("b")), plan, advanced.append)
    assert (sum(advanced), min(advanced) >= 0) == (plan.requests, True)
    return report.checks[0]


@pytest.fixture
async def gateway(start):
    return await start(cache={"ttl_seconds": 10**8})


def partition(upstream, blocks):
    engines = defaultdict(lambda: SimulatedEngine(max_blocks=blocks))
    upstream.engine.prefill = lambda prompt, salt: engines[label_of(salt).partition].prefill(prompt, salt)


async def test_one_pool_for_all_is_a_leak(gateway, upstream):
    upstream.engine = SimulatedEngine(max_blocks=200)
    found = await check(gateway)
    assert (found.verdict, found.figures["tokens_after"], found.figures["flood"] < 200) == ("leak", 0, True)


async def test_a_pool_for_each_is_isolated(gateway, upstream):
    partition(upstream, 200)
    found = await check(gateway)
    assert (found.verdict, found.figures["overflowed"]) == ("isolated", True)


async def test_a_flood_that_fills_nothing_proves_nothing(gateway):
    found = await check(gateway, flood=20)
    assert (found.verdict, "--flood" in found.detail) == ("inconclusive", True)


async def test_a_salt_that_rotates_once_is_no_leak(gateway, upstream):
    partition(upstream, 200)
    prefill = upstream.engine.prefill

    def rotating(prompt, salt):
        gateway.clock.skipped = 10**8 * (len(upstream.received) > 6)
        return prefill(prompt, salt)

    upstream.engine.prefill = rotating
    assert (await check(gateway)).verdict == "isolated"


async def test_an_engine_that_reports_no_reuse(gateway, upstream):
    upstream.engine.reports_cached_tokens = False
    assert (await check(gateway)).verdict == "no cache seen"


async def test_a_flood_that_is_never_cached_proves_nothing(start):
    gateway = await start({"cache_policy": {"b": {"prefix_cache": False}}}, cache={"ttl_seconds": 10**8})
    assert (await check(gateway)).verdict == "inconclusive"


async def test_a_flood_that_loses_its_salt_once_is_not_taken_for_a_full_cache(gateway, upstream):
    prefill = upstream.engine.prefill

    def rotating(prompt, salt):
        is_rotated = len(upstream.received) > 8 and salt != upstream.salts[0]
        return prefill(prompt, salt + "2" * is_rotated)

    upstream.engine.prefill = rotating
    assert (await check(gateway, flood=20)).verdict == "inconclusive"
