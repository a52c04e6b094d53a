"""Rewrites a reply that is too large to hold, as it passes through."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from kvfence.apis.content import Json
from kvfence.apis.json_pieces import Closed, Members, Opened, Piece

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
        shown = orjson.loads(orjson.dumps(probe))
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
        return comma + orjson.dumps(values)[1:-1]
