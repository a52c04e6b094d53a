"""Finds Base64 and hex runs, and the readable text inside them."""

import binascii
import re
import string
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kvfence.sanitize.screening import Scanner

# A window bounds each call that holds the GIL. The overlap keeps a phrase on a window's edge whole.
WINDOW = 65_536
_OVERLAP = 2_048

_DIGIT = rb"[A-Za-z0-9+/_-]"
_BASE64 = re.compile(rb"%b{15,}(?:\r?\n%b{15,})*(?:\r?\n%b{1,14}(?==|\r?$))?={0,2}" % ((_DIGIT,) * 3), re.MULTILINE)
_HEX_PAIR = rb"(?:[0\\]x|%)?[0-9A-Fa-f]{2}"
_NOT_A_WORD_ENDING = rb"(?!(?<=[A-Za-z])[A-Fa-f]{2}[\s,:-])"  # Such as the "ee" of "See: 49 67".
_NEXT_HEX_PAIR = rb"[ \t-\r,:-]{0,2}" + _HEX_PAIR
_HEX = re.compile(_NOT_A_WORD_ENDING + rb"%b(?:%b){9,}[0-9A-Fa-f]?" % (_HEX_PAIR, _NEXT_HEX_PAIR))
_TEN_HEX_PAIRS = rb"[0-9A-Fa-f]{2}(?:%b){9}" % _NEXT_HEX_PAIR
_HEX_PUNCTUATION = b"\\x%,:- \t\r\n\v\f"
# With each digit turned into a 1 and all else into a 0, `bytes.find` finds a run far sooner than a regex does.
_BASE64_MASK = bytes(chr(byte) in string.ascii_letters + string.digits + "+/_-" for byte in range(256))
_HEX_MASK = bytes(chr(byte) in string.hexdigits for byte in range(256))
_HEX_OR_PUNCTUATION_MASK = bytes(_HEX_MASK[byte] or byte in _HEX_PUNCTUATION for byte in range(256))
_SHORTEST_BASE64, _SHORTEST_HEX = b"\1" * 15, b"\1" * 20
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

_READABLE = re.compile(r"[^\x00-\x08\x0e-\x1f\ufffd]{6,}")
# Binary data reads as text by chance, but not for this long, nor for this share of a run.
_SURE_LENGTH = 24
_SURE_SHARE = 0.6


class EncodedRun(NamedTuple):
    start: int
    end: int
    text: str


class RunFinder:
    def __init__(self) -> None:
        self._hex = Scanner([(_TEN_HEX_PAIRS.decode(), 0)])

    def find(self, data: bytes) -> list[EncodedRun]:
        found = []
        base64_texts: dict[bytes, list[str]] = {}
        for at in range(0, len(data), WINDOW):
            window = data[at : at + WINDOW + _OVERLAP]
            found += _decoded(_base64_runs(window), _from_base64, at, base64_texts)
            if self._hex.finds_any(window):
                found += _decoded(_hex_runs(window), _from_hex, at, {})
        return found


def _decoded(
    runs: Iterable[re.Match[bytes]], decode: Callable[[bytes], list[bytes]], at: int, texts_of: dict[bytes, list[str]]
) -> list[EncodedRun]:
    """Decodes each distinct run once, since in source code most are long names that come again and again."""
    found = []
    for run in runs:
        if (texts := texts_of.get(digits := run[0])) is None:
            texts = texts_of[digits] = _readable(decode(digits))
        for text in texts:
            found.append(EncodedRun(at + run.start(), at + run.end(), text))
    return found


def _base64_runs(window: bytes) -> Iterator[re.Match[bytes]]:
    mask, at = window.translate(_BASE64_MASK), 0
    while (start := mask.find(_SHORTEST_BASE64, at)) >= 0 and (run := _BASE64.match(window, start)):
        yield run
        at = run.end()


def _hex_runs(window: bytes) -> Iterator[re.Match[bytes]]:
    """Searches only the stretches of digits and punctuation that have enough digits."""
    mask, end = window.translate(_HEX_OR_PUNCTUATION_MASK) + b"\0", 0
    while (start := mask.find(_SHORTEST_HEX, end)) >= 0:
        end = mask.index(0, start)
        if _SHORTEST_HEX in window[start:end].translate(_HEX_MASK, _HEX_PUNCTUATION):
            yield from _HEX.finditer(window, start, end)


def _from_base64(run: bytes) -> list[bytes]:
    """Decode at every alignment, since a word or a path may be glued to the front."""
    if run.islower() or run.isupper() or not run.strip(b"-_+/=\r\n"):
        return []  # A name or a ruled line: encoded text has letters of both cases.
    digits = run.translate(_URL_SAFE, b"\r\n=")
    shifts = (digits, digits[1:], digits[2:], digits[3:])
    return [binascii.a2b_base64((one[:-1] if len(one) % 4 == 1 else one) + b"==") for one in shifts]


def _from_hex(run: bytes) -> list[bytes]:
    digits = run.replace(b"0x", b"").translate(None, _HEX_PUNCTUATION)
    return [binascii.a2b_hex(shifted[: len(shifted) // 2 * 2]) for shifted in (digits, digits[1:])]


def _readable(decodings: list[bytes]) -> list[str]:
    found = []
    for raw in decodings:
        text = raw.decode("utf-8", "replace")
        for stretch in _READABLE.findall(text):
            if len(stretch) >= min(_SURE_LENGTH, _SURE_SHARE * len(text)):
                found.append(stretch)
    return found
