"""The table and the advice that `kvfence calibrate` prints."""

from collections.abc import Sequence
from math import isnan

from rich.console import Console
from rich.table import Table

from kvfence.calibrate.rates import MAX_WRONG, THRESHOLDS, Score, rates, recommend
from kvfence.meaning import DEFAULT_THRESHOLD

# With no wrong hit among n pairs, the true rate is under 3/n at 95% confidence.
_ENOUGH_DIFFERENT = round(3 / MAX_WRONG)


def show(console: Console, scores: Sequence[Score]) -> None:
    different = sum(not score.same for score in scores)
    console.print(f"{len(scores):,} pairs: {len(scores) - different:,} same, {different:,} different.")
    if skipped := sum(not score.is_comparable for score in scores):
        console.print(f"Too long or not English, and so counted as misses: {skipped:,}.")
    console.print(_table(scores))
    if different in (0, len(scores)):
        console.print("A recommendation needs both pairs that mean the same and pairs that do not.")
    elif (best := recommend(scores)) is None:
        console.print(f"No threshold gives hits with at most {MAX_WRONG:.0%} wrong. Leave `semantic` off.")
    else:
        at = rates(scores, best)
        console.print(f"Recommended: semantic: {{threshold: {best}}} ({at.recall:.1%} recall, {at.wrong:.1%} wrong)")
    if different < _ENOUGH_DIFFERENT:
        console.print(
            f"It takes {_ENOUGH_DIFFERENT} different pairs to show that wrong hits are under {MAX_WRONG:.0%}."
        )


def percent(share: float) -> str:
    return "-" if isnan(share) else f"{share:.1%}"


def _table(scores: Sequence[Score]) -> Table:
    table = Table("Threshold", box=None)
    for heading in ("Recall", "Wrong hits", "Recall,\nthreshold alone", "Wrong hits,\nthreshold alone"):
        table.add_column(heading, justify="right")
    for threshold in THRESHOLDS:
        full, plain = rates(scores, threshold), rates(scores, threshold, second_stage=False)
        name = f"{threshold} (default)" if threshold == DEFAULT_THRESHOLD else str(threshold)
        table.add_row(name, *(percent(share) for share in (full.recall, full.wrong, plain.recall, plain.wrong)))
    return table
