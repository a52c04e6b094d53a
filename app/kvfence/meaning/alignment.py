"""Pairs each content word of one question with one of the other: by spelling, and then by the model's reading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import product

from kvfence.meaning import contrast, english
from kvfence.meaning.local import LocalEmbedder, Reading
from kvfence.meaning.question import Question, Term

# Cosine similarities, chosen on benchmarks/data/question_pairs.csv with the default model.
_SYNONYM = 0.82
_REDUNDANT_WORD = 0.5
_REDUNDANT_QUESTION = 0.94
_MAX_SYNONYMS = 2

Terms = Sequence[Term]
_Matches = dict[Term, Term]


@dataclass(frozen=True, slots=True)
class Alignment:
    left: Terms
    right: Terms
    places: list[int]
    """For each term on the left, the place of its match on the right."""


def align(one: Question, other: Question, embedder: LocalEmbedder | None) -> Alignment | None:
    """None if either has content of its own. Runs the model once on each question, if spelling leaves a few words."""
    left, right = _joined(one.terms, other.terms), _joined(other.terms, one.terms)
    left, right = _without_idle(left, right), _without_idle(right, left)
    matches = _by_spelling(left, right)
    if not len(left) == len(right) == len(matches):
        if not embedder or one.sentences != other.sentences or not _may_differ_in_wording(left, right, matches):
            return None
        first, second = embedder.read(one.words), embedder.read(other.words)
        if not first or not second or not (matches := _by_meaning(left, right, matches, first, second)):
            return None
    ours, theirs = _unmatched(left, right, matches)
    ranks = {term: rank for rank, term in enumerate(term for term in right if term not in theirs)}
    places = [ranks[matches[term]] for term in left if term in matches]
    return Alignment(_without(left, ours), _without(right, theirs), places)


def _joined(terms: Terms, others: Terms) -> list[Term]:
    """Makes one term of "set up" or "United States" where the other question has "setup" or "US"."""
    wanted = {other.text.lower(): other for other in others if other.key not in {term.key for term in terms}}
    joined, place = [], 0
    while place < len(terms):
        term, length = terms[place], 1
        for size in (2, 3, 4):
            run = [part.text.lower() for part in terms[place : place + size]]
            short = wanted.get("".join(part[0] for part in run))
            whole = wanted.get("".join(run)) or (short if short and short.text.isupper() else None)
            if whole and len(run) == size and "".join(run).isalpha():
                term, length = replace(term, key=whole.key), size
        joined.append(term)
        place += length
    return joined


def _without_idle(terms: Terms, others: Terms) -> list[Term]:
    idle = english.IDLE - {other.key for other in others} if len(others) > 1 else frozenset()
    return _without(terms, [term for term in terms if term.key in idle])


def _without(terms: Terms, dropped: Terms) -> list[Term]:
    """A dropped word hands its preposition on: "from my own bank" stays "from bank"."""
    kept = list(terms)
    for place, term in enumerate(terms[1:], 1):
        if terms[place - 1] in dropped and term.is_adjacent:
            before = kept[place - 1]
            kept[place] = replace(term, link=before.link, is_adjacent=before.is_adjacent)
    return [new for old, new in zip(terms, kept, strict=True) if old not in dropped]


def _unmatched(left: Terms, right: Terms, matches: _Matches) -> tuple[Terms, Terms]:
    taken = set(matches.values())
    return [term for term in left if term not in matches], [term for term in right if term not in taken]


def _by_spelling(left: Terms, right: Terms) -> _Matches:
    """Runs first, so that a repeated word is paired with the one in its own phrase."""
    runs = SequenceMatcher(None, [term.key for term in left], [term.key for term in right], autojunk=False)
    matches = {left[at + step]: right[to + step] for at, to, size in runs.get_matching_blocks() for step in range(size)}
    for one, other in product(*_unmatched(left, right, matches)):
        if one.key == other.key and one not in matches and other not in matches.values():
            matches[one] = other
    return matches


def _may_differ_in_wording(left: Terms, right: Terms, matches: _Matches) -> bool:
    """Few words are unmatched, and none is a name, a number or another word that only its own spelling matches."""
    ours, theirs = _unmatched(left, right, matches)
    fewer, more = sorted((len(ours), len(theirs)))
    is_fixed = any(term.is_name or contrast.is_exact(term.text.lower()) for term in (*ours, *theirs))
    return bool(matches) and fewer <= _MAX_SYNONYMS and more - fewer <= 1 and not is_fixed


def _by_meaning(left: Terms, right: Terms, spelled: _Matches, first: Reading, second: Reading) -> _Matches:
    """Adds each word's best match. Empty if any content is left over."""
    matches, candidates = dict(spelled), product(*_unmatched(left, right, spelled))
    for one, other in sorted(candidates, key=lambda pair: -first.likeness(pair[0].place, second, pair[1].place)):
        if one not in matches and other not in matches.values() and _are_synonyms(one, first, other, second):
            matches[one] = other
    match _unmatched(left, right, matches):
        case [], []:
            return matches
        case [extra], [] if _is_redundant(extra, first, right, second):
            return matches
        case [], [extra] if _is_redundant(extra, second, left, first):
            return matches
    return {}


def _are_synonyms(one: Term, first: Reading, other: Term, second: Reading) -> bool:
    words = one.text.lower(), other.text.lower()
    # A rare word is read in pieces, and so resembles any word with the same pieces.
    are_known = first.is_whole[one.place] and second.is_whole[other.place]
    may_match = contrast.are_forms(*words) or (are_known and not contrast.may_contrast(*words))
    return may_match and first.likeness(one.place, second, other.place) >= _SYNONYM


def _is_redundant(term: Term, reading: Reading, others: Terms, other: Reading) -> bool:
    """It echoes a word of the other question, and barely moves its own: "capital city"."""
    # An adverb says how to answer, and a word with an opposite narrows the subject: "briefly", "big".
    if term.text.endswith("ly") or contrast.has_opposite(term.text.lower()) or not reading.is_whole[term.place]:
        return False
    echo = max(reading.likeness(term.place, other, match.place) for match in others)
    return echo >= _REDUNDANT_WORD and float(reading.vector @ other.vector) >= _REDUNDANT_QUESTION
