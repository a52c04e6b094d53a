"""The plain reading of each character: no accents, no styles, no look-alikes, nothing invisible."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from itertools import chain

TAGS = range(0xE0020, 0xE007F)
"""Invisible twins of printable ASCII, which models can read."""

# NFKD grows some characters 18-fold. None of those spells a phrase, so they stay as they are.
_MAX_READING_BYTES = 4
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


@cache
def folding_table() -> Mapping[int, str]:
    """A table for `str.translate`. It keeps case, which an operator's pattern may depend on."""
    letters = {**_named_letters(), **_LOOK_ALIKES}
    table = {code: chr(code) for code in range(0x80)}  # A hit is quicker than a miss.
    for code in chain(*_CODE_POINTS):
        char = chr(code)
        if code >= 0x80 and (char in letters or _is_invisible(char) or unicodedata.decomposition(char)):
            parts = char if char in letters else unicodedata.normalize("NFKD", char)
            reading = "".join(letters.get(part, "" if _is_invisible(part) else part) for part in parts)
            if len(reading.encode()) <= _MAX_READING_BYTES:
                table[code] = reading
    return table


@cache
def tag_reading_table() -> Mapping[int, str]:
    """The folding table, but tag characters are read as letters instead of being dropped as noise."""
    return {**folding_table(), **{code: chr(code - 0xE0000) for code in TAGS}}


def _is_invisible(char: str) -> bool:
    return unicodedata.category(char) in _INVISIBLE_CATEGORIES or char in _BLANK_LETTERS


def _named_letters() -> dict[str, str]:
    names = {chr(code): _LATIN_NAME.search(unicodedata.name(chr(code), "")) for code in chain(*_NAMED_BLOCKS)}
    return {char: name[1] if char.isupper() else name[1].lower() for char, name in names.items() if name}
