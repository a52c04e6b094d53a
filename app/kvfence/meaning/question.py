"""A question taken apart into what the second stage compares."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from kvfence.meaning import english
from kvfence.meaning.literals import split_literals
from kvfence.meaning.phrasing import plain

_TOKEN = re.compile(r"'s\b|(?<!\w)[-.]?\d+(?:[.,:/-]\d+)*|(?:(?<!\w)\.)?\w+(?:[.:@]\w+)*[+#]*|[^\w\s.,;:?!()'\"/–—-]")
_SENTENCE_END = re.compile(r"(?:[?!;:]|(?<!\bvs)(?<!\.\w)\.)\s+\w")  # not in "vs." or "U.S."
_CLAUSE_OPENING = re.compile(r"(?:^\W*|[,.:;?!] )(\w+)")
_VERSUS = re.compile(r"(?i)\b(?:vs|versus)\b")
_ASKS_FOR_MINE = re.compile(r"(?i)wh(?!y)\w+ (?:(?:is|are|was|were) my\b|my .* (?:is|are|was|were)\W*$)")
_STRAIGHT_QUOTES = str.maketrans("‘’“”−", "''\"\"-")
# An object is not its subject: "Do I owe the bank?", "Does the bank owe me?"
_PRONOUNS = "i my myself we our, me, you your yourself, he his, him, she her, they their, them, someone anyone"
_PERSONS = {word: group[0] for group in map(str.split, _PRONOUNS.split(",")) for word in group}
_BE = english.words("is are am was were be been being get gets got getting feel feels become becomes")
_POLITE = english.FILLERS | english.words("can could would will you")
_ENDS_ASKING = english.AUXILIARIES | english.SUBJECTS | english.QUESTION_WORDS | english.words("to if that while")
_REACH = 10  # words from "have" to its participle
_TENSES = {"was": "past", "were": "past", "did": "past", "had": "past", "will": "future", "has": "have", "have": "have"}
_MOODS = {"can": "can", "could": "can", "should": "should", "shall": "should", "would": "would"}


@dataclass(frozen=True, slots=True)
class Term:
    """A content word."""

    text: str
    key: str
    link: str
    """The preposition that leads to it, "and", or nothing."""
    is_adjacent: bool
    """It directly follows the term before it."""
    is_owner: bool
    is_unit: bool
    """It directly follows a number."""
    is_passive: bool
    """It is a participle, after a form of "be" or "get"."""
    opens: bool
    """At most "please" or "can you" comes before it."""
    place: int
    """Among the question's words."""

    @property
    def word(self) -> str:
        return self.text.lower()

    @property
    def is_name(self) -> bool:
        """By its capitals, apart from the one that starts a question."""
        letters = self.text if self.place else self.text[1:]
        return letters != letters.lower()


@dataclass(frozen=True)
class Question:
    original: str
    literals: tuple[str, ...]
    """What must recur exactly: quoted text, code, and the "vs" of a comparison."""
    sentences: int
    words: tuple[str, ...]
    terms: tuple[Term, ...]
    asks: tuple[str, ...]
    """Its question words, or "whether"."""
    tenses: frozenset[str]
    mood: str
    """Of the modal that its first question word leads to, if any."""
    other_moods: frozenset[str]
    persons: tuple[str, ...]

    @cached_property
    def text(self) -> str:
        """With its way of asking made plain. Most pairs that differ are refused without it."""
        return plain(self.original)

    @property
    def is_command(self) -> bool:
        """A content word opens it, and an article or the like follows: "Critique the plan"."""
        first, second = (*self.terms, None, None)[:2]
        return bool(first and second and first.opens and not second.is_adjacent and not second.link)


def parse(text: str) -> Question:
    text = unicodedata.normalize("NFC", text).translate(_STRAIGHT_QUOTES).strip()
    literals, prose = split_literals(text)
    prose = plain(prose)
    tokens = _TOKEN.findall(prose.lower() if prose.isupper() else prose)
    words = tuple(map(str.lower, tokens))
    grammar_at = {place: word for place, word in enumerate(words) if _is_grammar(tokens, place)}
    grammar = list(grammar_at.values())
    asks = tuple({"which": "what", "whom": "who"}.get(w, w) for w in grammar if w in english.QUESTION_WORDS)
    if _is_yes_or_no(prose, asks):
        asks = ("whether best" if "best" in tokens else "whether", *asks)  # "Is it good?" asks less
    if _VERSUS.search(prose):
        literals += ("vs",)
    if english.AUXILIARIES.isdisjoint(grammar) and _opens_in_past(tokens[:3]):
        grammar.append("did")
    persons = [_PERSONS[word] for word in grammar if word in _PERSONS]
    if _ASKS_FOR_MINE.match(prose):
        persons.append("mine")  # "What is my credit score?" does not ask what one is
    return Question(
        text,
        literals,
        len(_SENTENCE_END.findall(prose)) + 1,
        words,
        _terms(tokens, grammar_at),
        tuple(dict.fromkeys(asks)),
        frozenset(_TENSES[word] for word in grammar if word in _TENSES),
        *_moods(words, grammar_at),
        tuple(dict.fromkeys(persons)),
    )


def _is_yes_or_no(prose: str, asks: tuple[str, ...]) -> bool:
    """An auxiliary opens it, or opens a later clause where there is no question word: "In Python, can I"."""
    first, *later = _CLAUSE_OPENING.findall(prose.lower()) or [""]
    return first in english.AUXILIARIES or not (asks or english.AUXILIARIES.isdisjoint(later))


def _moods(words: tuple[str, ...], grammar_at: dict[int, str]) -> tuple[str, frozenset[str]]:
    """In "Which form should I use if I can vote?", "should" is how it asks, and "can" is what it asks about."""
    moods = {at: _MOODS[word] for at, word in grammar_at.items() if word in _MOODS}
    start = next((at for at, word in enumerate(words) if word in english.QUESTION_WORDS), len(words))
    end = next((at for at in range(start + 1, len(words)) if words[at] in _ENDS_ASKING), len(words))
    return moods.pop(end, ""), frozenset(moods.values())


def _opens_in_past(opening: list[str]) -> bool:
    """As "Who owned" and "Which country owned" do, and "Who owns United" does not."""
    if len(opening) < 2 or opening[0].lower() not in ("who", "what", "which") or opening[1] in english.FUNCTION_WORDS:
        return False
    return any(word.islower() and english.is_past(word) for word in opening[1:])


def _is_grammar(tokens: list[str], place: int) -> bool:
    token = tokens[place]
    before, after = tokens[place - 1] if place else "", "".join(tokens[place + 1 : place + 2])
    if token.lower() not in english.FUNCTION_WORDS:
        return token == "'s"
    if token == "I":  # "Elizabeth I"
        return not (place > 1 and before.istitle() and before.lower() not in english.FUNCTION_WORDS)
    if token in ("has", "have"):
        return after not in english.ARTICLES and _is_perfect(tokens, place)
    is_name = token.isupper() and (place > 0 or len(token) > 1)  # "vitamin A", "the WHO"
    is_noun = before.lower() in ("a", "an", "the") or (token == "a" and not after)  # "a for loop", "hepatitis a"
    return not (is_name or is_noun or (token == "am" and before[-1:].isdigit()))


def _is_perfect(tokens: list[str], place: int) -> bool:
    """In "Does it have heated seats?" and "Which cars have sunroofs?", "have" is the main verb."""
    later = [word for word in tokens[place + 1 : place + _REACH] if word not in english.FILLERS]
    has_participle = (
        "been" in later or any(map(english.is_participle, later)) or bool(english.UNCHANGING & {*later[:1]})
    )
    return has_participle and {"do", "does"}.isdisjoint(map(str.lower, tokens[:place]))


def _terms(tokens: list[str], grammar_at: dict[int, str]) -> tuple[Term, ...]:
    terms: list[Term] = []
    link, is_adjacent = "", False
    for place, token in enumerate(tokens):
        word = token.lower()
        if place in grammar_at:
            is_adjacent = False
            if word in english.PREPOSITIONS or word == "and":
                link = "from" if word == "of" and terms and terms[-1].word == "out" else word.replace("into", "to")
            continue
        if word in ("vs", "versus"):
            link, is_adjacent = "and", False
            continue
        is_unit = is_adjacent and terms[-1].key[-1].isdigit()
        is_owner = link == "of" or _opens_possessive(tokens, place, is_adjacent and terms[-1].is_name)
        opens = not terms and _POLITE.issuperset(map(str.lower, tokens[:place]))
        is_passive = english.is_participle(word) and _follows_be(tokens[:place])
        terms.append(Term(token, _key(token, is_unit), link, is_adjacent, is_owner, is_unit, is_passive, opens, place))
        link, is_adjacent = "", True
    return tuple(terms)


def _opens_possessive(tokens: list[str], place: int, follows_name: bool) -> bool:
    """A name of several words is marked on its first, as it is after "of": "New Zealand's"."""
    if not tokens[place].istitle():
        return tokens[place + 1 : place + 2] == ["'s"]
    return not follows_name and next(dropwhile(str.istitle, tokens[place:]), None) == "'s"


def _follows_be(earlier: list[str]) -> bool:
    """After an article or a preposition, a participle is an adjective: "What is a used car worth?"."""
    return not _BE.isdisjoint(map(str.lower, earlier)) and earlier[-1] not in english.ARTICLES | english.PREPOSITIONS


def _key(token: str, is_unit: bool) -> str:
    word = token.lower()
    if "_" in token or (is_unit and word[1:] in ("b", "bps", "w", "wh")):  # Mb is not MB
        return token
    return english.key(word)
