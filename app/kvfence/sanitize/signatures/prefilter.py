"""Tells in one pass which patterns may match a text, so that RE2 need not read clean text at all.

Both are reduced to skeletons: no case, no gaps, and one letter for all that may stand in for it. Wherever a pattern
matches a text, its skeleton matches the text's.
"""

import re
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import hyperscan

from kvfence.sanitize.regex import Pattern
from kvfence.sanitize.screening import Scanner, escaped
from kvfence.sanitize.signatures.patterns import LETTER_GAP, TOKEN, WORD_GAP
from kvfence.sanitize.signatures.views import ASCII, beyond_ascii

_FLAGS = hyperscan.HS_FLAG_DOTALL | hyperscan.HS_FLAG_PREFILTER
_GAPS = b" \t\n\f\r*_~+\"'`./-"
_LETTERS = bytes.maketrans(
    string.ascii_uppercase.replace("L", "").encode() + b"4@83961!|lL05$72",
    string.ascii_lowercase.replace("l", "").encode() + b"aabeggiiiiiosstz",
)
_MAX_CLASS_SIZE = 512
_MAX_COUNT = 16
# Folding case takes twelve bytes of memory for each character, and holds the GIL.
_CHUNK = 32_768

# Most of a loosened pattern is gaps, so each is read in one step.
_TOKEN = re.compile(f"{re.escape(LETTER_GAP)}|{re.escape(WORD_GAP)}|{TOKEN.pattern}", TOKEN.flags)
_TAKES_NO_LETTER = frozenset({LETTER_GAP, WORD_GAP, "^", "$", r"\b", r"\B", r"\A", r"\z"})
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_COUNT = re.compile(r"\{(0|[1-9][0-9]{0,3})(,(?:0|[1-9][0-9]{0,3})?)?\}")
# These may match characters beyond ASCII that the atom does not spell out.
_OPEN_ENDED = re.compile(r"^\.$|^\[\^|\[:\^|\\[pPDSWC0-7]")
_ESCAPE = re.compile(r"\\x\{(\w+)\}|\\x(\w\w)|\\(.)", re.DOTALL)
_RANGE = re.compile(r"(?=(.)-(.))", re.DOTALL)


class Prefilter:
    def __init__(self, patterns: Sequence[str]) -> None:
        skeletons = PatternSkeletons()
        expressions = [(one, index) for index, pattern in enumerate(patterns) for one in skeletons.of(pattern)]
        self._scanner = _compile(expressions)
        filtered = {index for _, index in expressions} if self._scanner else set()
        self._unfiltered = set(range(len(patterns))) - filtered

    def candidates(self, skeleton: bytes) -> set[int]:
        """The index of every pattern that matches the text with this skeleton, and perhaps of some that do not."""
        return self._unfiltered | (self._scanner.ids_in(skeleton) if self._scanner else set())


def _compile(expressions: list[tuple[str, int]]) -> Scanner | None:
    try:
        return Scanner(expressions, _FLAGS) if expressions else None
    except hyperscan.error:
        return None  # An expression is too large for Hyperscan, so RE2 reads every text for these patterns.


class _Piece(NamedTuple):
    source: str
    is_optional: bool


_NOTHING, _ANYTHING = _Piece("", True), _Piece(".*", True)
_Branch = list[_Piece]


def text_skeleton(data: bytes) -> bytes:
    if not (data.isascii() or _is_caseless(beyond_ascii(data))):
        text = data.decode(errors="surrogatepass")
        chunks = (text[at : at + _CHUNK].casefold() for at in range(0, len(text), _CHUNK))
        data = b"".join(chunk.encode(errors="surrogatepass") for chunk in chunks)
    return data.translate(_LETTERS, _GAPS)


def _is_caseless(text: str) -> bool:
    """Spares a text that is ASCII but for a few symbols the folding of case, which would be most of its cost."""
    return len(text) <= _CHUNK and text.casefold() == text


class PatternSkeletons:
    """Writes the skeletons of valid RE2 patterns, in Hyperscan's syntax."""

    def __init__(self) -> None:
        self._atoms: dict[str, _Piece] = dict.fromkeys(_TAKES_NO_LETTER, _NOTHING)

    def of(self, pattern: str) -> list[str]:
        """Returns a skeleton for each alternative of the pattern, or an empty list if any text might match."""
        try:
            branches = self._branches(iter(_TOKEN.findall(pattern)))
        except ValueError:
            return []
        skeletons = [_longest_stretch(branch) for branch in branches]
        return list(dict.fromkeys(skeletons)) if all(skeletons) else []

    def _branches(self, tokens: Iterator[str]) -> list[_Branch]:
        """Reads up to the end of the group."""
        branches: list[_Branch] = [[]]
        previous = ""
        for token in tokens:
            branch = branches[-1]
            if token in self._atoms:
                branch.append(self._atoms[token])
            elif token == ")":
                break
            elif token == "|":
                branches.append([])
            elif token[0] == "(":
                if token[-1] != ")":  # A group such as `(?i)` only sets flags.
                    branch.append(_any_of([_joined(inner) for inner in self._branches(tokens)]))
            elif not _is_repeat(token):
                branch.append(self._atoms.setdefault(token, _atom(token)))
            elif not _is_repeat(previous):  # A second quantifier only makes the first lazy.
                branch.append(_repeated(branch.pop(), token))
            previous = token
        return branches


def _is_repeat(token: str) -> bool:
    return bool(_COUNT.fullmatch(_COUNTS.get(token, token)))


def _repeated(piece: _Piece, repeat: str) -> _Piece:
    """Repeats a piece, widening a large count or a loop that may be empty: Hyperscan is slow to compile either."""
    if piece in (_NOTHING, _ANYTHING):
        return piece
    low, comma, high = _COUNTS.get(repeat, repeat)[1:-1].partition(",")
    least, most = min(int(low), _MAX_COUNT), high if comma else low
    most = most if most and 0 < int(most) <= _MAX_COUNT else ""
    if piece.is_optional and not most:
        return _ANYTHING
    return _Piece(f"(?:{piece.source}){{{least},{most}}}", piece.is_optional or least == 0)


def _joined(pieces: Sequence[_Piece]) -> _Piece:
    if len(pieces) == 1:
        return pieces[0]
    return _Piece("".join([piece.source for piece in pieces]), all(piece.is_optional for piece in pieces))


def _longest_stretch(branch: _Branch) -> str:
    """Prefers the longest run without a wildcard: it matches wherever the branch does, and compiles much faster."""
    stretches = groupby(branch, key=lambda piece: _ANYTHING.source in piece.source)
    wildcard_free = [_joined(_trimmed(list(pieces))).source for has_wildcard, pieces in stretches if not has_wildcard]
    return max(wildcard_free, key=len, default="") or _joined(_trimmed(branch)).source


def _trimmed(branch: _Branch) -> _Branch:
    """Drops optional pieces at either end, which make no difference to whether there is a match."""
    required = [at for at, piece in enumerate(branch) if not piece.is_optional]
    return branch[required[0] : required[-1] + 1] if required else []


def _any_of(pieces: Sequence[_Piece]) -> _Piece:
    if len(pieces) == 1:
        return pieces[0]
    if _ANYTHING in pieces:
        return _ANYTHING
    sources = "|".join(dict.fromkeys(piece.source for piece in pieces if piece.source))
    source = f"(?:{sources}){'?' if _NOTHING in pieces else ''}" if sources else ""
    return _Piece(source, any(piece.is_optional for piece in pieces))


def _atom(atom: str) -> _Piece:
    """The skeleton of what matches one character."""
    if atom.startswith(r"\Q") or (atom[0] == "{" and len(atom) > 1):
        raise ValueError("a run of literal text")
    named = _named_beyond_ascii(atom)
    if _OPEN_ENDED.search(atom) or sum(map(len, named)) > _MAX_CLASS_SIZE:
        return _ANYTHING
    members = Pattern(atom).regex_for(ASCII).findall(ASCII)
    members += [chr(code).encode(errors="surrogatepass") for codes in named for code in codes]
    return _one_of(set(map(text_skeleton, members)))


def _named_beyond_ascii(atom: str) -> list[range]:
    """At least the code points beyond ASCII that a literal or a class names."""
    plain = _ESCAPE.sub(lambda escape: escape[3] or chr(int(escape[1] or escape[2], 16)), atom)
    ends = [*_RANGE.findall(plain), *zip(plain, plain, strict=True)]
    return [range(max(ord(first), 0x80), ord(last) + 1) for first, last in ends]


def _one_of(spellings: set[bytes]) -> _Piece:
    last_bytes: defaultdict[bytes, bytes] = defaultdict(bytes)
    for spelling in sorted(spellings):
        last_bytes[spelling[:-1]] += spelling[-1:]
    pieces = [_Piece(escaped(start) + _class(last), False) for start, last in last_bytes.items() if last]
    return _any_of([*pieces, _NOTHING] if b"" in spellings else pieces)


def _class(members: bytes) -> str:
    return escaped(members) if len(members) == 1 else f"[{escaped(members)}]"
