"""Undoes the sanitizer's edits in a call's replies."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from kvfence.apis.content import FieldRef
from kvfence.grpc.methods import string_refs
from kvfence.sanitize.restoring import Restorer, Substitutions

MAX_HELD_REPLIES = 64


class ReplyRestorer:
    """With `may_hold`, a reply that may end in the middle of an edit is held until the next reply or the call's end."""

    def __init__(self, substitutions: Substitutions, may_hold: bool) -> None:
        self._substitutions = substitutions
        self._restorer = Restorer(substitutions)
        self._may_hold = may_hold
        self._held: list[Any] = []

    def take(self, reply: Any) -> list[Any]:
        """Returns the replies that can be sent now."""
        if reply is None or not self._substitutions.any_made:
            return [reply]
        self._held.append(deepcopy(reply))  # The handler may use it again.
        is_unfinished = any(self._restorer.is_unfinished("".join(map(_read, refs))) for refs in self._fields())
        return [] if self._may_hold and is_unfinished and len(self._held) < MAX_HELD_REPLIES else self.rest()

    def rest(self) -> list[Any]:
        for refs in self._fields():
            texts = [self._restorer.restored(ref.read()) for ref in refs]
            # The texts differ only if an edit was split between replies, so the field must be streamed in fragments.
            if len(refs) > 1 and (joined := self._restorer.restored("".join(map(_read, refs)))) != "".join(texts):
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
