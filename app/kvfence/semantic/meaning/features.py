"""What the learned score sees of two questions. A feature that is absent is 0."""

from collections.abc import Iterator
from itertools import combinations, pairwise
from math import log, log1p

from kvfence.semantic.meaning.difference import Difference
from kvfence.semantic.meaning.entailment import Reading

Features = dict[str, float]

# The fit pulls every weight equally towards its prior, so the many features of one kind are scaled down.
_WORD_SCALE, _EDIT_SCALE, _POOLED_SCALE = 0.6, 1.5, 0.4


def wording_features(difference: Difference) -> Features:
    tokens = difference.tokens
    shorter, longer = sorted(map(len, tokens))
    fewer, more = sorted(map(len, difference.unmatched_content))
    content = sum(token.is_content for side in difference.tokens for token in side)
    places = difference.shared_places()
    inversions = sum((a < b) != (c < d) for (a, c), (b, d) in combinations(places, 2))
    # A phrase that moves whole parts few neighbours, and two words that trade places part many.
    ranks = {place: rank for rank, place in enumerate(sorted(other for _, other in places))}
    parted = sum(ranks[after] != ranks[before] + 1 for (_, before), (_, after) in pairwise(places))
    terseness = max(sum(token.is_content for token in side) / len(side) for side in difference.tokens)
    ours, theirs = ([token.key for token in side if not token.is_content] for side in difference.unmatched)
    edits = list(_edits(difference))
    function_words = sorted((len(ours), len(theirs)))
    first, second = ({token.key: token.text.lower() for token in side} for side in difference.tokens)
    inflected = [(first[key], second[key]) for key in first.keys() & second.keys() if first[key] != second[key]]
    named = (token for side in (0, 1) for token in difference.unmatched_content[side] if token != tokens[side][0])
    return {
        "bias": 3,
        "length": log1p(longer),
        "length ratio": shorter / max(longer, 1),
        "words in order": difference.matcher.ratio(),
        "fewer new content words": log1p(fewer),
        "more new content words": log1p(more),
        "share of new content words": (fewer + more) / max(content, 1),
        "same content words": more == 0,
        "only added": fewer == 0 < more,
        "one replaced": fewer == more == 1,
        "replacements": len(difference.replacements),
        "same frame": fewer > 0 == function_words[1],
        "new name": any(token.text[0].isupper() for token in named),
        "fewer new function words": log1p(function_words[0]),
        "more new function words": log1p(function_words[1]),
        "inversions": log1p(inversions),
        "parted neighbours": log1p(parted),
        "one phrase moved": parted == 1,
        "terseness": terseness,
        "keywords moved": (terseness == 1) * log1p(parted),
        "only moved": more == function_words[1] == 0 and list(first) != list(second),
        "inflected": len(inflected),
        "past": any(one.endswith("ed") != other.endswith("ed") for one, other in inflected),
        **{f"word {token.key}": _WORD_SCALE for side in difference.unmatched for token in side},
        "edits": log1p(len(edits)),
        **dict.fromkeys(edits, _EDIT_SCALE),
        **{f"only {edit}": 2 * _EDIT_SCALE for edit in edits if len(edits) == 1},
    }


def _edits(difference: Difference) -> Iterator[str]:
    """Names each change, with the function word before it, as in "how: can / do"."""
    for kind, start, end, other_start, other_end in difference.matcher.get_opcodes():
        spans = difference.tokens[0][start:end], difference.tokens[1][other_start:other_end]
        if kind != "equal":
            before = "^" if not start else "*" if (last := difference.tokens[0][start - 1]).is_content else last.key
            yield f"{before}: " + " / ".join(sorted(" ".join(token.key for token in span) for span in spans))


def entailment_features(whole: Reading, alone: list[Reading], is_lone_change: bool) -> Features:
    """`alone` has the readings of the replaced words, out of their questions and in both orders."""
    features = {
        "entailment": whole.entailment,
        "entailment odds": _logit(whole.entailment),
        "contradiction odds": _logit(whole.contradiction),
    }
    if alone:
        least, most = (pick(one.entailment for one in alone) for pick in (min, max))
        features |= {"alone": 1, "alone, least entailment": _logit(least), "alone, most entailment": _logit(most)}
        features["alone, contradiction"] = _logit(max(one.contradiction for one in alone))
        features["lone word's entailment"] = 2 * is_lone_change * least
    return features


def cosine_features(similarity: float) -> Features:
    return {"cosine": 10 * (similarity - 0.85), "cosine odds": 3 * _logit(min(similarity, 0.995))}


def pooled_features(whole: Reading) -> Features:
    return {f"pooled {place}": _POOLED_SCALE * value for place, value in enumerate(whole.pooled)}


def _logit(probability: float) -> float:
    return log(max(probability, 1e-4) / max(1 - probability, 1e-4)) / 3
