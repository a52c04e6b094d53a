"""Checks that two questions ask for the same kind of answer. The model confuses "What happens if" and "How do I"."""

import re

from kvfence.semantic.meaning import english
from kvfence.semantic.meaning.alignment import Alignment, Terms
from kvfence.semantic.meaning.question import Question

_ASKS_AMOUNT = re.compile(r"\bhow (?:much|many|long|often|far|fast)\b", re.IGNORECASE)
_FOLLOWS_DEGREE = english.AUXILIARIES | {"a", "an"}
# These words make "what" or a keyword query equivalent to the question word: "what causes" is "why".
_SAID_WITH = {
    "why": english.keys("""
        cause reason purpose significance explanation factor trigger motivate drive make made lead led give gave
    """),
    "how": english.keys("""
        way method step process procedure approach strategy technique tip trick instruction guide
        mechanism formula equation format syntax command recipe route direction solution remedy treatment measure
    """),
    "when": english.keys("date season period"),
    "where": english.keys("place location address"),
}
# Only grammar tells these patterns from "What is X?". The other question needs the same pattern or a listed word.
_KINDS_OF_WHAT = tuple(
    (re.compile(pattern, re.IGNORECASE), english.keys(words))
    for pattern, words in (
        (r"what happen", "happen effect impact consequence result outcome"),
        (
            r"what (?:(?:is|are) .* for|(?:does|do) (?!i ).* do|(?:an?|the) .* does)\W*$",
            "purpose function role use job duty effect",
        ),
        (r"what .* look like\W*$", "look appearance"),
        (r"what is in (?!.*\bwhat\b)", "contain content ingredient include made"),
    )
)


def ask_alike(one: Question, other: Question, found: Alignment) -> bool:
    if one.other_moods != other.other_moods:
        return False
    if one.asks != other.asks and any(side.is_command and not side.asks for side in (one, other)):
        return False  # "Write a haiku" does not ask how to
    if _restates(one, found.only_left, other) or _restates(other, found.only_right, one):
        return True
    return _have_like_question_words(one, other) and (one.mood == other.mood or _modals_are_neutral(one, other))


def _restates(plain: Question, own: Terms, asking: Question) -> bool:
    """Returns True if the unmatched words of `plain` express the question word of `asking`: "what causes", "why"."""
    if not own or plain.asks not in ((), ("what",)) or len(asking.asks) != 1:
        return False
    if plain.mood != asking.mood and (plain.mood or not _has_neutral_modal(asking)):
        return False
    named = {adverb for adverb, keys in _SAID_WITH.items() if any(term.key in keys for term in own)}
    if _asks_amount_or_degree(asking):  # any other noun may name an amount: "lifespan", "temperature"
        return not named and plain.words[:2] != ("what", "time")
    asks_for_effect = asking.asks == ("why",) and not {"do", "does", "did", "can"}.isdisjoint(plain.words[1:2])
    return asking.asks[0] in named and not asks_for_effect  # "What does diabetes cause?"


def _have_like_question_words(one: Question, other: Question) -> bool:
    if one.asks == other.asks == ("how",):
        return _asks_amount_or_degree(one) == _asks_amount_or_degree(other)
    # A keyword query, which has no question word, can mean either "what" or "how".
    if one.asks != other.asks and {one.asks, other.asks} not in ({(), ("what",)}, {(), ("how",)}):
        return False
    return all(
        pattern.match(second.text) or any(term.key in keys for term in second.terms)
        for first, second in ((one, other), (other, one))
        for pattern, keys in _KINDS_OF_WHAT
        if pattern.match(first.text)
    )


def _asks_amount_or_degree(question: Question) -> bool:
    """Returns True for "How hot is lava?", and False for "How paper is made"."""
    if _ASKS_AMOUNT.search(question.text):
        return True
    how, adjective, following = (*question.words, "", "", "")[:3]
    is_shaped_so = how == "how" and adjective not in english.FUNCTION_WORDS and following in _FOLLOWS_DEGREE
    return is_shaped_so and not any(term.is_passive for term in question.terms)


def _has_neutral_modal(question: Question) -> bool:
    """Returns True if the modal is immaterial: in "How can I" or "Where should I", not "Can I" or "How much can I"."""
    return question.asks[:1] in (("how",), ("where",)) and not _ASKS_AMOUNT.search(question.text)


def _modals_are_neutral(one: Question, other: Question) -> bool:
    if one.mood and other.mood:
        return _has_neutral_modal(one) and _has_neutral_modal(other)
    asks = {*one.asks[:1], *other.asks[:1]}
    return asks <= {"how", "where"} or asks == {"what"}
