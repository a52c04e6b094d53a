"""What is wrong with this process now, for the top of the console and of `kvfence status`."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from kvfence.admin.budgets import BudgetWatch
from kvfence.admin.isolation import targets_of
from kvfence.admin.plugins import PluginReports
from kvfence.admin.prefixes import UNSERVED_FIX, PrefixReports
from kvfence.apis.content import Json
from kvfence.auth.operators import Operator
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.live import LivePolicy
from kvfence.store.contract import Store
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.addresses import SHARED_FIX
from kvfence.upstream.canary.verdict import LEAK_FIX, Channel, State
from kvfence.upstream.plugin import PluginStatus
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replicas import ReplicaSet

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry

RESTORE_SHOWN_SECONDS = 86_400
MAX_BUDGETS_SHOWN = 50


class Problem(NamedTuple):
    level: Literal["fault", "warning"]
    what: str
    remedy: str
    tenant: str | None = None
    """Given only if the problem tells of nothing but this tenant."""


class Health:
    def __init__(
        self,
        policy: LivePolicy[PolicySnapshot],
        store: Store,
        registry: "Registry | None",
        audit: AuditLog,
        pool: UpstreamPool,
        plugins: PluginReports,
        prefixes: PrefixReports,
        budgets: BudgetWatch,
    ) -> None:
        self._budgets = budgets
        self._policy, self._store, self._registry = policy, store, registry
        self._audit, self._pool, self._plugins, self._prefixes = audit, pool, plugins, prefixes

    def problems(self, operator: Operator) -> list[Json]:
        """Faults come first. A confined operator gets only those of its own tenants."""
        found = [*self._of_engines(), *self._of_prefixes(), *self._of_policy(), *self._of_stores(), *self._of_restore()]
        if operator.is_confined:
            found = [problem for problem in found if problem.tenant and operator.sees(problem.tenant)]
        found += self._of_budgets(operator)
        return [problem._asdict() for problem in sorted(found, key=lambda problem: problem.level)]

    def _of_budgets(self, operator: Operator) -> Iterator[Problem]:
        low = [standing for standing in self._budgets.running_low() if operator.sees(standing.tenant)]
        for standing in low[:MAX_BUDGETS_SHOWN]:
            yield Problem("warning", standing.what, self._budgets.remedy(), standing.tenant)
        if more := len(low[MAX_BUDGETS_SHOWN:]):
            yield Problem(
                "warning", f"More budgets are running low: {more:,}.", "kvfence_budget_used_ratio has them all."
            )

    def _of_prefixes(self) -> Iterator[Problem]:
        for upstream, replica, prefix, standing in self._prefixes.standings():
            if standing.is_fault or standing.is_warning:
                what = f"On {upstream} at {replica.url}, {standing.about(prefix)}."
                yield Problem("fault" if standing.is_fault else "warning", what, standing.remedy or "")
        for name in self._prefixes.unserved():
            yield Problem("warning", f"No upstream serves a model of the public prefix {name}.", UNSERVED_FIX)

    def _of_policy(self) -> Iterator[Problem]:
        if rejection := self._policy.rejection:
            lines = [rejection.reason, *(f"In force all the same: {change}." for change in rejection.withdrawn)]
            yield Problem(
                "fault", f"The policy is stale: its files have been rejected since {rejection.since}.", "\n".join(lines)
            )
        snapshot = self._policy.current
        for name in snapshot.directory.ignored():
            what = f"The files' tenant {name} is ignored, since the database has another holder of that name."
            yield Problem("warning", what, "Rename the one in the file, or take it out.")
        for plan, count in list(snapshot.directory.roster.tenants_by_plan.items()):
            if plan and count and plan not in snapshot.policy.plans:
                yield Problem(
                    "fault", f"The plan {plan} is not in the policy, so its tenants get a 503.", "Add it, or move them."
                )

    def _of_restore(self) -> Iterator[Problem]:
        restore = self._registry and self._registry.follower.last_restore
        if restore and time.time() < restore.noticed_at + RESTORE_SHOWN_SECONDS:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(restore.noticed_at))
            what = f"The database lost changes at {when}, as in a restore. The known withdrawals were written back."
            yield Problem("warning", what, "Make again the tenants, keys and changes that are missing.")

    def _of_stores(self) -> Iterator[Problem]:
        if self._store.health.is_down:
            what = "Redis does not answer, so every request is a miss, and limits hold per process."
            yield Problem("fault", what, "Bring it back. kvfence check names the fault.")
        if self._registry:
            yield from _of_database(self._registry)
        if self._audit.is_failing:
            yield Problem("fault", "The audit log cannot be written.", "Make room on its disk. The log has the cause.")
        if dropped := self._audit.dropped:
            what = f"Audit records were dropped since this process started: {dropped:,}."
            yield Problem("warning", what, "Give the audit log a faster disk or reader.")

    def _of_engines(self) -> Iterator[Problem]:
        for (name, _), replicas in self._pool.by_upstream.items():
            if not replicas.by_url:
                yield Problem("fault", f"{name} has no address.", "Start the engine, or correct its url.")
            if replicas.upstream.shares_address:
                yield Problem(
                    "warning", f"{name} is not dedicated, since another upstream has its address.", SHARED_FIX
                )
            for replica in replicas.by_url.values():
                where = f"{name} at {replica.url}"
                if any(target.state is State.LEAKING for target in targets_of(replica, Channel.PREFIX)):
                    yield Problem("fault", f"{where} leaks between tenants, so requests are refused.", LEAK_FIX)
                elif replica.heartbeat.is_unreachable:
                    yield Problem("fault", f"{where} is down.", "Start the engine, or correct its url or key.")
                elif replica.state == "down":
                    yield Problem("fault", f"{where} fails every request.", "See the engine's log, and check its key.")
                elif replica.state == "unverified":
                    yield Problem(
                        "warning", f"{where} is not proven to isolate tenants.", "Its prefix channel has the cause."
                    )
                if status := replica.plugin_status:
                    yield from self._of_plugin(where, replicas, status)

    def _of_plugin(self, where: str, replicas: ReplicaSet, status: PluginStatus) -> Iterator[Problem]:
        for problem in status.problems:
            yield Problem("fault", f"On {where}, {problem.reason}.", problem.remedy)
        if reason := self._plugins.why_unmet(replicas, status):
            yield Problem("fault", f"{where} cannot honour engine_tokens, since {reason}.", "Run kvfence check.")


def _of_database(registry: "Registry") -> Iterator[Problem]:
    if not registry.follower.is_up:
        what = "The database does not answer, so changes and erases fail, and usage waits in memory."
        yield Problem("fault", what, "Bring it back before this gateway stops. kvfence check names the fault.")
    elif registry.is_read_only:
        what = "The database is read-only, so changes and erases fail, and usage waits in memory."
        yield Problem("fault", what, "Promote a standby, or make the URL's host lead to the primary.")
    elif registry.ledger.is_failing:
        what = "The database does not take the ledger's rows, so usage waits in memory."
        yield Problem("fault", what, "Mend it before this gateway stops. The log has the cause.")
