"""The second stage, after vector search: decides whether two questions share an answer, and says no in doubt.

Rules refuse what must never differ. The model is asked only about what they leave open, and cannot overrule them.
"""

import re
import unicodedata

from kvfence.semantic.meaning import english
from kvfence.semantic.meaning.alignment import Alignment, Terms, align
from kvfence.semantic.meaning.arrangement import same_arrangement
from kvfence.semantic.meaning.asking import ask_alike
from kvfence.semantic.meaning.english import FUNCTION_WORDS, words
from kvfence.semantic.meaning.entailment import EntailmentModel
from kvfence.semantic.meaning.question import Question, parse
from kvfence.semantic.meaning.rewording import may_be_rewording
from kvfence.semantic.meaning.voice import turns_around

_MAX_TERMS = 80
# Below this cosine similarity, a replaced word is often another thing: "standard shipping", "express shipping".
_HIGH_SIMILARITY = 0.8
_IMPLICIT_PERSONS = (("i",), ("me",), ("they",))
MAX_CHARACTERS = 2000
_MAX_KEYWORDS = 8
_WORD = re.compile(r"(?<![\w./-])[^\W\d_]+(?![\w/-]|\.\w)")
_ALSO_FOREIGN = words("a i in on an am as do me to so was will is of for at we be by my s t d m die also has her")
_FOREIGN = words("""
    el la los las una uno un que qué como cómo cuál cual donde dónde cuando quien por para con del es mi puedo y de
    le les une des du est sont je mon ma mes quel quelle quoi pourquoi où dans avec pour sur pas et au aux il vous
    der das den dem ein eine einen ist sind ich mein meine wie wo wer warum und nicht mit von für auf zu kann bitte
    di che della sono posso perché cosa è gli non o um uma não qual meu minha onde em da você
    het een van ik hoe wat waar niet mijn zijn voor hur vad jag och är att hvordan hvad hva jeg og ikke
    jak jest nie się czy jaka na je jsem mikä miten hogyan bir ve nasıl nedir için ne este cum și
    apa yang bagaimana saya dan cara untuk dengan ang ng mga ano kya hai kaise ka ki mein ni ya
""")


def same_question(asked: str, stored: str, model: EntailmentModel | None, similarity: float = 1) -> bool:
    """Blocks while it runs the model, at most six times. Without a model, only listed synonyms match."""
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
    if not ask_alike(one, other, found):  # This rule is last, since only it needs the costly `Question.text`.
        return False
    if not found.is_reworded:
        return not (found.has_moved and model and model.conflict(one.text, other.text))
    return (
        model is not None
        and _model_accepts_words(model, found.only_left, found.only_right, similarity)
        and model.are_equivalent(one.text, other.text)
    )


def _same_frame(one: Question, other: Question) -> bool:
    """Checks that the questions have the same tenses, persons and literals."""
    fewer, more = sorted((one.persons, other.persons), key=len)
    is_own_trouble = one.asks == other.asks == ("why",) and "my" in one.words + other.words  # "Why is my water brown?"
    same_persons = fewer == more or (not fewer and more in _IMPLICIT_PERSONS and not is_own_trouble)
    return same_persons and one.literals == other.literals and one.tenses == other.tenses


def _verbs_agree(one: Question, other: Question, found: Alignment) -> bool:
    """Compares the verbs' tenses where no auxiliary shows the tense: "Which European country owned Greenland?"."""
    words = {*one.words, *other.words}
    if not one.asks or not other.asks or "if" in words or words & english.AUXILIARIES:  # "if it vanished" is not past
        return True
    return all(english.is_past(ours.word) == english.is_past(theirs.word) for ours, theirs in found.pairs)


def _numbers(terms: Terms) -> list[str]:
    return [term.key for term in terms if term.key[-1].isdigit()]


def _model_accepts_words(model: EntailmentModel, ours: Terms, theirs: Terms, similarity: float) -> bool:
    """Judges the differing words alone, since in a sentence the model overlooks "tenant" for "landlord"."""
    if not all(model.knows(term.word) for term in (*ours, *theirs)):
        return False
    if not ours or not theirs:
        return True
    must_be_synonyms = {(_phrase(ours), _phrase(theirs))} if similarity < _HIGH_SIMILARITY else set()
    if ours[0].opens and theirs[0].opens:  # an opening word may be the task
        must_be_synonyms.add((ours[0].word, theirs[0].word))
    if must_be_synonyms:
        return all(model.are_equivalent(*pair) for pair in must_be_synonyms)
    return not (len(ours) == len(theirs) == 1 and model.conflict(ours[0].word, theirs[0].word))


def _phrase(terms: Terms) -> str:
    return " ".join(term.word for term in terms)


def is_comparable(text: str) -> bool:
    """Returns True for short English text. A few keywords count as English unless they have accents."""
    if len(text) > MAX_CHARACTERS:
        return False
    text = unicodedata.normalize("NFC", text)  # a combining accent would not count as a letter
    accented = {letter for letter in text if letter.isalpha() and not letter.isascii()}
    if not all(unicodedata.name(letter, "").startswith("LATIN") for letter in accented):
        return False
    found = _WORD.findall(text.lower())
    english = sum(word in FUNCTION_WORDS and word not in _ALSO_FOREIGN for word in found)
    # Past the first word, a capital marks a name: "Las Vegas".
    foreign = sum(word in _FOREIGN for word in _WORD.findall(text[:2].lower() + text[2:]))
    if english or foreign:
        return 2 * english > foreign
    has_grammar = not _ALSO_FOREIGN.isdisjoint(found)
    return any(map(str.isalpha, text)) and not accented and (has_grammar or len(found) <= _MAX_KEYWORDS)
