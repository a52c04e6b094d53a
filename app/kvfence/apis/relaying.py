"""Edits a reply that is too large to hold, as it passes through.

The text is cut between members, and each piece is parsed, edited and written by itself.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.jsontext import MAX_REPLY_DEPTH, dump, load

PIECE_BYTES = 64 * 2**10
_LEVELS_IN_A_PIECE = 12


def _any_number_of(*choices: bytes) -> bytes:
    return b"(?>(?:" + b"|".join(choices) + b")*)"


def _member_pattern() -> bytes:
    """Returns a pattern that finds where a member ends. Validation is left to the parser."""
    nested = b"(?!)"
    for _ in range(_LEVELS_IN_A_PIECE):
        nested = rb"[\[{]" + _any_number_of(rb'[^"\[\]{}]++', _STRING, nested) + rb"[\]}]"
    return _any_number_of(rb'[^"\[\]{},]++', _STRING, nested) + rb"(?=[,\]}])"


_STRING = b'"' + _any_number_of(rb'[^"\\]++', rb"\\.") + b'"'
_MEMBERS = re.compile(_member_pattern() + _any_number_of(b"," + _member_pattern()), re.DOTALL)
_KEY = re.compile(b"(" + _STRING + rb")[ \t\r\n]*:", re.DOTALL)
_SCALAR = re.compile(rb"[-+.\w]*")
_SPACE = re.compile(rb"[ \t\r\n]*")
# Whole escapes only, with the two halves of a surrogate pair together.
_TEXT = re.compile(_any_number_of(rb'[^"\\]++', rb"\\[^u]", rb"\\u[dD][89abAB]..\\u....", rb"\\u(?![dD][89abAB])...."))


class Opened(NamedTuple):
    """An array or object too large for one piece. Its members follow, and then `Closed`."""

    key: str | None
    empty: list[Any] | Json


class Members(NamedTuple):
    """The next members of the innermost array or object that is open."""

    values: list[Any] | Json


class Closed:
    pass


Piece = Opened | Members | Closed


class _Next(Enum):
    VALUE = auto()
    FIRST_MEMBER = auto()
    MEMBER = auto()
    TEXT = auto()
    DELIMITER = auto()


class JsonSplitter:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._brackets: list[bytes] = []
        self._next = _Next.VALUE
        self._key: str | None = None
        self._text: list[str] = []
        self.text_bytes = 0
        """The bytes read so far of a long string that has not ended yet."""

    def feed(self, chunk: bytes | bytearray) -> Iterator[Piece]:
        for start in range(0, len(chunk), PIECE_BYTES):
            self._buffer += chunk[start : start + PIECE_BYTES]
            while len(self._buffer) >= PIECE_BYTES:
                yield from self._step()

    def finish(self) -> Iterator[Piece]:
        while self._buffer:
            yield from self._step()
        if self._brackets or self._next is not _Next.DELIMITER:
            raise ValueError("unexpected end of data")

    def _step(self) -> Iterable[Piece]:
        if self._next is _Next.TEXT:
            return self._more_text()
        if self._take(self._length(_SPACE)):
            return ()
        if self._next is _Next.DELIMITER:
            return self._delimiter()
        return self._value() if self._next is _Next.VALUE else self._members()

    def _members(self) -> Iterable[Piece]:
        opening, closing = self._brackets[-1][:1], self._brackets[-1][1:]
        if found := _MEMBERS.match(self._buffer, 0, PIECE_BYTES):
            if not found.end() and (self._next is _Next.MEMBER or self._buffer[:1] == b","):
                raise ValueError("expected a value")
            self._next = _Next.DELIMITER
            return [Members(self._parsed(opening, found.end(), closing))]
        self._key, self._next = None, _Next.VALUE
        if opening == b"{":
            if not (key := _KEY.match(self._buffer, 0, PIECE_BYTES)):
                raise ValueError(f"expected a key of under {PIECE_BYTES} bytes, and a colon")
            length, rest = key.end(1), key.end() - key.end(1)
            self._key = self._parsed(b"", length, b"")
            self._take(rest)
        return ()

    def _value(self) -> Iterable[Piece]:
        first = bytes(self._buffer[:1])
        if not self._brackets and first != b"{":
            raise ValueError("expected an object")
        if first == b'"':
            self._take(1)
            self._next = _Next.TEXT
            return ()
        if first not in (b"{", b"["):
            return self._one_member(self._parsed(b"", self._length(_SCALAR), b""))
        if len(self._brackets) == MAX_REPLY_DEPTH:
            raise ValueError("depth limit exceeded")
        self._brackets.append(b"{}" if self._take(1) == b"{" else b"[]")
        self._next = _Next.FIRST_MEMBER
        return [Opened(self._key, {} if first == b"{" else [])]

    def _more_text(self) -> Iterable[Piece]:
        length = self._length(_TEXT, PIECE_BYTES - 1)
        # A cut must not fall inside a character, which has up to three bytes after its first.
        for _ in range(min(length, 3)):
            length -= b"\x80" <= self._buffer[length : length + 1] < b"\xc0"
        self._text.append(self._parsed(b'"', length, b'"'))
        self.text_bytes += length
        if self._buffer[:1] == b'"':
            self._take(1)
            text, self._text, self.text_bytes = "".join(self._text), [], 0
            return self._one_member(text)
        if not length:
            raise ValueError("invalid escape in a string")
        return ()

    def _one_member(self, value: object) -> Iterable[Piece]:
        self._next = _Next.DELIMITER
        return [Members([value] if self._key is None else {self._key: value})]

    def _delimiter(self) -> Iterable[Piece]:
        if not self._brackets or self._buffer[:1] not in (b",", self._brackets[-1][1:]):
            raise ValueError("unexpected character")
        if self._take(1) == b",":
            self._next = _Next.MEMBER
            return ()
        self._brackets.pop()
        return [Closed()]

    def _length(self, pattern: re.Pattern[bytes], most: int = PIECE_BYTES) -> int:
        found = pattern.match(self._buffer, 0, most)
        return found.end() if found else 0

    def _take(self, length: int) -> bytearray:
        taken = self._buffer[:length]
        del self._buffer[:length]
        return taken

    def _parsed(self, opening: bytes, length: int, closing: bytes) -> Any:
        return load(opening + self._take(length) + closing)


Edit = Callable[[Json], Json]
"""Edits a whole reply. It may remove, replace or add fields, but must decide by each field's path alone."""


@dataclass(slots=True)
class _Level:
    key: str | None
    is_object: bool
    is_kept: bool
    has_members: bool = False


class ReplyRewriter:
    """Applies `edit` to each piece, by wrapping the piece at its own path in an otherwise empty reply.

    The small fields of the top level are held back to the end, since an edit may add to them.
    """

    def __init__(self, edit: Edit) -> None:
        self.small_fields: Json = {}
        self._edit = edit
        self._levels: list[_Level] = []
        self._relayed_fields: set[str | None] = set()

    def rewritten(self, pieces: Iterable[Piece]) -> bytes:
        return b"".join(map(self._piece, pieces))

    def _piece(self, piece: Piece) -> bytes:
        if isinstance(piece, Opened):
            return self._open(piece)
        if isinstance(piece, Closed):
            return self._close()
        if len(self._levels) == 1:
            self.small_fields.update(piece.values)
            return b""
        return self._members(self._edited(piece)) if self._levels[-1].is_kept else b""

    def _open(self, piece: Opened) -> bytes:
        is_object = type(piece.empty) is dict
        if not self._levels:
            self._levels.append(_Level(None, is_object, is_kept=True))
            return b"{"
        opening = self._opening(piece) if self._levels[-1].is_kept else b""
        if opening and len(self._levels) == 1:
            self._relayed_fields.add(piece.key)
        self._levels.append(_Level(piece.key, is_object, is_kept=bool(opening)))
        return opening

    def _opening(self, piece: Opened) -> bytes:
        """Returns the container's opening bytes, or none if the edit removes or replaces a stand-in for it."""
        probe = {"": {}} if type(piece.empty) is dict else [{"": {}}]
        shown = load(dump(probe))
        if piece.key is None:
            return self._members([piece.empty])[:-1]
        if self._edited(Members({piece.key: shown})).get(piece.key) != probe:
            return b""
        return self._members({piece.key: piece.empty})[:-1]

    def _close(self) -> bytes:
        last = b""
        if len(self._levels) == 1:
            edited = self._edit(dict(self.small_fields))
            last = self._members({key: value for key, value in edited.items() if key not in self._relayed_fields})
        level = self._levels.pop()
        return last + (b"}" if level.is_object else b"]") if level.is_kept else b""

    def _edited(self, piece: Members) -> Any:
        value: Any = piece.values
        for level in reversed(self._levels[1:]):
            value = [value] if level.key is None else {level.key: value}
        value = self._edit(value)
        for level in self._levels[1:]:
            value = value[0 if level.key is None else level.key]
        return value

    def _members(self, values: list[Any] | Json) -> bytes:
        if not values:
            return b""
        level = self._levels[-1]
        comma, level.has_members = b"," * level.has_members, True
        return comma + dump(values)[1:-1]
