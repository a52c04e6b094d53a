"""Readings of a text as UTF-8, each able to say where a span of it came from."""

import json
import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, repeat

# Work goes chunk by chunk, so that no call holds the GIL for long and an offset costs one chunk to trace.
_CHUNK = 512
_ESCAPE_CHUNK = 32_768
_ESCAPE_MARGIN = 32
# Up to eight backslashes, for JSON inside JSON.
_ESCAPE = re.compile(r'(\\\\{0,7}(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[nrt"/]))')
_FILLER = "\u200b"


class View:
    """A text, put through a `str.translate` table that leaves ASCII alone, if one is given."""

    def __init__(self, text: str, table: Mapping[int, str] | None = None) -> None:
        self._text = text
        self._table = table
        self._chunk_starts: list[int] | None = None
        if text.isascii():
            self.data = text.encode()
        else:
            chunks = [self._read(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK)]
            self._chunk_starts = [0, *accumulate(map(len, chunks[:-1]))]
            self.data = b"".join(chunks)

    def origin(self, offset: int) -> int:
        """The index of the character that gave the byte at `offset`.

        As the end of a span, this takes in the dropped characters that follow it: accents, and the rest of an escape.
        """
        if self._chunk_starts is None:
            return offset
        index = bisect_right(self._chunk_starts, offset) - 1
        chunk = self._text[index * _CHUNK : (index + 1) * _CHUNK]
        within = offset - self._chunk_starts[index]
        return index * _CHUNK + bisect_right(range(len(chunk)), within, key=lambda at: len(self._read(chunk[: at + 1])))

    def _read(self, chunk: str) -> bytes:
        if self._table and not chunk.isascii():
            chunk = chunk.translate(self._table)
        return chunk.encode(errors="surrogatepass")


def unescape(text: str) -> str:
    """Decode JSON escapes in place: an invisible filler keeps every offset as it was."""
    if "\\" not in text:
        return text
    chunks = []
    for at in range(0, len(text), _ESCAPE_CHUNK):
        margin = min(at, _ESCAPE_MARGIN)
        decoded = _unescape_chunk(text[at - margin : at + _ESCAPE_CHUNK + _ESCAPE_MARGIN])
        chunks.append(decoded[margin : margin + _ESCAPE_CHUNK])
    return "".join(chunks)


def _unescape_chunk(chunk: str) -> str:
    parts = _ESCAPE.split(chunk)
    if escapes := parts[1::2]:
        chars = json.loads('["\\' + '","\\'.join(map(str.lstrip, escapes, repeat("\\"))) + '"]')
        parts[1::2] = map(str.ljust, chars, map(len, escapes), repeat(_FILLER))
    return "".join(parts)
