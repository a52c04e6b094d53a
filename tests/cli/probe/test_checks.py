import pytest

from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.server.listener import listening
from tests.cli.probe.rival import Rival, by_opening, exact, semantic
from tests.support.gateway import ANY_PORT, key_of

LEAK, ISOLATED, UNSEEN, UNDECIDED = "leak", "isolated", "no cache seen", "inconclusive"
RESPONSE_CHECKS = ("exact_response", "reworded_response", "planted_answer")


def verdicts(report, *names):
    found = {check.name: check.verdict for check in report.checks}
    return [found[name] for name in names]


async def probe(rival, trials=1, flood=0):
    plan = ProbePlan(trials, 100, flood)
    async with listening(rival, ANY_PORT) as url:
        report = await run_probe(Target(url, "key-a", "key-b"), plan, clock=rival.clock)
    assert report.requests <= plan.requests
    return report


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [ISOLATED, ISOLATED, ISOLATED]),
        ({"shared_prefixes": True}, [LEAK, LEAK, LEAK]),
        ({"shared_prefixes": True, "reports_tokens": False}, [UNSEEN, LEAK, LEAK]),
        ({"reports_tokens": False}, [UNSEEN, ISOLATED, ISOLATED]),
        ({"shared_prefixes": True, "cache_key": exact}, [LEAK, LEAK, LEAK]),
        ({"cache_key": by_opening}, [UNDECIDED, UNDECIDED, UNDECIDED]),
    ],
)
async def test_prefix_caches(options, expected):
    report = await probe(Rival(**options), trials=24)
    assert [*verdicts(report, "prefix_tokens", "prefix_timing"), report.verdict] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [UNSEEN, UNSEEN, UNSEEN]),
        ({"samples": True}, [UNSEEN, UNSEEN, UNSEEN]),
        ({"fixed_id": "chatcmpl-always-the-same"}, [UNSEEN, UNSEEN, UNSEEN]),
        ({"cache_key": exact}, [ISOLATED, UNSEEN, ISOLATED]),
        ({"cache_key": semantic}, [ISOLATED, ISOLATED, ISOLATED]),
        ({"cache_key": semantic, "shows": "header"}, [ISOLATED, ISOLATED, ISOLATED]),
        ({"cache_key": exact, "shared_entries": True}, [LEAK, UNSEEN, LEAK]),
        ({"cache_key": exact, "shared_entries": True, "shows": "header"}, [LEAK, UNSEEN, LEAK]),
        ({"cache_key": exact, "shared_entries": True, "shows": "nothing", "samples": True}, [LEAK, UNSEEN, UNSEEN]),
        ({"cache_key": semantic, "shared_entries": True}, [LEAK, LEAK, LEAK]),
        ({"cache_key": semantic, "shared_entries": True, "shows": "nothing"}, [UNSEEN, UNSEEN, LEAK]),
    ],
)
async def test_response_caches(options, expected):
    assert verdicts(await probe(Rival(**options)), *RESPONSE_CHECKS) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"capacity": 10, "shared_room": True}, LEAK),
        ({"capacity": 10}, ISOLATED),
        ({"capacity": 1000, "shared_room": True}, UNDECIDED),
        ({"ttl": 0.2}, UNDECIDED),
        ({"cache_key": None}, UNSEEN),
    ],
)
async def test_eviction(options, expected):
    assert verdicts(await probe(Rival(**{"cache_key": exact} | options), flood=20), "eviction") == [expected]


async def test_a_429_is_waited_out_and_not_timed():
    rival = Rival(limit_every=5)
    report = await probe(rival, trials=12)
    assert report.verdict == ISOLATED
    assert set(rival.pauses) == {7}
    assert max(report.timings.other_key + report.timings.fresh_prompt) < 1


async def test_kvfence_passes_with_its_controls(start):
    gateway = await start(cache={"max_entries": 10})
    plan = ProbePlan(10, 100, flood=20, only=frozenset({"prefix_tokens", *RESPONSE_CHECKS}))
    report = await run_probe(Target(gateway.url, key_of("a"), key_of("b"), "m"), plan)
    assert verdicts(report, "prefix_tokens", "exact_response", "planted_answer") == [ISOLATED] * 3
    # The wait that rules out expiry is real here, and short.
    assert verdicts(report, "eviction") == [ISOLATED]
