"""This process's copy of what the database holds. Requests read only this, never the database."""

import threading
from collections import Counter
from itertools import islice
from typing import NamedTuple

from sortedcontainers import SortedList

from kvfence.auth.erasures import ErasureLog


def subject_of(name: str, incarnation: str = "") -> str:
    """Returns what a tenant's keys are derived from. No name holds a line feed."""
    return f"{name}\n{incarnation}" if incarnation else name


def split_subject(subject: str) -> tuple[str, str]:
    name, _, incarnation = subject.partition("\n")
    return name, incarnation


class IssuedKey(NamedTuple):
    digest: str
    name: str | None
    expires: float | None

    @property
    def id(self) -> str:
        return self.digest.removeprefix("sha256:")[:12]


class Registration(NamedTuple):
    """A tenant of the database. Its settings stay JSON until it is used, so that 100,000 of them cost little."""

    name: str
    incarnation: str
    """It is drawn anew each time that the name is taken, so that a new holder inherits nothing."""
    plan: str | None = None
    settings: str = "{}"
    keys: tuple[IssuedKey, ...] = ()


class Roster:
    """One thread at a time writes it, and any may read it. Without a database it holds only the erases."""

    def __init__(self) -> None:
        self.registrations: dict[str, Registration] = {}
        self.by_digest: dict[str, Registration] = {}
        self.tenants_by_plan: Counter[str | None] = Counter()
        self.monthly_tokens: dict[str, tuple[str, int]] = {}
        """The ledger's newest month and that month's total, by subject."""
        self.erasures = ErasureLog()
        self._names: SortedList[str] = SortedList()
        self._names_lock = threading.Lock()

    @property
    def is_complete(self) -> bool:
        """False while there is a database that has not been read yet."""
        return not self.erasures.unknown_before

    def names_after(self, name: str, limit: int) -> list[str]:
        with self._names_lock:
            return list(islice(self._names.irange(name, inclusive=(False, True)), limit))

    def put(self, name: str, new: Registration | None) -> bool:
        """Adds, replaces or removes a tenant, and returns whether that changed anything."""
        old = self.registrations.get(name)
        if new == old:
            return False
        if new:
            self.registrations[name] = new
            self.by_digest.update((key.digest, new) for key in new.keys)
            self.tenants_by_plan[new.plan] += 1
        else:
            del self.registrations[name]
        if old:
            self.tenants_by_plan[old.plan] -= 1
            for key in old.keys:
                if self.by_digest.get(key.digest) is old:
                    del self.by_digest[key.digest]
        if not (old and new):
            with self._names_lock:
                (self._names.add if new else self._names.remove)(name)
        return True
