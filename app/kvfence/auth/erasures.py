"""When each of a tenant's erases happened, so that what it erased stays void whatever a store says later."""

import asyncio
import hashlib
import threading
from collections.abc import Iterable
from typing import NamedTuple

from kvfence.auth.keys import TenantKeys, framed, mac

EVERYTHING = "*"
"""The target of an erase of the whole tenant. A narrow one is the digest of a user's name or a request's id."""
ANY_USER = "@"
"""Noted beside an erase of a user. It covers no entry, and changes the salts that users share."""
MAX_TARGETS = 10_000
"""Past this many, the oldest narrow erases are widened into one of all that the tenant stored before them."""
MAX_SKEW_MS = 60_000


class Erasure(NamedTuple):
    subject: str
    target: str
    at: int
    user: str | None = None
    """The name behind the target, if it is a `name_target`. The database replaces it, and never stores it."""


def user_target(subject: str, user: str) -> str:
    return _digest(subject, "user", user)


def name_target(subject: str, user: str) -> str:
    """Noted beside an erase that also takes the user's name out of the database. It covers no entry."""
    return _digest(subject, "name", user)


def request_target(subject: str, request_id: str) -> str:
    return _digest(subject, "request", request_id)


def tag_of(keys: TenantKeys, target: str) -> str:
    """Returns a name for an erase's target from which nobody without the secret can guess a user."""
    return mac(keys.tagging, target.encode())[:10].hex()


def user_tag(keys: TenantKeys, subject: str, user: str) -> str:
    return tag_of(keys, user_target(subject, user))


def _digest(*parts: str) -> str:
    """No secret goes into it, so an erase that the database holds outlasts a change of the secret."""
    return hashlib.sha256(framed(*(part.encode() for part in parts))).hexdigest()[:32]


class Erasures:
    """One tenant's erases. Times are in milliseconds."""

    def __init__(self, subject: str, log: "ErasureLog") -> None:
        self.times: dict[str, int] = {}
        self.latest = 0
        """The time of the last erase, even of one whose target this process does not know."""
        self.under_way = asyncio.Lock()
        """An erase holds this, so that the tenant's erases take turns and each counts its own entries."""
        self.last_seconds = 0.0
        """How long the last one kept the store busy."""
        self._subject = subject
        self._log = log

    def last_of(self, targets: Iterable[str] = ()) -> int:
        """Returns the time of the last erase that covers any of these targets, or 0."""
        times = self.times
        if not times:
            return self._log.unknown_before
        return max(self._log.unknown_before, *(times.get(target, 0) for target in (EVERYTHING, *targets)))

    def note_new(self, target: str, now: int) -> int:
        """Notes an erase that is made now, after every earlier one whatever the clock says. Returns its time."""
        self.note(target, at := max(now, self.latest + 1))
        return at

    def note(self, target: str, at: int) -> None:
        with self._log.lock:
            if at <= self.times.get(target, 0):
                return
            self.times[target], self.latest = at, max(self.latest, at)
            if len(self.times) > MAX_TARGETS:
                widened = sorted(self.times.values())[MAX_TARGETS // 10]
                kept = {name: time for name, time in self.times.items() if time > widened}
                self.times = {EVERYTHING: widened} | kept
            self._log.recent[self._subject] = None


class ErasureLog:
    """Every tenant's erases, as far as this process knows. Any thread may add to it."""

    def __init__(self) -> None:
        self.unknown_before = 0
        """Until the database has been read, all that is older than this process may have been erased."""
        self.recent: dict[str, None] = {}
        """The subjects with an erase that a rollback of the store could still undo."""
        self.lock = threading.Lock()
        self._by_subject: dict[str, Erasures] = {}

    def of(self, subject: str) -> Erasures:
        return self._by_subject.get(subject) or self._by_subject.setdefault(subject, Erasures(subject, self))

    def times_by_subject(self) -> dict[str, dict[str, int]]:
        with self.lock:
            return {subject: dict(one.times) for subject, one in self._by_subject.copy().items() if one.times}

    def forget(self, subject: str) -> None:
        self._by_subject.pop(subject, None)
