"""This process's copy of what the database holds. Requests read only this, never the database."""

import threading
from collections import Counter
from itertools import islice

from sortedcontainers import SortedList

from kvfence.auth.erasures import ErasureLog
from kvfence.auth.listing import FileListing
from kvfence.auth.registration import Registration, split_subject
from kvfence.auth.spending import Spending


class Roster:
    """One thread at a time writes it, and any may read it. Without a database it has no registrations."""

    def __init__(self) -> None:
        self.registrations: dict[str, Registration] = {}
        """The database's own live tenants."""
        self.others: dict[str, Registration] = {}
        """The last holder of each other name: a tenant of the files, or a removed one."""
        self.listing = FileListing()
        self.by_digest: dict[str, Registration] = {}
        self.tenants_by_plan: Counter[str | None] = Counter()
        self.spending = Spending()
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

    def holder_of(self, name: str) -> Registration | None:
        return self.registrations.get(name) or self.others.get(name)

    def has_ended(self, subject: str) -> bool:
        holder = self.holder_of(split_subject(subject)[0])
        return holder is not None and ((holder.removed and not holder.is_missed) or holder.subject != subject)

    def put(self, name: str, new: Registration | None) -> bool:
        """Takes a name's row, and returns whether that changed anything."""
        if new == self.holder_of(name):
            return False
        if new and (new.removed or new.in_files):
            self.others[name] = new
            self._register(name, None)
        else:
            self._register(name, new)
            self.others.pop(name, None)
        return True

    def _register(self, name: str, new: Registration | None) -> None:
        old = self.registrations.get(name)
        if new == old:
            return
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
