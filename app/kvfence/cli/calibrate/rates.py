"""Works out and prints the recall and wrong-hit rates of labelled pairs, by threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isnan, nan

from rich.console import Console
from rich.table import Table

from kvfence.cli.calibrate.pairs import Pair
from kvfence.semantic.meaning import DEFAULT_THRESHOLD
from kvfence.semantic.meaning.difference import Difference
from kvfence.semantic.meaning.judge import Evidence, Judge
from kvfence.semantic.meaning.language import is_comparable
from kvfence.semantic.meaning.local import LocalEmbedder

THRESHOLDS = tuple(sorted({0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99, DEFAULT_THRESHOLD}))
MAX_WRONG = 0.02
# With no wrong hit among n pairs, the true rate is under 3/n at 95% confidence.
_ENOUGH_DIFFERENT = round(3 / MAX_WRONG)


@dataclass(frozen=True, slots=True)
class ScoredPair:
    same: bool
    similarity: float
    is_comparable: bool
    margin: float
    """The second stage accepts a pair whose margin is 0 or more. After a veto it is minus infinity."""
    evidence: Evidence = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Rates:
    """Hit rates. A rate is NaN if there are no pairs of its kind."""

    recall: float
    """The share of same-meaning pairs that hit."""
    wrong: float
    """The share of different pairs that hit."""


def score(pair: Pair, embedder: LocalEmbedder, judge: Judge, *, in_full: bool = False) -> ScoredPair:
    a, b = embedder.embed(pair.a), embedder.embed(pair.b)
    if a is None or b is None:
        return ScoredPair(pair.same, -1, is_comparable=False, margin=-inf)
    similarity, comparable = float(a @ b), is_comparable(pair.a) and is_comparable(pair.b)
    if not comparable or similarity < THRESHOLDS[0]:
        return ScoredPair(pair.same, similarity, comparable, -inf)
    if (difference := Difference(pair.a, pair.b)).is_only_spelling:
        return ScoredPair(pair.same, similarity, comparable, inf)
    evidence = judge.evidence(difference, similarity, in_full=in_full)
    return ScoredPair(pair.same, similarity, comparable, judge.margin(evidence), evidence)


def rates(scores: Sequence[ScoredPair], threshold: float, least_margin: float = 0) -> Rates:
    def share(same: bool) -> float:
        hits = [one.similarity >= threshold and one.margin >= least_margin for one in scores if one.same == same]
        return sum(hits) / len(hits) if hits else nan

    return Rates(share(True), share(False))


def recommend(scores: Sequence[ScoredPair]) -> float | None:
    """Picks the best recall within MAX_WRONG. Ties go to fewer wrong hits, then to the one nearest the default."""
    found = {threshold: rates(scores, threshold) for threshold in THRESHOLDS}
    safe = [threshold for threshold, at in found.items() if at.recall and at.wrong <= MAX_WRONG]
    return min(safe, key=lambda t: (-found[t].recall, found[t].wrong, abs(t - DEFAULT_THRESHOLD)), default=None)


def show(console: Console, scores: Sequence[ScoredPair]) -> None:
    different = sum(not score.same for score in scores)
    console.print(f"{len(scores):,} pairs: {len(scores) - different:,} same, {different:,} different.")
    if skipped := sum(not score.is_comparable for score in scores):
        console.print(f"Too long or not English, and so counted as misses: {skipped:,}.")
    console.print(_table(scores), "", _trade(scores))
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


def _table(scores: Sequence[ScoredPair]) -> Table:
    table = Table("Threshold", box=None)
    for heading in ("Recall", "Wrong hits", "Recall,\nthreshold alone", "Wrong hits,\nthreshold alone"):
        table.add_column(heading, justify="right")
    for threshold in THRESHOLDS:
        full, plain = rates(scores, threshold), rates(scores, threshold, -inf)
        name = f"{threshold} (default)" if threshold == DEFAULT_THRESHOLD else str(threshold)
        table.add_row(name, *(percent(share) for share in (full.recall, full.wrong, plain.recall, plain.wrong)))
    return table


def _trade(scores: Sequence[ScoredPair]) -> Table:
    table = Table("Score's cut", box=None)
    for heading in ("Recall", "Wrong hits"):
        table.add_column(heading, justify="right")
    for shift in (-2, -1, 0, 1, 2):
        found = rates(scores, DEFAULT_THRESHOLD, shift)
        table.add_row(f"{shift:+}" if shift else "as it is", percent(found.recall), percent(found.wrong))
    return table
