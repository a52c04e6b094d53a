"""Keeps each tenant's digests of clean passages, until an erase, the TTL or the process's limit ends them."""

import asyncio
from typing import NamedTuple

from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.sanitize.clean_passages import MAX_DIGESTS, CleanPassages
from kvfence.store.contract import Clock, Store

SWEEP_SECONDS = 1
TENANTS_PER_SWEEP = 64


class _Table(NamedTuple):
    tenant: Tenant
    digests: set[bytes]
    begun: float
    last_erase: int

    def has_ended(self, now: float) -> bool:
        has_expired = now >= self.begun + self.tenant.cache_policy.ttl_seconds
        return has_expired or self.tenant.erasures.latest != self.last_erase


class CleanPassageTables:
    """A table is dropped whole, so a request that began before an erase adds only to one that nobody reads."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.by_subject: dict[str, _Table] = {}
        self._store = store
        self._clock = clock

    def of(self, scope: Scope) -> CleanPassages | None:
        """Returns None for a scope whose requests must not be quicker for having been sent before."""
        if scope.is_unshared or not scope.policy.prefix_cache:
            return None
        tenant, now = scope.tenant, self._clock()
        table = self.by_subject.get(tenant.subject)
        if table is None or table.tenant.cache_policy != tenant.cache_policy or table.has_ended(now):
            table = self.by_subject[tenant.subject] = _Table(tenant, set(), now, tenant.erasures.latest)
        return CleanPassages(scope.passage_key(), table.digests)

    async def run(self) -> None:
        """Any look-up learns of erases through other gateways, so one is made for tenants that have fallen silent."""
        due: list[str] = []
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.sweep()
            due = due or list(self.by_subject)
            tables, due = filter(None, map(self.by_subject.get, due[:TENANTS_PER_SWEEP])), due[TENANTS_PER_SWEEP:]
            await asyncio.gather(*(self._store.begin(Scope(table.tenant), ()) for table in tables))

    def sweep(self) -> None:
        """At the limit the largest tables go, so a tenant that keeps within an even share never loses its own."""
        now = self._clock()
        self.by_subject = {subject: table for subject, table in self.by_subject.items() if not table.has_ended(now)}
        sizes = {subject: len(table.digests) for subject, table in self.by_subject.items()}
        total = sum(sizes.values())
        for subject in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total < MAX_DIGESTS:
                break
            total -= sizes[subject]
            del self.by_subject[subject]
