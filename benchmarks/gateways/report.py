"""Shows the figures, and holds them to the targets."""

import operator
from statistics import median

from benchmarks.gateways.agents import APIS

_TURNS = {"first": "An agent's first turns", "later": "An agent's later turns"}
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
    "steps_p99": "ms of the gateway's own steps for 4 KB, p99",
}
# The figure, whose, divided by whose (if anyone's), and the bound.
TARGETS = (
    *[(f"later 200 KB {api}", "kvfence", "Portkey", ">=", 1.5) for api in APIS],
    *[(f"first 200 KB {api}", "kvfence", "kvfence 0.1.0", ">=", 2) for api in APIS],
    *[(f"{turn}_ms {api}", "2 MB", "200 KB", "<", 10) for turn in _TURNS for api in APIS],
    ("events", "kvfence", "kvfence 0.1.0", ">=", 2),
    ("misses", "kvfence", "Portkey", ">=", 2.5),
    ("misses", "kvfence", "vllm-router", ">=", 0.2),
    ("misses", "kvfence", "LiteLLM", ">=", 25),
    ("hits", "kvfence", "LiteLLM", ">=", 35),
    *[(f"{kind}_p{at}", "kvfence", "Portkey", "<", 1) for kind in ("miss", "first_token") for at in (50, 99)],
    ("steps_p99", "kvfence", None, "<", 1),
    ("events", "kvfence", "bare relay", ">=", 0.6),
    *[(f"tenant_{kind}", "many", "few", ">=", 0.85) for kind in ("hits", "misses")],
    *[(f"fullness_{kind}", "full", "empty", ">=", 0.85) for kind in ("hits", "misses")],
    ("prompt_ms", "1 MB", "100 KB", "<", 12),
    ("idle_mb", "kvfence", "Portkey", "<", 0.5),
    ("streams_mb", "kvfence", None, "<", 300),
)
_COMPARISONS = {">=": operator.ge, "<": operator.lt}


def show(figures):
    for name, values in figures.items():
        print(f"{UNITS[name]}: " + "; ".join(f"{who} {_summary(rounds)}" for who, rounds in values.items()), flush=True)


def judge(figures):
    """Returns whether every target that was measured is met."""
    verdicts = []
    for name, who, against, comparison, bound in TARGETS:
        if name in figures:
            ours = figures[name][who]
            # Round by round, since a shared machine's speed drifts.
            value = median(map(operator.truediv, ours, figures[name][against]) if against else ours)
            verdicts.append(_COMPARISONS[comparison](value, bound))
            ratio = f"{who} / {against}" if against else who
            verdict = "met" if verdicts[-1] else "MISSED"
            print(f"{verdict:6} {UNITS[name]}: {ratio} = {value:.2f}, for {comparison} {bound}")
    return all(verdicts)


def _summary(rounds):
    spread = f" ({rounded(min(rounds))} to {rounded(max(rounds))})" if len(rounds) > 1 else ""
    return rounded(median(rounds)) + spread


def rounded(value):
    return f"{value:,.0f}" if value >= 50 else f"{value:.2f}"
