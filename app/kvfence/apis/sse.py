"""Server-sent events, as bytes: only CR and LF end a line, so U+2028 and split characters need no care."""

import re
from dataclasses import dataclass

from kvfence.apis.jsontext import dump
from kvfence.errors import UpstreamError

MAX_EVENT_BYTES = 16 * 2**20
# Strip every leading byte order mark, or a client that strips one more would read a comment as data.
_LEADING_BOMS = re.compile(rb"^(?:\xef\xbb\xbf|\n)+")


@dataclass(slots=True)
class Event:
    raw: bytes
    """The event's bytes, ready to forward, with LF line ends."""
    data: bytes | None
    """None for a comment."""
    name: bytes | None = None


def encode_event(payload: object, name: str | None = None) -> bytes:
    # Unparsed JSON in the payload may have line breaks between its values, and each would end the event's line.
    data = b"data: " + dump(payload).replace(b"\n", b"").replace(b"\r", b"") + b"\n\n"
    return b"event: " + name.encode() + b"\n" + data if name else data


class EventDecoder:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False

    @property
    def pending_bytes(self) -> int:
        return len(self._pending)

    def feed(self, chunk: bytes) -> list[Event]:
        if not (self._pending or self._after_cr) and _is_one_data_line(chunk):
            return [Event(chunk, chunk[6:-2])]
        searched = max(len(self._pending) - 1, 0)
        self._pending += self._with_lf_line_ends(chunk)
        end = self._pending.rfind(b"\n\n", searched)
        if end < 0:
            if len(self._pending) > MAX_EVENT_BYTES:
                raise UpstreamError(502, "upstream_invalid", "The upstream sent a stream event of over 16 MiB.")
            return []
        blocks = bytes(self._pending[:end]).split(b"\n\n")
        del self._pending[: end + 2]
        return [_event(block) for untrimmed in blocks if (block := untrimmed.strip(b"\n"))]

    def _with_lf_line_ends(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def _is_one_data_line(chunk: bytes) -> bool:
    """This is how an engine sends nearly every token."""
    is_one_line = chunk.find(b"\n") == len(chunk) - 2 and b"\r" not in chunk
    return is_one_line and chunk.startswith(b"data: ") and chunk.endswith(b"\n")


def _event(block: bytes) -> Event:
    if block.startswith(b"data: ") and b"\n" not in block:
        return Event(block + b"\n\n", block[6:])
    block = _LEADING_BOMS.sub(b"", block)
    data, name = [], None
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return Event(block + b"\n\n", b"\n".join(data) or None, name)
