"""Fits the score's weights to labelled pairs, by logistic regression."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from kvfence.cli.calibrate.rates import ScoredPair
from kvfence.semantic.meaning.features import Features
from kvfence.semantic.meaning.judge import verdict
from kvfence.semantic.meaning.weights import Basis, Scorer, Weights

FOLDS = 5
MIN_PAIRS_PER_FEATURE = 4
MIN_CUTS = MappingProxyType({Basis.SCREEN: -0.5, Basis.WORDING: 1.5, Basis.ENTAILMENT: 2.0, Basis.MODELS: 2.0})
"""In log odds. However few wrong hits the pairs have shown, no less sure a match is served."""
_NEWTON_STEPS = 10


def fit(
    pairs: Sequence[ScoredPair], models: str, max_wrong: float, prior: Weights | None
) -> tuple[Weights, list[float]]:
    """Also returns each pair's margin under weights that were fitted without it.

    Weights move from the prior only as far as the pairs call for, so a few hundred pairs are of use.
    """
    scorers: dict[Basis, Scorer] = {}
    margins: list[dict[Basis, float]] = [{} for _ in pairs]
    allowed = int(max_wrong * sum(not pair.same for pair in pairs))
    for basis in Basis:
        start = _start(prior, basis, models)
        places = [place for place, pair in enumerate(pairs) if basis in pair.evidence]
        rows, labels = [pairs[place].evidence[basis] for place in places], [pairs[place].same for place in places]
        if not rows:
            scorers[basis] = start
            continue
        weights, unseen = _regress(rows, labels, start.weights)
        wrong = sorted((score for score, same in zip(unseen, labels, strict=True) if not same), reverse=True)
        first_refused = wrong[allowed : allowed + 1] if basis is not Basis.SCREEN else []
        cut = max([MIN_CUTS[basis], *(score + 0.001 for score in first_refused)])
        scorers[basis] = Scorer(cut=round(cut, 3), weights=weights)
        for place, score in zip(places, unseen, strict=True):
            margins[place][basis] = score - cut
    return Weights(format=1, models=models, scorers=scorers), list(map(verdict, margins))


def _start(prior: Weights | None, basis: Basis, models: str) -> Scorer:
    if prior is None:
        return Scorer(cut=MIN_CUTS[basis], weights={})
    return prior.scorers[Basis.ENTAILMENT if basis is Basis.MODELS and prior.models != models else basis]


def _regress(
    rows: list[Features], labels: list[bool], prior: Mapping[str, float]
) -> tuple[dict[str, float], list[float]]:
    """Returns the weights, and each row's score from the folds that leave it out."""
    counts = Counter(name for row in rows for name in row)
    common = [name for name, count in counts.most_common(2000) if count >= MIN_PAIRS_PER_FEATURE]
    names = sorted({*prior, *common})
    x, y = np.array([[row.get(name, 0) for name in names] for row in rows], float), np.array(labels, float)
    start, folds, unseen = (
        np.array([prior.get(name, 0) for name in names], float),
        np.arange(len(y)) % FOLDS,
        np.zeros(len(y)),
    )
    for fold in range(FOLDS):
        unseen[folds == fold] = x[folds == fold] @ _newton(x[folds != fold], y[folds != fold], start)
    return dict(zip(names, _newton(x, y, start).round(3).tolist(), strict=True)), unseen.tolist()


def _newton(x: np.ndarray, y: np.ndarray, start: np.ndarray) -> np.ndarray:
    def loss(weights: np.ndarray) -> float:
        scores = x @ weights
        return float((np.logaddexp(0, scores) - y * scores).sum() + ((weights - start) ** 2).sum() / 2)

    weights = start
    for _ in range(_NEWTON_STEPS):
        odds = (1 + np.tanh(x @ weights / 2)) / 2
        curvature = (x.T * (odds * (1 - odds))) @ x + np.eye(len(start))
        step = np.linalg.solve(curvature, x.T @ (odds - y) + weights - start)
        # A full step can overshoot where the prior is sure and wrong.
        weights = min((weights - step / 2**halvings for halvings in range(8)), key=loss)
    return weights
