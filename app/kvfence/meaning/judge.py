"""The second stage: whether the answer to one question answers another. In doubt, it does not."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise

from kvfence.meaning import english
from kvfence.meaning.language import MAX_CHARACTERS
from kvfence.meaning.local import LocalEmbedder
from kvfence.meaning.question import Question, Term, parse

_MAX_TERMS = 80
_SYNONYM_SIMILARITY = 0.8
_INTERCHANGEABLE = tuple(map(english.words, ("in on at of for", "about on of for", "to for", "with in on")))

_Terms = Sequence[Term]


def same_question(asked: str, stored: str, embedder: LocalEmbedder | None) -> bool:
    """Blocking: it embeds at most two words. Without an embedder, only listed synonyms match."""
    if max(len(asked), len(stored)) > MAX_CHARACTERS:
        return False
    one, other = parse(asked), parse(stored)
    if max(len(one.terms), len(other.terms)) > _MAX_TERMS or not _same_frame(one, other):
        return False
    if not one.terms and not one.literals:
        return asked.lower().strip("?!. ") == stored.lower().strip("?!. ")
    left, right = _joined(one.terms, other.terms), _joined(other.terms, one.terms)
    left, right = _without_idle(left, right), _without_idle(right, left)
    if len(left) != len(right) or _numbers(left) != _numbers(right):
        return False
    places = _align(left, right, embedder)
    return places is not None and _same_roles(left, right, places) and _same_order(left, right, places)


def _same_frame(one: Question, other: Question) -> bool:
    """What is asked, of when and of whom."""
    asks = {one.asks, other.asks}
    if len(asks) > 1 and asks not in ({(), ("what",)}, {(), ("how",)}):  # keywords ask "what" or "how"
        return False
    if one.moods != other.moods and not _mood_is_idle(one, other):
        return False
    persons = {one.persons, other.persons}
    return (
        one.literals == other.literals and one.tenses == other.tenses and (len(persons) == 1 or persons == {(), ("i",)})
    )


def _mood_is_idle(one: Question, other: Question) -> bool:
    """It is in "How can I" and "How should I", and is not in "Can I" and "Should I"."""
    asks = {*one.asks, *other.asks}
    return asks <= {"how", "where"} or (asks == {"what"} and not (one.moods and other.moods))


def _without_idle(terms: _Terms, others: _Terms) -> list[Term]:
    idle = english.IDLE - {other.key for other in others} if len(others) > 1 else frozenset()
    return [term for term in terms if term.key not in idle]


def _numbers(terms: _Terms) -> list[str]:
    return [term.key for term in terms if term.key[-1].isdigit()]


def _joined(terms: _Terms, others: _Terms) -> list[Term]:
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


def _align(left: _Terms, right: _Terms, embedder: LocalEmbedder | None) -> list[int] | None:
    """For each term on the left, the place of its match on the right. None if either side has content of its own."""
    runs = SequenceMatcher(None, [term.key for term in left], [term.key for term in right], autojunk=False)
    places = {start + step: to + step for start, to, size in runs.get_matching_blocks() for step in range(size)}
    free = sorted(set(range(len(right))) - set(places.values()))
    unmatched = []
    for place in sorted(set(range(len(left))) - set(places)):
        if same := [to for to in free if right[to].key == left[place].key]:
            places[place] = same[0]
            free.remove(same[0])
        else:
            unmatched.append(place)
    if unmatched:
        if len(unmatched) > 1 or not embedder or not _are_synonyms(left[unmatched[0]], right[free[0]], embedder):
            return None
        places[unmatched[0]] = free[0]
    return [places[place] for place in range(len(left))]


def _are_synonyms(one: Term, other: Term, embedder: LocalEmbedder) -> bool:
    """A model rates opposites and siblings as close as synonyms, so it only confirms two forms of one word."""
    short, long = sorted((one.text.lower(), other.text.lower()), key=len)
    if not (short + long).isalpha():
        return False
    cuts = [cut for cut in range(4, len(short) + 1) if short[:cut] == long[:cut]]
    if not any({short[cut:], long[cut:]} <= english.ENDINGS for cut in cuts):
        return False
    first, second = embedder.embed(short), embedder.embed(long)
    return first is not None and second is not None and float(first @ second) >= _SYNONYM_SIMILARITY


def _same_roles(left: _Terms, right: _Terms, places: list[int]) -> bool:
    """Each term has a like preposition and the same owner: "to Rome" is not "from Rome"."""
    pairs = [(term, right[to]) for term, to in zip(left, places, strict=True)]
    for one, other in pairs:
        if {one.text[-2:], other.text[-2:]} == {"ed", "ng"}:
            return False  # "bored", "boring"
        links = {one.link, other.link} - {"", "and"}
        if len(links) == 2 and not any(links <= group for group in _INTERCHANGEABLE):
            return False
        if links == {"from"} and one.link != other.link and not any(a.link == b.link == "to" for a, b in pairs):
            return False
    gains = {one.is_owner for one, other in pairs if one.is_owner != other.is_owner}
    moves = {one.link == "to" for one, other in pairs if (one.link == "to") != (other.link == "to")}
    return len(gains) < 2 and len(moves) < 2


def _is_mobile(term: Term) -> bool:
    """An action, a search operator such as "tag:x", or the "not" of "doesn't" may stand on either side of a word."""
    return term.key in english.ACTIONS or term.key == "not" or ":" in term.key


def _unpacks(compound: _Terms, phrase: _Terms) -> bool:
    """Prepositions turn a compound around: "car engine repair cost" is "cost of repair for a car engine"."""
    links = {term.link for term in phrase} - {""}
    return (
        all(term.is_adjacent for term in compound[1:]) and bool(links) and links <= {"of", "for", "on", "in", "about"}
    )


def _same_order(left: _Terms, right: _Terms, places: list[int]) -> bool:
    """A phrase may move. Two may not change places around a third, nor two words within a phrase."""
    for (previous, before), (term, after) in pairwise(zip(left, places, strict=True)):
        is_swap = after == before - 1 and term.is_adjacent and right[before].is_adjacent
        if is_swap and not any(map(_is_mobile, (previous, term, right[before], right[after]))):
            return False  # "milk chocolate"
        if term.key in english.NEGATIONS and after not in (0, before + 1):
            return False
    if _unpacks(left, right) or _unpacks(right, left):
        return True
    if sum(before > after for before, after in pairwise(places)) > 1:
        return False
    order: list[float] = []
    for term, to in zip(left, places, strict=True):
        if term.key == "or":
            continue
        # A preposition that stays while its object changes is the third thing: "Paris to Rome", "Rome to Paris".
        if term.link not in ("", "and"):
            same = [place for place, other in enumerate(right) if other.link == term.link]
            order += [min(same, key=lambda place: abs(place - to)) - 0.5] if same else []
        order.append(to)
    return not any(max(order[:at]) > order[at] > min(order[at:]) for at in range(1, len(order)))
