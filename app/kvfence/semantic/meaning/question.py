"""Parses a question into the features that the second stage (judge.py) compares."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from kvfence.semantic.meaning import english
from kvfence.semantic.meaning.phrasing import plain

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
_MAX_PARTICIPLE_DISTANCE = 10  # words from "have" to its participle
_TENSES = {"was": "past", "were": "past", "did": "past", "had": "past", "will": "future", "has": "have", "have": "have"}
_MOODS = {"can": "can", "could": "can", "should": "should", "shall": "should", "would": "would"}
_QUOTED = re.compile(r"""```.*?```|`[^`]+`|"[^"]+"|(?<!\w)'[^']+'(?!\w)|(?<=\n).+""", re.DOTALL)
_CODE = re.compile(
    r"""
    [={}\[\]<>|&^*\\] | \w\( | ^[-+/]$ | ^--?[A-Za-z]       # operators, calls and options
    | \d! | ^[a-z][-+/]\w$ | \d\)?[-+/]\( | \d\)[-+/]       # arithmetic
    | ^[.:;!?/]+$ | ^[:!?/]. | ^\.[./] | \d(?:"|'(?!s))     # punctuation that ends no word: ../ :wq 5'
    """,
    re.VERBOSE,
)
_FINAL_STOP = re.compile(r"(?:(?<=[^\s.])\.+|\s?\?+)$")
# In these tasks the wording is the subject, down to the last article. "PDF to Word for free" is no such task.
_ABOUT_WORDING = re.compile(
    r"""\b(?:
    translate | proofread | rewrite | rephrase | paraphrase | spell | repeat | echo | say | grammatical\w*
    | rhymes? | synonyms? | antonyms? | pronounce | pronunciation | etymology | (?:upper|lower)case
    | (?:tense|plural)\ of | (?<!to\ )word\ for | is\ this\ (?:correct|right) | (?:this|the|following)\ sentence
    | (?:fix|check|correct)\ (?:\w+\ )?(?:grammar|spelling) | (?:many|count\ the)\ (?:words|letters|characters)
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Term:
    """A content word."""

    text: str
    key: str
    link: str
    """The preposition or "and" that introduces the term, or an empty string."""
    is_adjacent: bool
    """True if the term directly follows the previous term."""
    is_owner: bool
    is_unit: bool
    """True if the term directly follows a number."""
    is_passive: bool
    """True if the term is a participle after a form of "be" or "get"."""
    opens: bool
    """True if only polite words, such as "please" or "can you", come before the term."""
    place: int
    """The term's index in `Question.words`."""

    @property
    def word(self) -> str:
        return self.text.lower()

    @property
    def is_name(self) -> bool:
        """True if the word has a capital, other than the one that starts the question."""
        letters = self.text if self.place else self.text[1:]
        return letters != letters.lower()


@dataclass(frozen=True)
class Question:
    original: str
    literals: tuple[str, ...]
    """Text that must match exactly: quoted text, code, and the "vs" of a comparison."""
    sentences: int
    words: tuple[str, ...]
    terms: tuple[Term, ...]
    asks: tuple[str, ...]
    """The question words, with "whether" for a yes-or-no question."""
    tenses: frozenset[str]
    mood: str
    """The modal verb that follows the first question word, if any."""
    other_moods: frozenset[str]
    persons: tuple[str, ...]

    @cached_property
    def text(self) -> str:
        """The text with its phrasing normalised. It is computed lazily, since most pairs are refused without it."""
        return plain(self.original)

    @property
    def is_command(self) -> bool:
        """True if the text opens with a content word and then an article or the like: "Critique the plan"."""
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
        asks = ("whether best" if "best" in tokens else "whether", *asks)  # "best" asks more than "good"
    if _VERSUS.search(prose):
        literals += ("vs",)
    if english.AUXILIARIES.isdisjoint(grammar) and _opens_in_past(tokens[:3]):
        grammar.append("did")
    persons = [_PERSONS[word] for word in grammar if word in _PERSONS]
    if _ASKS_FOR_MINE.match(prose):
        persons.append("mine")  # "What is my credit score?" is not "What is a credit score?"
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
    """Looks for an auxiliary at the start or, with no question word, opening a later clause: "In Python, can I"."""
    first, *later = _CLAUSE_OPENING.findall(prose.lower()) or [""]
    return first in english.AUXILIARIES or not (asks or english.AUXILIARIES.isdisjoint(later))


def _moods(words: tuple[str, ...], grammar_at: dict[int, str]) -> tuple[str, frozenset[str]]:
    """Returns the main modal and the others: "should" and {"can"} for "Which form should I use if I can vote?"."""
    moods = {at: _MOODS[word] for at, word in grammar_at.items() if word in _MOODS}
    start = next((at for at, word in enumerate(words) if word in english.QUESTION_WORDS), len(words))
    end = next((at for at in range(start + 1, len(words)) if words[at] in _ENDS_ASKING), len(words))
    return moods.pop(end, ""), frozenset(moods.values())


def _opens_in_past(opening: list[str]) -> bool:
    """Returns True for "Who owned" and "Which country owned", and False for "Who owns United"."""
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
    """Returns False where "have" is the main verb: "Does it have heated seats?", "Which cars have sunroofs?"."""
    later = [word for word in tokens[place + 1 : place + _MAX_PARTICIPLE_DISTANCE] if word not in english.FILLERS]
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
    """Marks a possessive name of several words ("New Zealand's") on its first word, as it would be after "of"."""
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


def split_literals(text: str) -> tuple[tuple[str, ...], str]:
    """Returns the literals, and the prose with a placeholder for each."""
    literals = [found.strip("\"'`") for found in _QUOTED.findall(text)]
    if not literals and _ABOUT_WORDING.search(text):
        task, _, subject = text.partition(":")
        return ((subject.strip(),), task) if subject else ((text,), "")
    chunks = _FINAL_STOP.sub("", _QUOTED.sub(" _quoted_", text).strip()).split()
    if code := [place for place, chunk in enumerate(chunks) if _CODE.search(chunk)]:
        # An operator that stands alone takes its operands with it.
        start = max(0, code[0] - (len(chunks[code[0]]) <= 2))
        end = code[-1] + 1 + (len(chunks[code[-1]]) <= 2)
        literals.append(" ".join(chunks[start:end]))
        chunks[start:end] = ["_code_"]
    return tuple(literals), " ".join(chunks)
