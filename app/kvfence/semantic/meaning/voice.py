"""Checks who acts and who is acted on. The model reads "Why are wolves hunted?" as "Why do wolves hunt?"."""

from kvfence.semantic.meaning import english
from kvfence.semantic.meaning.alignment import Alignment
from kvfence.semantic.meaning.question import Question, Term

_OPENING_WORDS = 4
_DO = english.words("do does did")
_MODALS = english.words("can could will would should")
_DO_OR_MODAL = _DO | _MODALS
_ANYONE = english.SUBJECTS | {"people"}
# These verbs mean the same in the active and the passive: "forms", "is formed".
_EITHER_VOICE = english.stems("form spread develop")


def turns_around(one: Question, other: Question, found: Alignment) -> bool:
    if _patient_becomes_agent(one, other) or _patient_becomes_agent(other, one):
        return True
    if not found.has_moved and any(_is_flipped(*pair, other) or _is_flipped(*pair[::-1], one) for pair in found.pairs):
        return True
    kinds = {_kind_of_subject(one), _kind_of_subject(other)} - {None}
    if kinds == {"noun"} and all(_MODALS.intersection(side.words[1:2]) for side in (one, other)):
        return any(found.places[:1])  # "What can dogs eat?", "What can eat dogs?"
    if len(kinds) < 2 or "how" in one.asks + other.asks:  # after "how", the subject changes harmlessly
        return False
    return "question word" in kinds or found.has_moved  # "Who taught Plato?", "Who did Plato teach?"


def _is_flipped(passive: Term, active: Term, question: Question) -> bool:
    """Returns True for "if my dog is attacked" and "if my dog attacks", but not "is used" and "do people use"."""
    if not passive.is_passive or english.verb_key(passive.word) != active.key or english.is_participle(active.word):
        return False
    return active.key not in _EITHER_VOICE and question.words[active.place - 1] not in _ANYONE


def _kind_of_subject(question: Question) -> str | None:
    opening = question.words[:_OPENING_WORDS]
    if opening[:1] in (("who",), ("what",), ("which",)):
        if english.AUXILIARIES.isdisjoint(opening) and english.FUNCTION_WORDS.isdisjoint(opening[1:2]):
            return "question word"
        helpers = [place for place, word in enumerate(opening) if word in (_DO_OR_MODAL if place == 1 else _DO)]
    else:
        helpers = [0] if opening and opening[0] in _DO_OR_MODAL else []
    if not helpers:
        return None
    return "noun" if english.SUBJECTS.isdisjoint(question.words[helpers[0] + 1 :][:1]) else "pronoun"


def _patient_becomes_agent(passive: Question, active: Question) -> bool:
    verb = _passive_verb(passive)
    if not verb or _passive_verb(active):
        return False
    action = english.verb_key(verb.word)
    if action in _EITHER_VOICE or all(term.key != action for term in active.terms):
        return False
    patients = {term.key for term in passive.terms if term.place < verb.place}
    patients |= english.SUBJECTS.intersection(passive.words[: verb.place][-2:])
    return _agent(active) in (patients or {action})


def _passive_verb(question: Question) -> Term | None:
    return next((term for term in question.terms if term.is_passive), None)


def _agent(question: Question) -> str | None:
    """Returns the subject: a pronoun after the first auxiliary, or else the first term (after "do", if any)."""
    words, start = question.words, 0
    if auxiliaries := [place for place, word in enumerate(words[:-1]) if word in english.AUXILIARIES]:
        first = auxiliaries[0]
        if words[first + 1] in english.SUBJECTS:
            return words[first + 1]
        start = first if words[first] in _DO else 0
    return next((term.key for term in question.terms if term.place >= start and term.key != "not"), None)
