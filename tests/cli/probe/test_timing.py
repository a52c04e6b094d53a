import math
import random

import pytest

from kvfence.cli.probe.results import ArmTimings
from kvfence.cli.probe.timing import DEFAULT_TRIALS, judge_timings, median_bounds, sign_test


def simulate(seed, own=0.75, cross=0.0, trials=DEFAULT_TRIALS, noise=0.15, owner_speed=1.0):
    """A 0.6 s prefill, of which a hit saves a share. Load wanders and climbs, and one request in 50 stalls."""
    draws, load, timings = random.Random(seed), 0.0, ArmTimings([], [], [], [])
    for _ in range(trials):
        arms = [(timings.same_key, (1 - own) * owner_speed), (timings.other_key, 1 - cross), (timings.fresh_prompt, 1)]
        draws.shuffle(arms)
        for arm, share in [(timings.first_send, owner_speed), *arms]:
            load += draws.gauss(0.003, 0.03)
            stall = draws.expovariate(1) if draws.random() < 0.02 else 0
            arm.append(0.6 * share * math.exp(load + draws.gauss(0, noise)) + stall)
    return timings


def verdicts(**options):
    return [judge_timings(simulate(seed, **options)).verdict for seed in range(200)]


def test_an_isolated_endpoint_never_reads_leak():
    assert set(verdicts()) == {"isolated", "inconclusive"}


def test_more_trials_settle_a_noisy_isolated_endpoint():
    assert verdicts(trials=120).count("isolated") >= 198


def test_a_leak_the_size_of_vllms_is_found():
    found = verdicts(cross=0.75)
    assert found.count("leak") >= 198
    assert "isolated" not in found


def test_a_leak_of_a_third_the_size_never_reads_isolated():
    assert "isolated" not in verdicts(cross=0.25, noise=0.4)


@pytest.mark.parametrize("owner_speed", [1, 0.3])
def test_without_a_cache_nothing_is_claimed(owner_speed):
    found = verdicts(own=0, owner_speed=owner_speed)
    assert found.count("no cache seen") >= 198
    assert "leak" not in found


def test_an_undecided_run_says_how_many_trials_would_decide():
    check = judge_timings(ArmTimings([1] * 12, [0.2] * 12, [0.2] * 12, [1] * 12))
    assert (check.verdict, check.figures["trials_needed"]) == ("inconclusive", 24)
    assert judge_timings(simulate(1, trials=3)).verdict == "inconclusive"


def test_the_statistics_match_the_binomial_table():
    assert sign_test([1] * 9 + [-1, 0]) == 11 / 1024
    assert sign_test([0, 0]) == 1
    assert median_bounds(range(1, 21)) == (4, 17)
