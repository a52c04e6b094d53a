"""Checks that the words two questions share have the same grammatical roles in both."""

from itertools import pairwise

from kvfence.semantic.meaning import contrast, english
from kvfence.semantic.meaning.alignment import Alignment, Terms
from kvfence.semantic.meaning.question import Question, Term

_YEAR_DIGITS = 4
_PARTICLES = english.words("up down out off back")
_DETERMINERS = english.ARTICLES | english.words("my your our his her their")
_STRANDED = frozenset((word,) for word in english.PREPOSITIONS | {"by"})
_INTERCHANGEABLE = tuple(map(english.words, ("in on at of for", "about on of", "with in on")))


def same_arrangement(one: Question, other: Question, found: Alignment) -> bool:
    checks = (_same_roles, _same_neighbors, _same_order)
    are_alike = all(check(found.left, found.right, found.places) for check in checks)
    return are_alike and not _drops_preposition(one, other, found) and _end_alike(one, other, found)


def _end_alike(one: Question, other: Question, found: Alignment) -> bool:
    """Compares final prepositions, which change what is asked: "Who sold it?", "Who was it sold to?"."""
    return one.words[-1:] == other.words[-1:] or not any(
        question.words[term.place + 1 :] in _STRANDED and (term.is_passive or {"is", "are"}.isdisjoint(question.words))
        for question, shared in ((one, found.left), (other, found.right))
        for term in shared[-1:]
    )


def _drops_preposition(one: Question, other: Question, found: Alignment) -> bool:
    """Detects a lost preposition that changes a verb's object: "pay for a contractor", "pay a contractor"."""
    for (our_verb, their_verb), (ours, theirs) in pairwise(found.pairs):
        link = ours.link or theirs.link
        if (ours.link and theirs.link) or link in ("", "and", "of"):
            continue
        if not (_are_consecutive(one, our_verb, ours) and _are_consecutive(other, their_verb, theirs)):
            continue
        is_same_noun = ours.word.endswith("ing") == theirs.word.endswith("ing")  # not "learn typing", "learn to type"
        are_verbs = _is_verb(one, our_verb) and _is_verb(other, their_verb)
        has_bare_object = _is_object(one, ours) if theirs.link else _is_object(other, theirs)
        if is_same_noun and (has_bare_object or (are_verbs and link != "about")):
            return True
    return False


def _are_consecutive(question: Question, first: Term, second: Term) -> bool:
    return (first.place, second.place) in pairwise(term.place for term in question.terms)


def _is_verb(question: Question, term: Term) -> bool:
    has_subject = term.opens or term.link == "to" or question.words[term.place - 1] in english.SUBJECTS
    return has_subject or term.word in _PARTICLES


def _is_object(question: Question, noun: Term) -> bool:
    """Returns True if only a determiner separates the noun from the content word before it."""
    *_, verb, determiner = ("", *question.words[: noun.place])
    return determiner in _DETERMINERS and verb not in english.FUNCTION_WORDS


def _same_sense(one: Term, other: Term) -> bool:
    """Returns False for forms that share a stem but not a meaning: "bored" and "boring", "Adams" and "Adam"."""
    short, long = sorted((one, other), key=lambda term: len(term.text))
    is_plural_name = long.word == f"{short.word}s" and (short.is_name or long.is_name) and not short.text.isupper()
    is_participle = english.is_participle(short.word)
    return not is_plural_name and not (is_participle and long.word.endswith("ing"))


def _like_links(one: Term, other: Term) -> bool:
    links = {one.link, other.link} - {"", "and"}
    if len(links) < 2:
        return True
    if one.key.isdigit() and len(one.key) != _YEAR_DIGITS:  # "in 4 hours", "for 4 hours"
        return False
    if links == {"to", "for"}:  # "to learn" is "for learning", and "to her" is not "for her"
        return one.word.endswith("ing") != other.word.endswith("ing")
    return any(links <= group for group in _INTERCHANGEABLE)


def _same_roles(left: Terms, right: Terms, places: list[int]) -> bool:
    """Checks that matched terms have compatible prepositions and the same owner: "to Rome" is not "from Rome"."""
    pairs = [(term, right[to]) for term, to in zip(left, places, strict=True)]
    if not all(_same_sense(*pair) and _like_links(*pair) for pair in pairs):
        return False
    loses_from = any({one.link, other.link} in ({"from", ""}, {"from", "and"}) for one, other in pairs)
    if loses_from and not any(one.link == other.link == "to" for one, other in pairs):
        return False
    gains = {one.is_owner for one, other in pairs if one.is_owner != other.is_owner}
    moves = {one.link == "to" for one, other in pairs if (one.link == "to") != (other.link == "to")}
    return len(gains) < 2 and len(moves) < 2


def _may_swap(one: Term, other: Term) -> bool:
    """Allows a verb to follow its object as a passive or a noun ("key generation"), and "not" to move."""
    if one.key == other.key and one.is_passive != other.is_passive:
        return one.word != other.word  # not "get a certified copy", "get a copy certified"
    return one.key == "not" or (one.key != other.key and contrast.are_forms(one.word, other.word))


def _unpacks(compound: Terms, phrase: Terms) -> bool:
    """Detects a compound reversed by prepositions: "car engine repair cost", "cost of repair for a car engine"."""
    # A verb with no subject also reverses a compound: "to replace a car battery" is "car battery replacement".
    verbs = [term for term in phrase if (term.opens or term.link == "to") and any(_may_swap(term, n) for n in compound)]
    links = {"of" if term in verbs else term.link for term in phrase} - {""}
    return (
        all(term.is_adjacent for term in compound[1:]) and bool(links) and links <= {"of", "for", "on", "in", "about"}
    )


def _same_neighbors(left: Terms, right: Terms, places: list[int]) -> bool:
    """Checks that no two words swap within a phrase, and that a negation stays with its word."""
    for (previous, before), (term, after) in pairwise(zip(left, places, strict=True)):
        is_swap = after == before - 1 and term.is_adjacent and right[before].is_adjacent
        if is_swap and not (_may_swap(previous, right[before]) or _may_swap(term, right[after])):
            return False  # "milk chocolate"
        if term.key in english.NEGATIONS and after not in (0, before + 1):
            return False
    return not any(_changes_head(left, right, places, at) for at in range(len(left) - 1))


def _changes_head(left: Terms, right: Terms, places: list[int], at: int) -> bool:
    """Detects a modifier that moves to another noun: "an old map of the town", "a map of the old town"."""
    to = places[at]
    if to + 1 == len(right) or left[at].is_adjacent or right[to].is_adjacent:
        return False
    has_moved = abs(to - at) > 1 and places[at + 1] != to + 1
    return has_moved and left[at + 1].is_adjacent and right[to + 1].is_adjacent


def _same_order(left: Terms, right: Terms, places: list[int]) -> bool:
    """Allows one phrase to move, but not two phrases to swap around a third."""
    if _unpacks(left, right) or _unpacks(right, left):
        return True
    if sum(before > after for before, after in pairwise(places)) > 1:
        return False
    order: list[float] = []
    for term, to in zip(left, places, strict=True):
        if term.key == "or":
            continue
        # A preposition that stays while its object changes counts as the third: "Paris to Rome", "Rome to Paris".
        if term.link not in ("", "and"):
            same = [place for place, other in enumerate(right) if other.link == term.link]
            order += [min(same, key=lambda place: abs(place - to)) - 0.5] if same else []
        order.append(to)
    return not any(max(order[:at]) > order[at] > min(order[at:]) for at in range(1, len(order)))
