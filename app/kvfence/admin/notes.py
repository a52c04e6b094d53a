"""What the console remembers between requests: which sessions are open, and what became of each form.

A note is sealed, and posted to the database and to Redis, so the console works while either is away. A process keeps
a note itself only if neither took it.
"""

from collections.abc import Sequence
from contextlib import suppress

import orjson
from cryptography.fernet import Fernet, InvalidToken

from kvfence.apis.content import Json
from kvfence.upstream.canary.sharing import Noticeboard, sealed_place

MAX_OWN_NOTES = 10_000

Subject = tuple[str, ...]
"""It is part of the note's key, and is stored nowhere."""


class Notes:
    """A note that has `is_final` wins over one that has not, since a board may have missed the later one."""

    def __init__(self, boards: Sequence[Noticeboard], key: bytes, seconds: int) -> None:
        self._boards, self._key, self._seconds = boards, key, seconds
        self._own: dict[str, bytes] = {}

    async def read(self, subject: Subject) -> Json | None:
        name, seal = self._place(subject)
        found = [*[await board.notice(name) for board in self._boards], self._own.get(name)]
        notes = filter(None, (_opened(seal, one) for one in found))
        return max(notes, key=lambda note: "is_final" in note, default=None)

    async def post(self, subject: Subject, note: Json) -> bool:
        """Returns False if there are boards and none took it."""
        name, seal = self._place(subject)
        self._own[name] = sealed = seal.encrypt(orjson.dumps(note))
        for board in self._boards:
            await board.notice(name, sealed, self._seconds)
        return await self._hand_over(name, sealed)

    async def claim(self, subject: Subject, note: Json) -> bool:
        """Posts the note unless there is one. Of callers that race, one gets True."""
        name, seal = self._place(subject)
        if name in self._own:
            return False
        self._own[name] = sealed = seal.encrypt(orjson.dumps(note))
        for board in self._boards:
            if _opened(seal, await board.notice(name, sealed, self._seconds, replace=False)):
                self._own.pop(name, None)
                return False
        await self._hand_over(name, sealed)
        return True

    async def _hand_over(self, name: str, sealed: bytes) -> bool:
        """A board that is away does not say so, so the note is read back."""
        for board in self._boards:
            if await board.notice(name) == sealed:
                if self._own.get(name) == sealed:
                    del self._own[name]
                return True
        if len(self._own) > MAX_OWN_NOTES:
            del self._own[next(iter(self._own))]
        return not self._boards

    def _place(self, subject: Subject) -> tuple[str, Fernet]:
        return sealed_place(self._key, *(part.encode() for part in subject))


def _opened(seal: Fernet, sealed: bytes | None) -> Json | None:
    with suppress(InvalidToken):
        return dict(orjson.loads(seal.decrypt(sealed or b"")))
    return None
