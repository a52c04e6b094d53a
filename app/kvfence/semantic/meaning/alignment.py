"""Pairs the content words of one question with those of another, by their spelling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import product

from kvfence.semantic.meaning import contrast, english
from kvfence.semantic.meaning.question import Question, Term

Terms = Sequence[Term]
_Matches = dict[Term, Term]


@dataclass(frozen=True, slots=True)
class Alignment:
    left: Terms
    right: Terms
    """`left` and `right` hold only the terms that have a match."""
    places: list[int]
    """For each term in `left`, the index of its match in `right`."""
    only_left: Terms
    only_right: Terms

    @property
    def pairs(self) -> list[tuple[Term, Term]]:
        return [(term, self.right[to]) for term, to in zip(self.left, self.places, strict=True)]

    @property
    def has_moved(self) -> bool:
        return self.places != sorted(self.places)

    @property
    def is_reworded(self) -> bool:
        """True if a term is unmatched, or is matched by another part of speech."""
        return bool(self.only_left or self.only_right) or any(one.key != other.key for one, other in self.pairs)


def align(one: Question, other: Question) -> Alignment:
    left, right = _joined(one.terms, other.terms), _joined(other.terms, one.terms)
    left, right = _without_redundant(left, right), _without_redundant(right, left)
    matches = _by_spelling(left, right)
    ours, theirs = _unmatched(left, right, matches)
    ranks = {term: rank for rank, term in enumerate(term for term in right if term not in theirs)}
    places = [ranks[matches[term]] for term in left if term in matches]
    return Alignment(_without(left, ours), _without(right, theirs), places, ours, theirs)


def _joined(terms: Terms, others: Terms) -> list[Term]:
    """Makes one term of "set up" or "United States" where the other question has "setup" or "US"."""
    wanted = {other.word: other for other in others if other.key not in {term.key for term in terms}}
    joined, place = [], 0
    while place < len(terms):
        term, length = terms[place], 1
        for size in (2, 3, 4):
            run = [part.word for part in terms[place : place + size]]
            short = wanted.get("".join(part[0] for part in run))
            whole = wanted.get("".join(run)) or (short if short and short.text.isupper() else None)
            if whole and len(run) == size and "".join(run).isalpha():
                term, length = replace(term, key=whole.key), size
        joined.append(term)
        place += length
    return joined


def _without_redundant(terms: Terms, others: Terms) -> list[Term]:
    """Drops redundant words, unless there is a negation: "not printing properly" is not "not printing"."""
    if len(others) < 2 or any(term.key in english.NEGATIONS for term in terms):
        return list(terms)
    idle = english.IDLE - {other.key for other in others}
    return _without(terms, [term for term in terms if term.key in idle])


def _without(terms: Terms, dropped: Terms) -> list[Term]:
    """Removes terms, passing a removed term's preposition to the next: "from my own bank" becomes "from bank"."""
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
    # Runs of words are matched first, so that a repeated word is paired with the one in its own phrase.
    runs = SequenceMatcher(None, [term.key for term in left], [term.key for term in right], autojunk=False)
    matches = {left[at + step]: right[to + step] for at, to, size in runs.get_matching_blocks() for step in range(size)}
    for is_match in (_same_key, _same_root):
        for one, other in product(*_unmatched(left, right, matches)):
            if one not in matches and other not in matches.values() and is_match(one, other):
                matches[one] = other
    return matches


def _same_key(one: Term, other: Term) -> bool:
    return one.key == other.key


def _same_root(one: Term, other: Term) -> bool:
    return not (one.is_name or other.is_name) and contrast.are_forms(one.word, other.word)
