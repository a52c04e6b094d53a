"""The second stage: whether the answer to one question answers another. In doubt, it does not.

Rules refuse what must never differ. The model is asked only about what they leave open, and cannot overrule them.
"""

from kvfence.meaning import english
from kvfence.meaning.alignment import Alignment, Terms, align
from kvfence.meaning.arrangement import same_arrangement
from kvfence.meaning.asking import ask_alike
from kvfence.meaning.entailment import EntailmentModel
from kvfence.meaning.language import MAX_CHARACTERS
from kvfence.meaning.question import Question, parse
from kvfence.meaning.rewording import may_be_rewording
from kvfence.meaning.voice import turns_around

_MAX_TERMS = 80
# Below this cosine similarity, a replaced word is often another thing: "standard shipping", "express shipping".
_NEAR = 0.8
_UNSAID_PERSONS = (("i",), ("me",), ("they",))


def same_question(asked: str, stored: str, model: EntailmentModel | None, similarity: float = 1) -> bool:
    """Blocking: it runs the model at most six times. Without one, only listed synonyms match."""
    if max(len(asked), len(stored)) > MAX_CHARACTERS:
        return False
    one, other = parse(asked), parse(stored)
    if max(len(one.terms), len(other.terms)) > _MAX_TERMS or not _same_frame(one, other):
        return False
    if not one.terms and not one.literals:
        return asked.lower().strip("?!. ") == stored.lower().strip("?!. ")
    found = align(one, other)
    if _numbers(found.left) != _numbers(found.right) or not _verbs_agree(one, other, found):
        return False
    if not same_arrangement(one, other, found) or turns_around(one, other, found):
        return False
    if found.is_reworded and not may_be_rewording(one, other, found):
        return False
    if not ask_alike(one, other, found):  # the last rule, since it alone needs the questions' plain text
        return False
    if not found.is_reworded:
        return not (found.has_moved and model and model.conflict(one.text, other.text))
    return (
        model is not None
        and _model_accepts_words(model, found.only_left, found.only_right, similarity)
        and model.are_equivalent(one.text, other.text)
    )


def _same_frame(one: Question, other: Question) -> bool:
    """Of when and of whom it is asked, and about which exact text."""
    fewer, more = sorted((one.persons, other.persons), key=len)
    is_own_trouble = one.asks == other.asks == ("why",) and "my" in one.words + other.words  # "Why is my water brown?"
    same_persons = fewer == more or (not fewer and more in _UNSAID_PERSONS and not is_own_trouble)
    return same_persons and one.literals == other.literals and one.tenses == other.tenses


def _verbs_agree(one: Question, other: Question, found: Alignment) -> bool:
    """With no auxiliary, the verb alone shows the tense: "Which European country owned Greenland?"."""
    words = {*one.words, *other.words}
    if not one.asks or not other.asks or "if" in words or words & english.AUXILIARIES:  # "if it vanished" is no past
        return True
    return all(english.is_past(ours.word) == english.is_past(theirs.word) for ours, theirs in found.pairs)


def _numbers(terms: Terms) -> list[str]:
    return [term.key for term in terms if term.key[-1].isdigit()]


def _model_accepts_words(model: EntailmentModel, ours: Terms, theirs: Terms, similarity: float) -> bool:
    """In a sentence the model overlooks one word that differs, such as "tenant" for "landlord". Alone, it sees it."""
    if not all(model.knows(term.word) for term in (*ours, *theirs)):
        return False
    if not ours or not theirs:
        return True
    must_be_synonyms = {(_phrase(ours), _phrase(theirs))} if similarity < _NEAR else set()
    if ours[0].opens and theirs[0].opens:  # an opening word may be the task
        must_be_synonyms.add((ours[0].word, theirs[0].word))
    if must_be_synonyms:
        return all(model.are_equivalent(*pair) for pair in must_be_synonyms)
    return not (len(ours) == len(theirs) == 1 and model.conflict(ours[0].word, theirs[0].word))


def _phrase(terms: Terms) -> str:
    return " ".join(term.word for term in terms)
