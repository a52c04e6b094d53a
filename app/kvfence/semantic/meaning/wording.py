"""Splits a question into words and literals. The only lists here are English's closed classes."""

import re
import unicodedata
from typing import NamedTuple


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FUNCTION_WORDS = words("""
    a an the some any this that these those there here and or so if than then whether
    is are am was were be been being do does did has have had can could would will shall should may might must
    of in on at for about to into from with as by 's
    i me my myself we us our you your yourself it its they them their he him his she her someone anyone
    what which how why when where who whom please really actually exactly just
""")
NEGATIONS = words("not no never without none nor neither except non")
_NUMBERS = ("zero", "", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")  # "one" is a pronoun
_CONTRACTIONS = ((r"\bcan't|\bcannot", "can not"), (r"\bwon't", "will not"), (r"n't\b", " not"), (r"'(m|re)\b", " are"))
_EXPANSIONS = tuple((re.compile(short, re.IGNORECASE), long) for short, long in _CONTRACTIONS)
_PART, _DOUBLED = re.compile(r"'?[^\W\d_]+"), re.compile(r"(?<=..([bgmnprt]))\1$")
_LARGE_NUMBER = re.compile(
    r"eleven|twelve|\w{3,}teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|\w+illion"
)
# Whatever follows a colon or a line break is taken for text to work on, such as code.
_TOKEN = re.compile(
    r"""(?P<quoted>`[^`]+`|[^\s"]*"[^"]+"|(?<!\w)'(?:[^']|(?<=\w)'(?=\w))+'(?!\w)|(?:(?<=:)\s|\n)(?s:.+))
      | (?P<symbol>[()]|(?<!\S)\w(?:[!']|-\w)(?!\w)|\d\S*\ [ap]m\b)
      | (?P<word>[^\W\d_]+(?:['-][^\W\d_]+)*)(?=[?!.,;:)']*(?:\s|$))
      | (?P<stop>(?<=\S)[?!.,;]+(?=\s|$)|[?!]+$)
      | (?P<pause>(?<=\S)[,;:']+(?=[?!.)]*(?:\s|$)))
      | (?P<literal>\S+?(?=[?.,;)]*(?:\s|$))(?:(?<=\.)\.+)?)""",
    re.VERBOSE,
)
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|(?<!s)s|y|e)$")


class Token(NamedTuple):
    text: str
    key: str
    """A word's stem, or a literal as it was written."""
    is_literal: bool
    """It is a number, a symbol, code, or quoted text, all of which must be the same in both questions."""
    clause: int

    @property
    def is_content(self) -> bool:
        return self.is_literal or self.key not in FUNCTION_WORDS


def tokens_of(question: str) -> list[Token]:
    text = unicodedata.normalize("NFC", question).translate(str.maketrans("‘’“”«»", "''" + '"' * 4)).strip()
    tokens: list[Token] = []
    clause = 0
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "word":
            tokens += [_word(word, clause) for word in _parts(match[0])]
        elif match.lastgroup in ("quoted", "symbol", "literal"):
            tokens.append(Token(match[0], match[0], True, clause))
        clause += match.lastgroup == "stop"
    return tokens


def _parts(word: str) -> list[str]:
    for short, long in _EXPANSIONS:
        word = short.sub(long, word)
    return _PART.findall(word)


def _word(text: str, clause: int) -> Token:
    lower = text.lower()
    if lower in _NUMBERS or _LARGE_NUMBER.fullmatch(lower):
        return Token(text, str(_NUMBERS.index(lower)) if lower in _NUMBERS else lower, True, clause)
    # Only inflections are removed: a fuller stemmer would join "universe" and "university".
    stem = lower if lower in FUNCTION_WORDS | NEGATIONS else _DOUBLED.sub("", _ENDING.sub("", lower))
    return Token(text, lower if stem in FUNCTION_WORDS else stem, False, clause)
