"""The one place where this process forgets a tenant that it no longer serves."""

from collections.abc import Callable
from dataclasses import dataclass

from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.cache.retention import erases_have_lapsed
from kvfence.cache.slice_tables import SliceTables
from kvfence.limits.queue import UpstreamQueues
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.resources.memory import MemoryBudget
from kvfence.semantic.cache import SemanticCache
from kvfence.store.contract import Clock, Store
from kvfence.telemetry.reporter import Reporter


@dataclass(frozen=True, slots=True)
class Departures:
    current: Callable[[], PolicySnapshot]
    store: Store
    reporter: Reporter
    memory: MemoryBudget
    queues: UpstreamQueues
    semantic: SemanticCache
    slice_tables: SliceTables
    clock: Clock

    def forget(self, tenant: Tenant) -> None:
        """Whatever may have worked for a departed tenant calls this afterwards. It leaves a live one alone."""
        snapshot, subject = self.current(), tenant.subject
        holder, roster = snapshot.directory.find(tenant.id, keep=False), snapshot.directory.roster
        if holder and holder.subject == subject:
            return
        if holder is None:
            self.reporter.metrics.forget(tenant.id)
            self.memory.forget(tenant.id)
            for queue in self.queues.by_upstream.values():
                queue.forget(tenant.id)
        self.reporter.counts.take(subject)
        snapshot.plans.pop(subject, None)
        self.slice_tables.by_subject.pop(subject, None)
        self.semantic.forget(tenant)
        if tenant.sanitize_policy != snapshot.policy.sanitize_policy_of("default"):
            snapshot.sanitizers.forget(tenant.sanitize_policy)
        if not tenant.erasures.under_way.locked():
            self.store.forget(Scope(tenant))
        # A tenant that only this gateway's files lack so far will need these.
        if roster.holder_of(tenant.id) is None or roster.has_ended(subject):
            roster.spending.forget(subject)
            if erases_have_lapsed(tenant, self.clock):
                roster.erasures.forget(subject)

    async def has_left_traces(self, tenant: Tenant) -> bool:
        """Whether the store has entries or erases of a tenant that this process has never known."""
        try:
            await self.store.begin(Scope(tenant), ())
            return bool((await self.store.tidy(Scope(tenant))).entries or tenant.erasures.latest)
        finally:
            self.forget(tenant)
