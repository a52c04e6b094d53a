"""A question taken apart into what the second stage compares."""

import re
import unicodedata
from dataclasses import dataclass

from kvfence.meaning import english
from kvfence.meaning.phrasing import plain

_QUOTED = re.compile(r"""```.*?```|`[^`]+`|"[^"]+"|(?<!\w)'[^']+'(?!\w)|(?<=\n).+""", re.DOTALL)
_CODE = re.compile(r"[={}\[\]<>|&^*\\]|\w\(|^[-+/]$|^--?[A-Za-z]|\d!|^[a-z][-+/]\w$|\d\)?[-+/]\(|\d\)[-+/]")
# In these tasks the wording is the subject, down to the last article.
_ABOUT_WORDING = re.compile(
    r"\b(?:translate|proofread|rewrite|rephrase|paraphrase|spell|repeat|echo|say|grammatical\w*|"
    r"(?:this|the|following) sentence|"
    r"(?:fix|check|correct) (?:\w+ )?(?:grammar|spelling)|(?:many|count the) (?:words|letters|characters))\b",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"'s\b|(?<!\w)[-.]?\d+(?:[.,:/-]\d+)*|(?<!\w)\.?\w+(?:[.:@]\w+)*[+#]*|[^\w\s.,;:?!()'\"/–—-]")
_SENTENCE_END = re.compile(r"(?:[?!;:]|(?<!\bvs)(?<!\.\w)\.)\s+\w")  # not in "vs." or "U.S."
_CLAUSE_OPENING = re.compile(r"(?:^\W*|[,.:;?!] )(\w+)")
_STRAIGHT_QUOTES = str.maketrans("‘’“”−", "''\"\"-")
_PERSONS = {
    word: group[0]
    for group in map(str.split, ("i me my myself we our", "you your yourself", "he him his", "she her"))
    for word in group
}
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


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    """With its way of asking made plain."""
    literals: tuple[str, ...]
    """What must recur exactly: quoted text, code, and the "vs" of a comparison."""
    sentences: int
    terms: tuple[Term, ...]
    asks: tuple[str, ...]
    """Its question words, or "whether"."""
    tenses: frozenset[str]
    moods: frozenset[str]
    persons: tuple[str, ...]

    @property
    def is_command(self) -> bool:
        """A content word opens it, and an article or the like follows: "Critique the plan"."""
        first, second = (*self.terms, None, None)[:2]
        return bool(first and second and first.place == 0 and not second.is_adjacent and not second.link)


def parse(text: str) -> Question:
    text = unicodedata.normalize("NFC", text).translate(_STRAIGHT_QUOTES).strip()
    literals, prose = _split_literals(text)
    prose = plain(prose)
    tokens = _TOKEN.findall(prose.lower() if prose.isupper() else prose)
    grammar = [token.lower() for place, token in enumerate(tokens) if _is_grammar(token, place)]
    asks = tuple({"which": "what", "whom": "who"}.get(w, w) for w in grammar if w in english.QUESTION_WORDS)
    if _is_yes_or_no(prose, asks):
        asks = ("whether best" if "best" in tokens else "whether", *asks)  # "Is it good?" asks less
    if re.search(r"(?i)\b(?:vs|versus)\b", prose):
        literals += ("vs",)
    if re.match(r"(?i)(?:who|what) \w+[^e]ed\b", prose):
        grammar.append("did")
    return Question(
        plain(text),
        literals,
        len(_SENTENCE_END.findall(prose)) + 1,
        _terms(tokens),
        tuple(dict.fromkeys(asks)),
        frozenset(_TENSES[word] for word in grammar if word in _TENSES),
        frozenset(_MOODS[word] for word in grammar if word in _MOODS),
        tuple(dict.fromkeys(_PERSONS[word] for word in grammar if word in _PERSONS)),
    )


def _is_yes_or_no(prose: str, asks: tuple[str, ...]) -> bool:
    """An auxiliary opens it, or opens a later clause where there is no question word: "In Python, can I"."""
    first, *later = _CLAUSE_OPENING.findall(prose.lower()) or [""]
    return first in english.AUXILIARIES or not (asks or english.AUXILIARIES.isdisjoint(later))


def _split_literals(text: str) -> tuple[tuple[str, ...], str]:
    literals = [found.strip("\"'`") for found in _QUOTED.findall(text)]
    if not literals and _ABOUT_WORDING.search(text):
        task, _, subject = text.partition(":")
        return ((subject.strip(),), task) if subject else ((text,), "")
    chunks = _QUOTED.sub(" _quoted_ ", text).rstrip("?. ").split()
    if code := [place for place, chunk in enumerate(chunks) if _CODE.search(chunk)]:
        # An operator that stands alone takes its operands with it.
        start = max(0, code[0] - (len(chunks[code[0]]) <= 2))
        end = code[-1] + 1 + (len(chunks[code[-1]]) <= 2)
        literals.append(" ".join(chunks[start:end]))
        chunks[start:end] = ["_code_"]
    return tuple(literals), " ".join(chunks)


def _is_grammar(token: str, place: int) -> bool:
    is_name = token.isupper() and token != "I" and (place > 0 or len(token) > 1)  # "vitamin A", "the WHO"
    return token == "'s" or (token.lower() in english.FUNCTION_WORDS and not is_name)


def _terms(tokens: list[str]) -> tuple[Term, ...]:
    terms: list[Term] = []
    link, is_adjacent = "", False
    for place, token in enumerate(tokens):
        word = token.lower()
        if _is_grammar(token, place):
            is_adjacent = False
            if word in english.PREPOSITIONS or word == "and":
                link = "to" if word == "into" else word
            continue
        if word in ("vs", "versus"):
            link, is_adjacent = "and", False
            continue
        is_unit = is_adjacent and terms[-1].key[-1].isdigit()
        keeps_case = "_" in token or (is_unit and len(token) == 2 and word[1] in "bw")  # Mb, MB
        key = token if keeps_case else english.NUMBERS.get(word) or english.stem(word)
        is_owner = link == "of" or tokens[place + 1 : place + 2] == ["'s"]
        terms.append(Term(token, english.SYNONYMS.get(key, key), link, is_adjacent, is_owner, is_unit, place))
        link, is_adjacent = "", True
    return tuple(terms)
