import asyncio
import json

import pytest
import typer
from typer.testing import CliRunner

from kvfence.cli.probe import command, prefix
from kvfence.cli.probe.endpoint import ProbeError, Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.server.listener import listening
from tests.cli.probe.hybrid import Hybrid
from tests.support.gateway import ANY_PORT

LEAK, ISOLATED, UNSEEN = "leak", "isolated", "no cache seen"
NEVER = 10**6
"""A block that no prompt fills."""

pytestmark = pytest.mark.usefixtures("_seeded")


async def probe(engine, trials=1, prompt_tokens=None, only=prefix.NAMES, flood=0):
    plan, steps = ProbePlan(trials, prompt_tokens, only=frozenset(only), prefix_flood=flood), []
    async with listening(engine, ANY_PORT) as url:
        report = await run_probe(Target(url, "key-a", "key-b"), plan, steps.append, engine.clock)
    assert (sum(steps), min(steps) >= 0) == (plan.requests, True)
    assert len(engine.lengths) + engine.refused <= plan.requests
    if plan.searches:
        assert sum(engine.lengths) <= plan.most_tokens
    return report


def verdicts(report):
    return [check.verdict for check in report.checks]


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize("third_send", [True, False])
@pytest.mark.parametrize(
    ("block", "drops_last", "tokens"),
    [
        (16, False, 1200),
        (16, True, 1200),
        (1152, False, 2400),
        (1152, True, 4800),
        (2176, False, 2400),
        (2176, True, 4800),
        (7808, False, 9600),
        (7808, True, 19_200),
    ],
)
async def test_the_first_length_that_is_reused_is_chosen(block, drops_last, tokens, third_send, reports):
    engine = Hybrid(block, third_send, drops_last, reports)
    assert (await probe(engine)).prompt_tokens == tokens
    assert max(engine.lengths) < 1.05 * tokens


@pytest.mark.parametrize(("salted", "verdict"), [(False, LEAK), (True, ISOLATED)])
@pytest.mark.parametrize(
    "options",
    [
        {"block": 16, "third_send": False, "reports": False},
        {"block": 1152, "context": 16_384},
        {"block": 1152, "context": 16_384, "reports": False},
        {"block": 2176, "drops_last": True, "reports": False},
        {"block": 7808, "reports": False},
    ],
)
async def test_a_leak_is_told_from_a_salt(options, salted, verdict):
    engine = Hybrid(salted=salted, **options)
    assert verdicts(await probe(engine, trials=22)) == [verdict if engine.reports else UNSEEN, verdict]


async def test_a_given_length_is_used_as_it_is_and_hits_whichever_arm_is_first():
    engine = Hybrid(1152)
    report = await probe(engine, trials=22, prompt_tokens=1500)
    assert report.checks[0].figures == {"trials": 22, "same_key_hits": 22, "other_key_hits": 22}
    assert (report.prompt_tokens, len(engine.lengths), len(set(engine.lengths[2:]))) == (1500, 2 + 22 * 7, 1)


async def test_no_cache_at_a_given_length_claims_no_more():
    for check in (await probe(Hybrid(1152), trials=12, prompt_tokens=300)).checks:
        assert (check.verdict, "prompts of 300 tokens" in check.detail) == (UNSEEN, True)


@pytest.mark.parametrize(("block", "context", "tokens"), [(7808, 9000, 8700), (16, 1024, 975)])
async def test_a_short_context_is_used_to_its_end(block, context, tokens):
    report = await probe(Hybrid(block, context=context))
    assert (report.prompt_tokens, verdicts(report)[0]) == (tokens, LEAK)


@pytest.mark.parametrize(
    ("options", "tokens", "tried"),
    [
        ({}, 1200, 32_000),
        ({"context": 4096}, 1200, 4050),
        ({"context": 2450}, 1200, 2400),
        ({"context": 1024}, 975, 975),
        ({"context": 4096, "refusal": 500}, 1200, 2400),
        ({"token_seconds": 0.05}, 1200, 2400),
    ],
)
async def test_without_reuse_the_result_says_how_far_the_search_went(options, tokens, tried):
    engine = Hybrid(NEVER, **options)
    report = await probe(engine, trials=9)
    check = report.checks[0]
    assert (report.prompt_tokens, check.verdict, check.figures["tokens_tried"]) == (tokens, UNSEEN, tried)
    assert f"up to {tried:,} tokens" in check.detail
    assert tried <= max(engine.lengths) < 1.05 * tried
    assert sum(length >= 2400 for length in engine.lengths) <= 4 * 5


@pytest.mark.parametrize("stall", range(3, 13))
async def test_one_stall_neither_passes_for_reuse_nor_hides_it(stall):
    assert (await probe(Hybrid(1152, reports=False, stalls=(stall,)))).prompt_tokens == 2400


async def test_an_endpoint_that_takes_no_length_is_an_error():
    with pytest.raises(ProbeError, match="context length"):
        await probe(Hybrid(16, context=70))


async def test_other_checks_need_no_search():
    engine = Hybrid(NEVER)
    await probe(engine, only={"reworded_response"})
    assert max(engine.lengths) < 100


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({"pool_blocks": 24}, LEAK), ({"pool_blocks": 24, "pool_for_each": True}, ISOLATED), ({}, "inconclusive")],
)
async def test_prefix_eviction_runs_at_the_length_found(options, verdict):
    report = await probe(Hybrid(1152, salted=True, **options), only={"prefix_eviction"}, flood=40)
    assert (report.prompt_tokens, verdicts(report)) == (2400, [verdict])


async def test_the_command_states_how_the_cost_can_grow_and_the_length_used(tmp_path):
    app = typer.Typer()
    app.command()(command.probe)
    plan = ProbePlan(2, only=frozenset({"prefix_tokens"}))
    files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    # The command's clock is real, so the context leaves it no other length to choose.
    async with listening(Hybrid(16, context=1024), ANY_PORT) as url:
        args = ["--url", url, "--trials", "2", "--only", "prefix_tokens", *files]
        result = await asyncio.to_thread(CliRunner().invoke, app, args)
    assert result.exit_code == 1
    assert f"as many as 32,000, and the total to as many as {plan.most_tokens:,} tokens" in result.stdout
    assert result.stderr.splitlines()[-1] == f"Probing: {plan.requests} of {plan.requests}"
    assert json.loads((tmp_path / "r.json").read_text())["prompt_tokens"] == 975
    for text in (result.stdout, (tmp_path / "r.html").read_text()):
        assert "of about 975 tokens" in text
