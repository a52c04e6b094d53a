"""Checks RE2 patterns, and rewrites them to see through spacing and digits for letters."""

import re
from itertools import product

from kvfence.sanitize.regex import Pattern
from kvfence.sanitize.signatures.views import folding_table

MAX_PATTERN_CHARS = 2_000
MAX_PROGRAM_SIZE = 20_000

TOKEN = re.compile(
    r"""\\Q.*?(?:\\E|$) | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\.
      | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]
      | \(\?[a-zA-Z-]*[:)] | \(\?<?= | \(\?P?<\w+> | \{[0-9,]+\} | .""",
    re.VERBOSE | re.DOTALL,
)
_TAKES_NO_TEXT = re.compile(r"\\[bBAz]|[$^*+?]|\{[0-9,]+\}|\(\?[a-zA-Z-]*\)")
_PUNCTUATION = re.compile(r"[,:'<>#=-]|\\[][*]")
_STAND_INS = {
    "a": "4@", "b": "8", "e": "3", "g": "96", "i": "1!l", "l": "1I|", "o": "0", "s": "5$", "t": "7", "z": "2",
    "б": "6", "з": "3", "ч": "4",
}  # fmt: skip
# A full stop with a space after it ends a sentence, and is no gap. Nor is a bracket, so no phrase spans a marker.
LETTER_GAP = r"(?:\.|[\s*_-]*)"
WORD_GAP = r"""(?:[./]|[\s*_~+"'`-]*)"""


def check_pattern(pattern: str) -> Pattern:
    """Raise ValueError, with the reason, unless `pattern` can be an operator's signature."""
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ValueError(f"pattern too large: {len(pattern)} characters, and the limit is {MAX_PATTERN_CHARS}")
    compiled = Pattern(pattern)
    if compiled.size > MAX_PROGRAM_SIZE:
        raise ValueError(f"pattern too large: {compiled.size} instructions, and the limit is {MAX_PROGRAM_SIZE}")
    for before, after in product((b"", b"a", b" ", b"\n"), repeat=2):
        if compiled.regex_for(before + after).fullmatch(before + after, len(before), len(before)):
            raise ValueError("pattern matches the empty string")
    return compiled


def count_letters(pattern: str) -> int:
    """How many letters the pattern spells out; one CJK character says about as much as three."""
    return sum(3 if token >= "\u3000" else 1 for token in TOKEN.findall(pattern) if token.isalpha())


def loosen(pattern: str) -> str:
    """Rewrite a pattern for folded text, with room for a gap before each letter and a stand-in for it.

    The only groups that still capture are `(?<=...)` and `(?=...)`, which RE2 lacks: the matcher trims them off.
    """
    pieces = []
    in_word = False  # No gap before a first letter, so that spans stay tight.
    groups: list[tuple[str, bool]] = []
    for token in TOKEN.findall(pattern):
        piece = token
        if _TAKES_NO_TEXT.fullmatch(token):
            pass
        elif token.startswith("("):
            groups.append((token, in_word))
            piece = "(" if token.endswith("=") else token if token.endswith(":") else "(?:"
        elif token == "|":
            in_word = bool(groups) and groups[-1][1]
        elif token == ")":
            in_word &= groups.pop()[0] != "(?<="
        else:
            piece = _loosen_atom(token, in_word)
            in_word = token != " "
        pieces.append(piece)
    return "".join(pieces)


def _loosen_atom(token: str, in_word: bool) -> str:
    if token == " ":
        return WORD_GAP
    if in_word and _PUNCTUATION.fullmatch(token):
        return rf"(?:\s?{token})"
    if len(token) > 1 or (token.isascii() and not token.isalpha()):
        return token
    pieces: list[str] = []
    for char in token.translate(folding_table()):
        gap = LETTER_GAP if in_word or pieces else ""
        pieces.append(f"{gap}[{re.escape(char)}{_STAND_INS.get(char.lower(), '')}]")
    return f"(?:{''.join(pieces)})"
