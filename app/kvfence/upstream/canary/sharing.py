"""Shares the canary's findings among processes, through a store that is not trusted.

The store can lose, withhold or replay what is posted. Each value is sealed for its place and carries its time, so the
worst that this does is to make a process check for itself.
"""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

from cryptography.fernet import InvalidToken
from pydantic import TypeAdapter, ValidationError

from kvfence.upstream.canary.verdict import Verdict
from kvfence.upstream.notices import Noticeboard, sealed_place

LEASE_SECONDS = 6
ASKED_SECONDS = 60
_CLOCK_SKEW_SECONDS = 5


@dataclass(frozen=True, slots=True)
class CanaryFinding:
    """A verdict with its times, which are Unix times."""

    verdict: Verdict
    checked_at: float
    seen_at: float
    """When a check or a look last bore it out."""
    challenged_at: float
    """When that last included a stranger's call."""

    def is_newer_than(self, other: "CanaryFinding | None") -> bool:
        return other is None or (self.checked_at, self.seen_at) > (other.checked_at, other.seen_at)


class SharedFindings:
    def __init__(self, board: Noticeboard, key: bytes) -> None:
        self._board, self._key = board, key
        self._holder = secrets.token_bytes(16)
        self._findings = TypeAdapter(CanaryFinding)

    async def read(self, subject: bytes, max_age: float) -> CanaryFinding | None:
        name, seal = sealed_place(self._key, b"finding", subject)
        with suppress(InvalidToken, ValidationError):
            finding = self._findings.validate_json(seal.decrypt(await self._board.notice(name) or b""))
            if time.time() - max_age < finding.checked_at <= finding.seen_at < time.time() + _CLOCK_SKEW_SECONDS:
                return finding
        return None

    async def post(self, subject: bytes, finding: CanaryFinding, max_age: float) -> None:
        name, seal = sealed_place(self._key, b"finding", subject)
        await self._board.notice(name, seal.encrypt(self._findings.dump_json(finding)), max_age)

    async def asked_at(self, subject: bytes) -> float:
        """When an operator lately asked any process for a check, or 0."""
        name, seal = sealed_place(self._key, b"asked", subject)
        with suppress(InvalidToken):
            return float(seal.decrypt(await self._board.notice(name) or b"", ASKED_SECONDS))
        return 0

    async def ask(self, subject: bytes, at: float) -> None:
        name, seal = sealed_place(self._key, b"asked", subject)
        await self._board.notice(name, seal.encrypt(repr(at).encode()), ASKED_SECONDS)

    async def claim(self, subject: bytes) -> bool:
        """Takes or renews the lease on a check. Returns False only if another process has lately said it holds it."""
        name, seal = sealed_place(self._key, b"lease", subject)
        ours = seal.encrypt(self._holder)
        if (found := await self._board.notice(name, ours, LEASE_SECONDS, replace=False)) is None:
            return True
        with suppress(InvalidToken):
            if seal.decrypt(found, LEASE_SECONDS) not in (self._holder, b""):
                return False
        await self._board.notice(name, ours, LEASE_SECONDS)
        return True

    async def release(self, subject: bytes) -> None:
        name, seal = sealed_place(self._key, b"lease", subject)
        await self._board.notice(name, seal.encrypt(b""), 1)
