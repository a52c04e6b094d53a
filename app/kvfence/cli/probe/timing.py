"""Judges timings by exact sign tests within each trial.

A trial's arms run in random order. So, where nothing is shared, either of two arms is the faster with probability
one half, whatever the latency's distribution and however it drifts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median

from kvfence.cli.probe.results import ArmTimings, Check, ProbeVerdict

LEAK_P = 1e-6
"""The family-wise significance level, which the timing checks of a run share equally."""
CONTROL_P = 1e-3
BOUND_P = 0.005
"""The error rate of each of two median bounds, which therefore hold together with 99% confidence."""
TOLERATED_SHARE = 0.25
DEFAULT_TRIALS = 40
MAX_TRIALS = 2000


@dataclass(frozen=True)
class TimedChannel:
    """A possible leak that a timing check measures: a repeated prefix, image or schema."""

    name: str
    noun: str
    max_trials: int = MAX_TRIALS
    least_saving: float = 0
    """The smallest median saving, in seconds, that counts as a cache hit in the control."""


PREFIX = TimedChannel("prefix_timing", "prefix")


def judge_timings(timings: ArmTimings, subject: TimedChannel = PREFIX, leak_p: float = LEAK_P) -> Check:
    count = len(timings.fresh_prompt)
    own = _savings(timings.fresh_prompt, timings.same_key)
    cross = _savings(timings.fresh_prompt, timings.other_key)
    if 0.5**count >= CONTROL_P:
        return _undecided(subject, f"{count} usable trials are too few", DEFAULT_TRIALS, {})
    # The second comparison is within one key, so a key that is merely served faster does not pass for a cache.
    control_p = max(sign_test(own), sign_test(_savings(timings.first_send, timings.same_key)))
    p, own_least, cross_most = sign_test(cross), median_bounds(own)[0], median_bounds(cross)[1]
    figures = {
        "p": p,
        "control_p": control_p,
        "same_key_saving_seconds": median(own),
        "same_key_saving_at_least_seconds": own_least,
        "other_key_saving_seconds": median(cross),
        "other_key_saving_at_most_seconds": cross_most,
    }
    if p < leak_p:
        detail = f"The other key saves {_ms(median(cross))} (p = {p:.1e}); the same key {_ms(median(own))}."
        return Check(subject.name, ProbeVerdict.LEAK, detail, figures)
    if min(p, control_p) >= CONTROL_P or max(median(own), median(cross)) < subject.least_saving:
        detail = f"A repeated {subject.noun} was no faster, even for the same key."
        return Check(subject.name, ProbeVerdict.NO_CACHE, detail, figures)
    summary = f"The other key saves at most {_ms(cross_most)}; the same key at least {_ms(own_least)}"
    if control_p < CONTROL_P and cross_most < TOLERATED_SHARE * own_least:
        return Check(subject.name, ProbeVerdict.ISOLATED, summary + ".", figures)
    return _undecided(subject, summary, _trials_to_decide(own, cross, leak_p), figures)


def sign_test(savings: Sequence[float]) -> float:
    """Returns the chance of at least this many positive savings from a fair coin. Ties are left out."""
    wins, losses = sum(saving > 0 for saving in savings), sum(saving < 0 for saving in savings)
    return next(islice(_binomial_tails(wins + losses), losses, None))


def median_bounds(values: Sequence[float]) -> tuple[float, float]:
    """Bounds the true median from 8 or more values. Each bound is wrong with probability `BOUND_P` at most."""
    ordered = sorted(values)
    rank = next(heads for heads, tail in enumerate(_binomial_tails(len(values))) if tail > BOUND_P)
    return ordered[rank - 1], ordered[-rank]


def _binomial_tails(tosses: int) -> Iterator[float]:
    """Yields the chance of at most 0, 1, 2, … heads."""
    ways, total = 1, 0
    for heads in range(tosses + 1):
        total += ways
        yield total / (1 << tosses)
        ways = ways * (tosses - heads) // (heads + 1)


def _trials_to_decide(own: list[float], cross: list[float], leak_p: float) -> int:
    """Estimates the trials needed, by doubling the observed sample until it gives a verdict."""
    copies = 1
    while (copies := copies * 2) * len(own) < MAX_TRIALS:
        bounded = median_bounds(cross * copies)[1] < TOLERATED_SHARE * median_bounds(own * copies)[0]
        if bounded or sign_test(cross * copies) < leak_p:
            return copies * len(own)
    return MAX_TRIALS


def _undecided(subject: TimedChannel, summary: str, trials: int, figures: dict[str, float]) -> Check:
    advice = f"About {trials} trials would decide" if trials < MAX_TRIALS else f"It may take over {trials} trials"
    if trials > subject.max_trials:
        advice = f"This check takes up to {subject.max_trials} trials; run it again when the endpoint is quieter"
    return Check(subject.name, ProbeVerdict.INCONCLUSIVE, f"{summary}. {advice}.", figures | {"trials_needed": trials})


def _savings(slow: list[float], fast: list[float]) -> list[float]:
    return [before - after for before, after in zip(slow, fast, strict=True)]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
