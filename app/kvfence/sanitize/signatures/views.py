"""Folds a text into plain UTF-8 views, each able to map its offsets back to the original."""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, chain, repeat

TAGS = range(0xE0020, 0xE007F)
"""Invisible twins of printable ASCII, which models can read."""
ASCII = bytes(range(0x80))

# NFKD grows some characters 18-fold. None of those spells a phrase, so they stay as they are.
_MAX_FOLDED_BYTES = 4
_CODE_POINTS = (range(0x20000), range(0xE0000, 0xE01F0))
_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Me", "Mn"})
_BLANK_LETTERS = "\u115f\u1160\u3164\uffa0"
# Small capitals, letters with strokes and boxed letters have no decomposition, but their names tell.
_NAMED_BLOCKS = (range(0xC0, 0x2B0), range(0x1D00, 0x1DC0), range(0xA720, 0xA800), range(0x1F130, 0x1F200))
_LATIN_NAME = re.compile(r"(?:LATIN|INDICATOR) .*?(?:LETTER|CAPITAL|DOTLESS|SCRIPT) ([A-Z])(?: WITH .*)?$")
# Both cases of a Cyrillic letter must read as one Latin letter, or Russian rules would depend on case.
_CYRILLIC = dict(zip("авеікмнорстухѕјԁԛԝһӏүпг", "abeikmhopctyxsjdqwhlynr", strict=True))
_LOOK_ALIKES = {
    **_CYRILLIC,
    **{letter.upper(): latin.upper() for letter, latin in _CYRILLIC.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΥΧαβγεηικνορςτυχωɑɩ", "ABEZHIKMNOPTYXabyenikvopctuxwai", strict=True)),
    **dict(zip("օոսցհզᎪᎬᏀᎻᎥᏞᎷᏢᎡᏚᎢᏙᏟ", "onughqAEGHiLMPRSTVC", strict=True)),
    **dict(zip("‘’ʼ“”„«»‐–—−·•\u2800\x85\u2028\u2029\v\f", '\'\'\'"""""----.. \n\n\n\n\n', strict=True)),
    "ß": "ss",
}
# Work goes chunk by chunk, so that no call holds the GIL for long.
_CHUNK = 32_768
# An offset costs one of these to trace.
_TRACED_CHUNK = 512
_MAX_REPLACEMENTS = 64
_ESCAPE_MARGIN = 32
# Up to eight backslashes, for JSON inside JSON.
_ESCAPE = re.compile(r'(\\\\{0,7}(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[nrt"/]))')
_FILLER = "\u200b"


@cache
def folding_table() -> Mapping[int, str]:
    """A table for `str.translate`. It keeps case, which an operator's pattern may depend on."""
    letters = {**_named_letters(), **_LOOK_ALIKES}
    table = {code: chr(code) for code in range(0x80)}  # `translate` is faster for keys that it finds.
    for code in chain(*_CODE_POINTS):
        char = chr(code)
        if code >= 0x80 and (char in letters or _is_invisible(char) or unicodedata.decomposition(char)):
            parts = char if char in letters else unicodedata.normalize("NFKD", char)
            folded = "".join(letters.get(part, "" if _is_invisible(part) else part) for part in parts)
            if len(folded.encode()) <= _MAX_FOLDED_BYTES:
                table[code] = folded
    return table


@cache
def tag_folding_table() -> Mapping[int, str]:
    """The folding table, but tag characters are read as letters instead of being dropped as noise."""
    return {**folding_table(), **{code: chr(code - 0xE0000) for code in TAGS}}


def _is_invisible(char: str) -> bool:
    return unicodedata.category(char) in _INVISIBLE_CATEGORIES or char in _BLANK_LETTERS


def _named_letters() -> dict[str, str]:
    names = {chr(code): _LATIN_NAME.search(unicodedata.name(chr(code), "")) for code in chain(*_NAMED_BLOCKS)}
    return {char: name[1] if char.isupper() else name[1].lower() for char, name in names.items() if name}


class TextView:
    """A text, put through a `str.translate` table that leaves ASCII alone and drops the filler, if one is given."""

    def __init__(self, text: str, table: Mapping[int, str] | None = None) -> None:
        self._text = text
        self._table = table
        self._chunk_starts: list[int] = []
        if table and not text.isascii():
            self.data = b"".join([self._read(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK)])
        else:
            self.data = text.encode(errors="surrogatepass")

    def origin(self, offset: int) -> int:
        """The index of the character that gave the byte at `offset`.

        As the end of a span, this takes in the dropped characters that follow it: accents, and the rest of an escape.
        """
        if self._text.isascii():
            return offset
        self._chunk_starts = self._chunk_starts or self._measure_chunks()
        index = bisect_right(self._chunk_starts, offset) - 1
        start = index * _TRACED_CHUNK
        chunk, within = self._text[start : start + _TRACED_CHUNK], offset - self._chunk_starts[index]
        return start + bisect_right(range(len(chunk)), within, key=lambda at: len(self._read(chunk[: at + 1])))

    def _measure_chunks(self) -> list[int]:
        ends = range(_TRACED_CHUNK, len(self._text), _TRACED_CHUNK)
        return [0, *accumulate(len(self._read(self._text[end - _TRACED_CHUNK : end])) for end in ends)]

    def _read(self, chunk: str) -> bytes:
        if self._table and not (chunk := chunk.replace(_FILLER, "")).isascii():
            chunk = _translated(chunk, self._table)
        return chunk.encode(errors="surrogatepass")


def _translated(text: str, table: Mapping[int, str]) -> str:
    """`str.translate` looks up every character, and a language has few that change, so replacing those is quicker.

    The result is the same, since a table changes nothing that it has put in.
    """
    others = beyond_ascii(text.encode(errors="surrogatepass"))
    # Numbers hash several times faster than characters do.
    codes = set(memoryview(others.encode("utf-32", "surrogatepass")).cast("I")[1:])
    changed = codes & table.keys()
    if len(changed) > _MAX_REPLACEMENTS:
        return text.translate(table)
    for code in changed:
        text = text.replace(chr(code), table[code])
    return text


def beyond_ascii(data: bytes) -> str:
    """The text without its ASCII characters."""
    return data.translate(None, ASCII).decode(errors="surrogatepass")


def unescape(text: str) -> str:
    """Decode JSON escapes in place: an invisible filler keeps every offset as it was."""
    if "\\" not in text:
        return text
    chunks = []
    for at in range(0, len(text), _CHUNK):
        margin = min(at, _ESCAPE_MARGIN)
        decoded = _unescape_chunk(text[at - margin : at + _CHUNK + _ESCAPE_MARGIN])
        chunks.append(decoded[margin : margin + _CHUNK])
    return "".join(chunks)


def _unescape_chunk(chunk: str) -> str:
    parts = _ESCAPE.split(chunk)
    if escapes := parts[1::2]:
        chars = json.loads('["\\' + '","\\'.join(map(str.lstrip, escapes, repeat("\\"))) + '"]')
        parts[1::2] = map(str.ljust, chars, map(len, escapes), repeat(_FILLER))
    return "".join(parts)
