"""Pads a stream's events, so that their sizes on the network do not show the lengths of their tokens.

Each event is filled to the stream's current size, and then by a random amount more. The first hides a token's length
wholly. The second is for a compressing proxy, which shrinks a token and the filler by different amounts.
"""

import re
from ssl import RAND_bytes

from kvfence.apis.omissions import Omission, ignored
from kvfence.apis.shapes import Flag, Record

PADDING_FIELD = "obfuscation"
"""OpenAI's name, which its SDK knows to leave out of a final message. An SSE comment would break `sed | jq`."""
PADDING_OPTION = "include_obfuscation"

_SIZE_STEP = 128
_MOST_HEADROOM = 4096
_NOISE_BYTES = 512
"""Compression leaves a few bytes between a short token and a long one. Against this much, they are worth about 1%."""
_DRAWN_BYTES = 16 * 2**10
"""Random bytes are drawn for many events at once, from OpenSSL, which is quicker than the kernel."""
_is_one_usual_event = re.compile(rb"(?:event:.*+\n)?data:.*+(?<=[^{ \t:]})\n\n").fullmatch
_OPENING = b',"%b":"' % PADDING_FIELD.encode()
# With no vowel and no digit, the filler never holds a word or a number that a script looks for, such as DONE.
_TO_FILLER = (b"bcdfghjklmnpqrstvwxzBCDFGHJKLMNPQRSTVWXZ" * 7)[:256]


class PaddingOptions(Record):
    """The `stream_options` of an API on which only the gateway reads them."""

    def __init__(self) -> None:
        super().__init__({PADDING_OPTION: Flag()})

    def omission_of(self, name: str) -> Omission:
        return ignored("it cannot change the answer", name)[name]


class Filler:
    """Random letters, each handed out once. One event loop's streams share it, so it stays in the CPU's cache."""

    def __init__(self) -> None:
        self._drawn = self._letters = b""
        self._used = 0

    def take(self, least: int) -> bytes:
        """Returns this many letters and a random number more, which two bytes that are not handed out choose."""
        drawn, start = self._drawn, self._used + 2
        if start + least + _NOISE_BYTES > len(drawn):
            drawn, start = RAND_bytes(least + _DRAWN_BYTES), 2
            self._drawn, self._letters = drawn, drawn.translate(_TO_FILLER)
        self._used = end = start + least + (drawn[start - 2] << 8 | drawn[start - 1]) % _NOISE_BYTES
        return self._letters[start:end]


class EventPadder:
    """Pads the events of one stream."""

    def __init__(self, filler: Filler | None = None) -> None:
        self._fill = (filler or Filler()).take
        self._size = 0
        self._shortest = 0
        """An event shorter than this would be mostly filler, so it sets a new size."""

    def padded(self, events: bytes) -> bytes:
        """Takes whole events, with LF line ends."""
        if _is_one_usual_event(events):
            return self._closed(events[:-3])
        return b"".join([self._padded(event + b"\n\n") for event in events.split(b"\n\n") if event])

    def _padded(self, event: bytes) -> bytes:
        opened = event[:-3] if _is_one_usual_event(event) else _opened(event)
        return self._closed(opened) if opened else event

    def _closed(self, opened: bytes) -> bytes:
        """Ends an event that lacks its closing brace."""
        length = len(opened)
        if not self._shortest <= length <= self._size:
            self._resize(length)
        return b"".join((opened, _OPENING, self._fill(self._size - length), b'"}\n\n'))

    def _resize(self, length: int) -> None:
        """Fixed buckets would show which tokens cross a bucket's edge, so the size keeps room on both sides."""
        headroom = min(max(length // 2, _SIZE_STEP), _MOST_HEADROOM)
        self._size = -(-(length + headroom) // _SIZE_STEP) * _SIZE_STEP
        self._shortest = length - headroom


def _opened(event: bytes) -> bytes:
    """Returns the event with its data last and on one line, up to the closing brace, or nothing if it has no field."""
    lines = event.removesuffix(b"\n\n").split(b"\n")
    data = b"".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
    if not (data.startswith(b"{") and data.endswith(b"}") and data[1:-1].strip()):
        return b""
    return b"\n".join([*(line for line in lines if not line.startswith(b"data:")), b"data: " + data[:-1]])
