"""Shows the figures, and holds them to the targets."""

import operator
from statistics import median

from benchmarks.gateways.agents import APIS
from benchmarks.gateways.cases import CASES, SLOW_SPOTS

_TURNS = {"first": "An agent's first turns", "later": "An agent's later turns"}
_CPU_UNITS = {"long-answer": "more to store an answer", "logprobs": "a token", "control-token": "more for a stream"}
_FORMS = ("plain", "streamed")
UNITS = {
    "misses": "Misses a second",
    "hits": "Hits a second",
    "fresh_mb": "MB resident before any request",
    "loaded_mb": "MB resident at most under load",
    "idle_mb": "MB resident at rest after the load",
    "miss_p50": "ms added to a miss, p50",
    "miss_p99": "ms added to a miss, p99",
    "first_token_p50": "ms added to the first token, p50",
    "first_token_p99": "ms added to the first token, p99",
    **{
        f"{turn} {size} {api}": f"{words} a second, {size}, {api}"
        for turn, words in _TURNS.items()
        for size in ("200 KB", "2 MB")
        for api in APIS
    },
    **{f"{turn}_ms {api}": f"{words}, ms each, {api}" for turn, words in _TURNS.items() for api in APIS},
    "events": "Events a second on 1,000 sampled streams",
    "streams_mb": "MB resident at most with 1,000 streams",
    "tenant_hits": "Hits a second, by tenants",
    "tenant_misses": "Misses a second, by tenants",
    "fullness_hits": "Hits a second, by fullness",
    "fullness_misses": "Misses a second, by fullness",
    "prompt_ms": "ms for a miss, by prompt",
    "prompt_mb": "MB that one prompt adds at most",
    **{f"cpu {case}": f"µs of CPU {_CPU_UNITS.get(case.partition(':')[0], 'a request')}, {case}" for case in CASES},
    **{f"cpu long-answer:{form} baseline": f"µs of CPU a request, the {form} answer unstored" for form in _FORMS},
    "cpu control-token baseline": "µs of CPU a request, the same stream with no control token",
}
# The figure, whose, divided by whose, and the bound.
TARGETS = (
    ("hits", "kvfence", "release", ">=", 2),
    ("misses", "kvfence", "release", ">=", 1),
    ("misses", "kvfence", "Portkey", ">=", 2),
    *[(f"later 200 KB {api}", "kvfence", "release", ">=", 2.5) for api in APIS],
    *[(f"first 200 KB {api}", "kvfence", "Portkey", ">=", 1.2) for api in APIS],
    ("events", "kvfence", "release", ">=", 0.9),  # The release does not pad, and padding may cost a tenth.
    *[(memory, "kvfence", "release", "<=", 1) for memory in ("fresh_mb", "idle_mb")],
    # Most of a stream's cost is in relaying its events, which `events` holds to the release's.
    *[(f"cpu {case}", "kvfence", "release", "<=", 1) for case in SLOW_SPOTS if case.endswith(":streamed")],
    *[(f"cpu {case}", "kvfence", "release", "<=", 1 / 3) for case in SLOW_SPOTS if not case.endswith(":streamed")],
    *[(f"tenant_{kind}", "many", "few", ">=", 0.85) for kind in ("hits", "misses")],
    *[(f"fullness_{kind}", "full", "empty", ">=", 0.85) for kind in ("hits", "misses")],
    ("prompt_ms", "1 MB", "100 KB", "<", 12),
    *[(f"{turn}_ms {api}", "2 MB", "200 KB", "<", 10) for turn in _TURNS for api in APIS],
)
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def show(figures):
    for name, values in figures.items():
        print(f"{UNITS[name]}: " + "; ".join(f"{who} {_summary(rounds)}" for who, rounds in values.items()), flush=True)


def judge(figures):
    """Returns whether every target that was measured is met."""
    verdicts = []
    for name, who, against, comparison, bound in TARGETS:
        if against in figures.get(name, ()):
            # Round by round, since a shared machine's speed drifts.
            ratio = median(map(operator.truediv, figures[name][who], figures[name][against]))
            verdicts.append(_COMPARISONS[comparison](ratio, bound))
            verdict = "met" if verdicts[-1] else "MISSED"
            print(f"{verdict:6} {UNITS[name]}: {who} / {against} = {ratio:.2f}, for {comparison} {bound:.3g}")
    return all(verdicts)


def _summary(rounds):
    spread = f" ({rounded(min(rounds))} to {rounded(max(rounds))})" if len(rounds) > 1 else ""
    return rounded(median(rounds)) + spread


def rounded(value):
    return f"{value:,.0f}" if abs(value) >= 50 else f"{value:.2f}"
