"""The second stage, after vector search: decides whether two questions share an answer.

Vetoes refuse what must never differ. A learned score judges the rest, and cannot overrule them.
"""

import hashlib
from math import inf
from statistics import mean

from kvfence.semantic.meaning import features
from kvfence.semantic.meaning.difference import Difference
from kvfence.semantic.meaning.entailment import EntailmentModel, Reading
from kvfence.semantic.meaning.weights import Basis, Weights
from kvfence.semantic.meaning.wording import Token

Evidence = dict[Basis, features.Features]

MAX_WORDS = 160
MIN_ENTAILMENT_ALONE = 0.3
_MAX_READ_ALONE, _MAX_WORDS_ALONE = 2, 2
SURE_MARGIN = 1
"""A pair whose wording alone passes by this much is spared the model."""


class Judge:
    """Calls block while the entailment model runs, at most once for a pair. They are thread-safe, and keep nothing."""

    def __init__(self, weights: Weights, entailment: EntailmentModel | None, embedder_identity: bytes) -> None:
        self.weights, self.entailment = weights, entailment
        self.models = hashlib.sha256(embedder_identity + (entailment.identity if entailment else b"")).hexdigest()[:32]

    def same_question(self, one: str, other: str, similarity: float) -> bool:
        difference = Difference(one, other)
        return difference.is_only_spelling or self.margin(self.evidence(difference, similarity)) >= 0

    def margin(self, evidence: Evidence) -> float:
        """Returns how far the score is above its cut. The cosine and the pooled vector need the models of the fit."""
        usable = Basis if self.models == self.weights.models else (Basis.WORDING, Basis.ENTAILMENT)
        return verdict({b: self.weights.scorers[b].margin(evidence[b]) for b in usable if b in evidence})

    def evidence(self, difference: Difference, similarity: float, *, in_full: bool = False) -> Evidence:
        """Returns nothing after a veto. A fit needs it in full, which runs the model even where the wording decides."""
        if max(map(len, difference.tokens)) > MAX_WORDS or difference.is_vetoed:
            return {}
        wording, cosine = features.wording_features(difference), features.cosine_features(similarity)
        # With no model to vouch for it, a new content word is refused.
        evidence = {} if any(difference.unmatched_content) else {Basis.WORDING: wording}
        is_sure = self.margin(evidence) >= SURE_MARGIN
        if self.entailment is None or (is_sure and not in_full):
            return evidence
        evidence[Basis.SCREEN], screen = wording | cosine, self.weights.scorers[Basis.SCREEN]
        if not in_full and self.models == self.weights.models and screen.margin(evidence[Basis.SCREEN]) < 0:
            return evidence
        if not (readings := _read(self.entailment, difference)):
            return evidence if is_sure else {}
        entailed = wording | features.entailment_features(readings[0], readings[1:], difference.is_lone_change)
        pooled = features.pooled_features(readings[0])
        return evidence | {Basis.ENTAILMENT: entailed, Basis.MODELS: entailed | cosine | pooled}


def verdict(margins: dict[Basis, float]) -> float:
    """A sure wording decides, then a screen that refuses, then the score that has seen most."""
    if margins.get(Basis.WORDING, 0) >= SURE_MARGIN:
        return margins[Basis.WORDING]
    scores = [margins[basis] for basis in Basis if basis in margins and basis is not Basis.SCREEN]
    return scores[-1] if scores and margins.get(Basis.SCREEN, 0) >= 0 else -inf


def _read(model: EntailmentModel, difference: Difference) -> list[Reading] | None:
    """Reads the questions, and then their replaced words. Returns None if the model cannot vouch for a lone word."""
    lone = [token for side in difference.unmatched_content for token in side] if difference.is_lone_change else []
    # A rare word is read in pieces, so the model may confuse two drugs, or overlook a made-up word.
    if not all(model.knows(token.text.lower()) for token in lone):
        return None
    readings = model.read([difference.premise_and_hypothesis, *_replaced_words(difference)])
    if lone and readings and readings[1:] and mean(one.entailment for one in readings[1:]) < MIN_ENTAILMENT_ALONE:
        return None
    return readings


def _replaced_words(difference: Difference) -> list[tuple[str, str]]:
    """They are read alone, in both orders, since within a question the model overlooks tenant for landlord."""
    short = [pair for pair in difference.replacements if max(map(len, pair)) <= _MAX_WORDS_ALONE][:_MAX_READ_ALONE]
    return [(_phrase(one), _phrase(other)) for pair in short for one, other in (pair, pair[::-1])]


def _phrase(tokens: list[Token]) -> str:
    return " ".join(token.text.lower() for token in tokens)
