"""How often pairs hit, by threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

from kvfence.calibrate.pairs import Pair
from kvfence.meaning import DEFAULT_THRESHOLD
from kvfence.meaning.entailment import EntailmentModel
from kvfence.meaning.judge import same_question
from kvfence.meaning.language import is_comparable
from kvfence.meaning.local import LocalEmbedder

THRESHOLDS = tuple(sorted({0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99, DEFAULT_THRESHOLD}))
MAX_WRONG = 0.02


@dataclass(frozen=True, slots=True)
class Score:
    same: bool
    similarity: float
    is_comparable: bool
    passes: bool
    """It is a candidate at the lowest threshold, and the second stage accepts it."""


@dataclass(frozen=True, slots=True)
class Rates:
    """NaN where there are no pairs of the kind."""

    recall: float
    """The share of same-meaning pairs that hit."""
    wrong: float
    """The share of different pairs that hit."""


def score(pair: Pair, embedder: LocalEmbedder, model: EntailmentModel | None) -> Score:
    a, b = embedder.embed(pair.a), embedder.embed(pair.b)
    if a is None or b is None:
        return Score(pair.same, -1, is_comparable=False, passes=False)
    comparable = is_comparable(pair.a) and is_comparable(pair.b)
    similarity = float(a @ b)
    passes = comparable and similarity >= THRESHOLDS[0] and same_question(pair.a, pair.b, model, similarity)
    return Score(pair.same, similarity, comparable, passes)


def rates(scores: Sequence[Score], threshold: float, *, second_stage: bool = True) -> Rates:
    def share(same: bool) -> float:
        hits = [one.similarity >= threshold and (one.passes or not second_stage) for one in scores if one.same == same]
        return sum(hits) / len(hits) if hits else nan

    return Rates(share(True), share(False))


def recommend(scores: Sequence[Score]) -> float | None:
    """The most recall within MAX_WRONG; among equals, the fewest wrong hits, and then the nearest to the default."""
    found = {threshold: rates(scores, threshold) for threshold in THRESHOLDS}
    safe = [threshold for threshold, at in found.items() if at.recall and at.wrong <= MAX_WRONG]
    return min(safe, key=lambda t: (-found[t].recall, found[t].wrong, abs(t - DEFAULT_THRESHOLD)), default=None)
