"""What the console remembers between requests: which sessions are open, and what became of each form.

A note is sealed, and posted to the database and to Redis, so the console works while either is away. A process keeps
a note itself if neither took it, and a final one until both have it.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import orjson
from cryptography.fernet import Fernet, InvalidToken

from kvfence.apis.content import Json
from kvfence.upstream.notices import Noticeboard, sealed_place

MAX_OWN_NOTES = 10_000
RETRY_SECONDS = 2

Subject = tuple[str, ...]
"""It is part of the note's key, and is stored nowhere."""


class Notes:
    """A note that has `is_final` wins over one that has not, since a board may have missed the later one."""

    def __init__(self, boards: Sequence[Noticeboard], key: bytes, seconds: int) -> None:
        self._boards, self._key, self._seconds = boards, key, seconds
        self._own: dict[str, bytes] = {}
        self._owed: dict[str, bytes] = {}
        """The final notes that some board lacks. That board must not be left saying that a session is open."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            for name, sealed in list(self._owed.items()):
                if not any(taken := await self._send(name, sealed)):
                    break
                if all(taken):
                    self._owed.pop(name, None)

    async def read(self, subject: Subject) -> Json | None:
        name, seal = self._place(subject)
        found = [*[await board.notice(name) for board in self._boards], self._own.get(name), self._owed.get(name)]
        notes = filter(None, (_opened(seal, one) for one in found))
        return max(notes, key=lambda note: "is_final" in note, default=None)

    async def post(self, subject: Subject, note: Json) -> bool:
        """Returns False if there are boards and none took it."""
        name, seal = self._place(subject)
        self._own[name] = sealed = seal.encrypt(orjson.dumps(note))
        taken = await self._send(name, sealed)
        if "is_final" in note and not all(taken):
            self._owed[name] = sealed
        self._let_go(name, taken)
        return any(taken) or not taken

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
        self._let_go(name, await self._taken(name, sealed))
        return True

    async def _send(self, name: str, sealed: bytes) -> list[bool]:
        for board in self._boards:
            await board.notice(name, sealed, self._seconds)
        return await self._taken(name, sealed)

    async def _taken(self, name: str, sealed: bytes) -> list[bool]:
        """A board that is away does not say so, so the note is read back."""
        return [await board.notice(name) == sealed for board in self._boards]

    def _let_go(self, name: str, taken: list[bool]) -> None:
        if any(taken):
            self._own.pop(name, None)
        for notes in (self._own, self._owed):
            if len(notes) > MAX_OWN_NOTES:
                del notes[next(iter(notes))]

    def _place(self, subject: Subject) -> tuple[str, Fernet]:
        return sealed_place(self._key, *(part.encode() for part in subject))


def _opened(seal: Fernet, sealed: bytes | None) -> Json | None:
    with suppress(InvalidToken):
        return dict(orjson.loads(seal.decrypt(sealed or b"")))
    return None
