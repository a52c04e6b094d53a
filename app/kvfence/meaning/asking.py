"""Whether two questions ask for the same kind of answer. The model reads "What happens if I" as "How do I"."""

import re

from kvfence.meaning import english
from kvfence.meaning.alignment import Alignment, Terms
from kvfence.meaning.question import Question

_ASKS_AMOUNT = re.compile(r"\bhow (?:much|many|long|often|far|fast)\b", re.IGNORECASE)
# With one of these words, "what" or a keyword query asks as the adverb does: "what causes" is "why".
_SAID_WITH = {
    "why": english.keys("cause reason purpose significance make made lead led give gave"),
    "how": english.keys("""
        way method step process procedure approach strategy technique tip trick instruction guide
        formula format command like
    """),
    "when": english.keys("time date day month year"),
    "where": english.keys("place location origin source"),
}


def ask_alike(one: Question, other: Question, found: Alignment) -> bool:
    if one.other_moods != other.other_moods:
        return False
    if one.asks != other.asks and any(side.is_command and not side.asks for side in (one, other)):
        return False  # "Write a haiku" does not ask how to
    if _restates(one, found.only_left, other) or _restates(other, found.only_right, one):
        return one.mood == other.mood or _asks_for_a_way(one) or _asks_for_a_way(other)
    # Keywords ask either what or how.
    has_same_word = one.asks == other.asks or {one.asks, other.asks} in ({(), ("what",)}, {(), ("how",)})
    return has_same_word and (one.mood == other.mood or _mood_is_idle(one, other))


def _restates(plain: Question, own: Terms, asking: Question) -> bool:
    if not own or plain.asks not in ((), ("what",)) or len(asking.asks) != 1:
        return False
    if _ASKS_AMOUNT.search(asking.text):  # any noun may name an amount: "lifespan", "fee"
        return True
    return any(term.key in _SAID_WITH.get(asking.asks[0], ()) for term in own)


def _asks_for_a_way(question: Question) -> bool:
    return question.asks[:1] in (("how",), ("where",)) and not _ASKS_AMOUNT.search(question.text)


def _mood_is_idle(one: Question, other: Question) -> bool:
    """It is in "How can I" and "How should I", and is not in "Can I" and "Should I", nor in "How much can I"."""
    if one.mood and other.mood:
        return _asks_for_a_way(one) and _asks_for_a_way(other)
    asks = {*one.asks[:1], *other.asks[:1]}
    return asks <= {"how", "where"} or asks == {"what"}
