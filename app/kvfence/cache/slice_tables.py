"""Keeps each tenant's table of remembered slices, until an erase, the TTL or the process's limit ends it."""

import asyncio
from typing import NamedTuple

from kvfence.apis.slices import MAX_REMEMBERED, SliceTable
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.store.contract import Clock, Store

SWEEP_SECONDS = 1
TENANTS_PER_SWEEP = 64


class _DatedTable(NamedTuple):
    tenant: Tenant
    slices: SliceTable
    expires: float
    last_erase: int

    def has_ended(self, now: float) -> bool:
        return now >= self.expires or self.tenant.erasures.latest != self.last_erase

    def is_for(self, tenant: Tenant) -> bool:
        return self.tenant is tenant or self.tenant.cache_policy == tenant.cache_policy


class SliceTables:
    """A table is dropped whole, so a request that began before an erase adds only to one that nobody reads."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.by_subject: dict[str, _DatedTable] = {}
        self._store = store
        self._clock = clock

    def of(self, tenant: Tenant) -> SliceTable:
        table, now = self.by_subject.get(tenant.subject), self._clock()
        if table is None or not table.is_for(tenant) or table.has_ended(now):
            table = _DatedTable(tenant, {}, now + tenant.cache_policy.ttl_seconds, tenant.erasures.latest)
            self.by_subject[tenant.subject] = table
        return table.slices

    async def run(self) -> None:
        """Any look-up learns of erases through other gateways, so one is made for tenants that have fallen silent."""
        due: list[str] = []
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.sweep()
            due = due or list(self.by_subject)
            tables = filter(None, map(self.by_subject.get, due[:TENANTS_PER_SWEEP]))
            del due[:TENANTS_PER_SWEEP]
            await asyncio.gather(*(self._store.begin(Scope(table.tenant), ()) for table in tables))

    def sweep(self) -> None:
        """At the limit the largest tables go, so a tenant that keeps within an even share never loses its own."""
        now = self._clock()
        self.by_subject = {subject: table for subject, table in self.by_subject.items() if not table.has_ended(now)}
        total = sum(len(table.slices) for table in self.by_subject.values())
        while total >= MAX_REMEMBERED:
            largest = max(self.by_subject, key=lambda subject: len(self.by_subject[subject].slices))
            total -= len(self.by_subject.pop(largest).slices)
