"""Keeps each tenant's digests of clean passages, until an erase, the TTL or the process's limit ends them."""

import asyncio
from typing import NamedTuple

from kvfence.auth.erasures import Erasures
from kvfence.auth.scope import Scope
from kvfence.sanitize.clean_passages import MAX_DIGESTS, CleanPassages
from kvfence.store.contract import Clock

SWEEP_SECONDS = 1


class _Table(NamedTuple):
    digests: set[bytes]
    begun: float
    ttl_seconds: int
    erasures: Erasures
    last_erase: int

    def has_ended(self, now: float) -> bool:
        return now >= self.begun + self.ttl_seconds or self.erasures.latest != self.last_erase


class CleanPassageTables:
    """A table is dropped whole, so a request that began before an erase adds only to one that nobody reads."""

    def __init__(self, clock: Clock) -> None:
        self.by_subject: dict[str, _Table] = {}
        self._clock = clock

    def of(self, scope: Scope) -> CleanPassages | None:
        """Returns None for a scope whose requests must not be quicker for having been sent before."""
        if scope.is_unshared or not scope.policy.prefix_cache:
            return None
        subject, ttl, now = scope.tenant.subject, scope.policy.ttl_seconds, self._clock()
        table = self.by_subject.get(subject)
        if table is None or table.ttl_seconds != ttl or table.has_ended(now):
            table = self.by_subject[subject] = _Table(set(), now, ttl, scope.erasures, scope.erasures.latest)
        return CleanPassages(scope.passage_key(), table.digests)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.sweep()

    def sweep(self) -> None:
        """At the limit the largest tables go, so a tenant that keeps within an even share never loses its own."""
        now = self._clock()
        self.by_subject = {subject: table for subject, table in self.by_subject.items() if not table.has_ended(now)}
        sizes = {subject: len(table.digests) for subject, table in self.by_subject.items()}
        total = sum(sizes.values())
        for subject in sorted(sizes, key=sizes.__getitem__, reverse=True) if total >= MAX_DIGESTS else ():
            if total >= MAX_DIGESTS:
                total -= sizes[subject]
                del self.by_subject[subject]
