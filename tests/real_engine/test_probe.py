import pytest

from kvfence.probe.endpoint import Target
from kvfence.probe.run import Plan, run_probe
from tests.support.gateway import key_of

PLAN = Plan(trials=40, prompt_tokens=400)

pytestmark = pytest.mark.timeout(600)


async def test_the_bare_engine_leaks_by_tokens_and_by_timing_alone(vllm_url):
    tokens, timing, *responses = (await run_probe(Target(vllm_url), PLAN)).checks
    assert (tokens.verdict, timing.verdict) == ("leak", "leak")
    assert {check.verdict for check in responses} == {"no cache seen"}


async def test_through_kvfence_only_a_tenants_own_prompts_are_reused(gateway):
    report = await run_probe(Target(gateway.url, key_of("a"), key_of("b")), PLAN)
    assert report.checks[0].figures == {"trials": 40, "same_key_hits": 40, "other_key_hits": 0}
    assert report.verdict == "isolated", report.checks
