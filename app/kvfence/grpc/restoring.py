"""Turns the sanitizer's edits back in a call's replies."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from kvfence.grpc.methods import string_spots
from kvfence.protocol.reading import Spot
from kvfence.sanitize.restoring import Restorer
from kvfence.sanitize.substitutions import Substitutions

MAX_HELD_REPLIES = 64


class ReplyRestorer:
    """A reply that may end in the middle of an edit waits for the next, if `may_hold` says that one is sure to come."""

    def __init__(self, substitutions: Substitutions, may_hold: bool) -> None:
        self._substitutions = substitutions
        self._restorer = Restorer(substitutions)
        self._may_hold = may_hold
        self._held: list[Any] = []

    def take(self, reply: Any) -> list[Any]:
        """The replies that can go out now."""
        if reply is None or not self._substitutions.any_made:
            return [reply]
        self._held.append(deepcopy(reply))  # The handler may use it again.
        is_unfinished = any(self._restorer.is_unfinished("".join(map(_read, spots))) for spots in self._fields())
        return [] if self._may_hold and is_unfinished and len(self._held) < MAX_HELD_REPLIES else self.rest()

    def rest(self) -> list[Any]:
        for spots in self._fields():
            texts = [self._restorer.restored(spot.read()) for spot in spots]
            # They differ only if an edit was split between replies, which shows that the field grows in fragments.
            if len(spots) > 1 and (joined := self._restorer.restored("".join(map(_read, spots)))) != "".join(texts):
                texts = [*[""] * (len(spots) - 1), joined]
            for spot, text in zip(spots, texts, strict=True):
                spot.write(text)
        ready, self._held = self._held, []
        return ready

    def _fields(self) -> Iterator[list[Spot]]:
        """Each string field, in each held reply that has it."""
        by_path = defaultdict(list)
        for reply in self._held:
            for spot in string_spots(reply):
                by_path[spot.path].append(spot)
        yield from by_path.values()


def _read(spot: Spot) -> str:
    return spot.read()
