"""Undoes the sanitizer's edits in a call's replies."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from kvfence.apis.content import FieldRef
from kvfence.grpc.methods import string_refs
from kvfence.sanitize.substitutions import Restorer, Substitutions

MAX_HELD_REPLIES = 64


class ReplyRestorer:
    """In a stream, a reply that may end in the middle of an edit is held until the next reply or the call's end."""

    def __init__(self, substitutions: Substitutions, server_streams: bool, client_streams: bool) -> None:
        self._substitutions = substitutions
        self._restorer = Restorer(substitutions)
        self._server_streams = server_streams
        # A client that streams too may wait for each reply before it sends more.
        self._may_hold = server_streams and not client_streams
        self._held: list[Any] = []

    def take(self, reply: Any) -> list[Any]:
        """Returns the replies that can be sent now."""
        if reply is None or not self._substitutions.any_made:
            return [reply]
        self._held.append(deepcopy(reply))  # The handler may use it again.
        is_unfinished = any(self._restorer.is_unfinished("".join(map(_read, refs))) for refs in self._fields())
        if self._may_hold and is_unfinished and len(self._held) < MAX_HELD_REPLIES:
            return []
        return self.rest(is_end=not self._server_streams)

    def rest(self, is_end: bool = True) -> list[Any]:
        restore_last = self._restorer.restored if is_end else self._restorer.restored_so_far
        for refs in self._fields():
            texts = [*(self._restorer.restored_so_far(ref.read()) for ref in refs[:-1]), restore_last(refs[-1].read())]
            # The texts differ only if an edit was split between replies, so the field must be streamed in fragments.
            if len(refs) > 1 and (joined := restore_last("".join(map(_read, refs)))) != "".join(texts):
                texts = [*[""] * (len(refs) - 1), joined]
            for ref, text in zip(refs, texts, strict=True):
                ref.write(text)
        ready, self._held = self._held, []
        return ready

    def _fields(self) -> Iterator[list[FieldRef]]:
        """Yields, for each string field, its references in all the held replies."""
        by_path = defaultdict(list)
        for reply in self._held:
            for ref in string_refs(reply):
                by_path[ref.path].append(ref)
        yield from by_path.values()


def _read(ref: FieldRef) -> str:
    return ref.read()
