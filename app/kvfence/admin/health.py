"""What is wrong with this process now, for the top of the console and of `kvfence status`."""

import asyncio
import time
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from kvfence.admin.budgets import BudgetWatch
from kvfence.admin.isolation import channels_of, leak_of, why, worst_of
from kvfence.admin.plugins import PluginReports
from kvfence.admin.prefixes import UNSERVED_FIX, PrefixReports
from kvfence.admin.summary import summary_of
from kvfence.apis.content import Json
from kvfence.auth.operators import Operator
from kvfence.auth.registration import split_subject
from kvfence.errors import RequestError
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.live import LivePolicy
from kvfence.store.contract import Store
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.addresses import SHARED_FIX
from kvfence.upstream.canary.verdict import LEAK_FIX, State
from kvfence.upstream.plugin.status import PluginStatus, ProblemKind
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replica import Replica
from kvfence.upstream.replicas import ReplicaSet
from kvfence.upstream.routing import Upstream

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry

RESTORE_SHOWN_SECONDS = 86_400
MAX_BUDGETS_SHOWN = 50
_CHECK = "With the gateway's environment, `kvfence check` names the fault."


class Severity(IntEnum):
    """The worst comes first. All but the last are faults."""

    LEAK = auto()
    REFUSAL = auto()
    DOWN = auto()
    FAULT = auto()
    WARNING = auto()


class Problem(NamedTuple):
    severity: Severity
    what: str
    remedy: str
    tenant: str | None = None
    """Given only if the problem tells of nothing but this tenant."""

    def described(self) -> Json:
        level = "warning" if self.severity is Severity.WARNING else "fault"
        return {"level": level, "what": self.what, "remedy": self.remedy, "tenant": self.tenant}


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

    def summary(self) -> Json:
        """It names upstreams, so it is not for a confined operator."""
        return summary_of(self._pool.by_upstream.values())

    async def check_now(self, by: Operator, name: str) -> Json:
        """Starts the canary's checks on each replica of an upstream, and does not wait for them."""
        replicas = next((one for one in self._pool.by_upstream.values() if one.upstream.name == name), None)
        if replicas is None:
            raise RequestError(404, "upstream_not_found", "There is no such upstream.")
        if replicas.upstream.canary is None:
            raise RequestError(409, "canary_off", f"The canary is off for {name}. Set `canary: true` in the policy.")
        monitors = {one.url: one.monitor for one in replicas.every if one.monitor and one.targets}
        self._audit.event("check_requested", upstream=name, **by.in_audit(None))
        await asyncio.gather(*(monitor.check_now() for monitor in monitors.values()))
        return {"upstream": name, "checking": list(monitors)}

    def problems(self, operator: Operator) -> list[Json]:
        """The worst comes first. A confined operator gets only those of its own tenants."""
        found = [*self._of_engines(), *self._of_prefixes(), *self._of_policy(), *self._of_stores(), *self._of_restore()]
        if operator.is_confined:
            found = [problem for problem in found if problem.tenant and operator.sees(problem.tenant)]
        found += self._of_budgets(operator)
        return [problem.described() for problem in sorted(found, key=lambda problem: problem.severity)]

    def _completed(self, text: str) -> str:
        return self._policy.current.router.commands.completed(text)

    def _of_budgets(self, operator: Operator) -> Iterator[Problem]:
        unpriced = ((split_subject(subject)[0], advice) for subject, advice in self._budgets.unpriced.items())
        for tenant, advice in [one for one in unpriced if operator.sees(one[0])][:MAX_BUDGETS_SHOWN]:
            what = f"Some misses of {tenant} are refused, since a model under its cost_per_month has no price."
            yield Problem(Severity.REFUSAL, what, "Ask an admin." if operator.is_confined else f"It {advice}.", tenant)
        low = [standing for standing in self._budgets.running_low() if operator.sees(standing.tenant)]
        for standing in low[:MAX_BUDGETS_SHOWN]:
            yield Problem(Severity.WARNING, standing.what, self._budgets.remedy(), standing.tenant)
        if more := len(low[MAX_BUDGETS_SHOWN:]):
            yield Problem(
                Severity.WARNING,
                f"More budgets are running low: {more:,}.",
                "The metric kvfence_budget_used_ratio has them all.",
            )

    def _of_prefixes(self) -> Iterator[Problem]:
        for upstream, replica, prefix, standing in self._prefixes.standings():
            if standing.is_fault or standing.is_warning:
                what = f"On {upstream} at {replica.url}, {standing.about(prefix)}."
                yield Problem(Severity.FAULT if standing.is_fault else Severity.WARNING, what, standing.remedy or "")
        for name in self._prefixes.unserved():
            yield Problem(Severity.WARNING, f"No upstream serves a model of the public prefix {name}.", UNSERVED_FIX)

    def _of_policy(self) -> Iterator[Problem]:
        if rejection := self._policy.rejection:
            lines = [
                self._completed(rejection.reason),
                *(f"In force all the same: {change}." for change in rejection.withdrawn),
            ]
            what = f"The policy is stale: its files have been rejected since {rejection.since}."
            yield Problem(Severity.FAULT, f"{what} The previous policy still serves.", "\n".join(lines))
        snapshot = self._policy.current
        for name in snapshot.directory.ignored():
            what = f"The files' tenant {name} is ignored, since the database has another holder of that name."
            yield Problem(Severity.WARNING, what, "Rename the one in the file, or take it out.")
        for plan, count in list(snapshot.directory.roster.tenants_by_plan.items()):
            if plan and count and plan not in snapshot.policy.plans:
                yield Problem(
                    Severity.REFUSAL,
                    f"The plan {plan} is not in the policy, so its tenants get a 503.",
                    "Add it, or move them.",
                )

    def _of_restore(self) -> Iterator[Problem]:
        restore = self._registry and self._registry.follower.last_restore
        if restore and time.time() < restore.noticed_at + RESTORE_SHOWN_SECONDS:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(restore.noticed_at))
            what = f"The database lost changes at {when}, as in a restore. The known withdrawals were written back."
            yield Problem(Severity.WARNING, what, "Make again the tenants, keys and changes that are missing.")

    def _of_stores(self) -> Iterator[Problem]:
        if self._store.health.is_down:
            what = "Redis does not answer, so every request is a miss, and limits hold per process."
            yield Problem(Severity.FAULT, what, self._completed(f"Bring it back. {_CHECK}"))
        if self._registry:
            yield from _of_database(self._registry, self._completed(_CHECK))
        if self._audit.is_failing:
            yield Problem(
                Severity.FAULT, "The audit log cannot be written.", "Make room on its disk. The log has the cause."
            )
        if dropped := self._audit.dropped:
            what = f"Audit records were dropped since this process started: {dropped:,}."
            yield Problem(Severity.WARNING, what, "Give the audit log a faster disk or reader.")

    def _of_engines(self) -> Iterator[Problem]:
        for (name, _), replicas in self._pool.by_upstream.items():
            if not replicas.by_url:
                yield _without_address(replicas.upstream)
            elif names := ", ".join(replicas.unresolved):
                what = f"DNS does not answer for {names}, so some of {name}'s engines are not proven or erased."
                yield Problem(Severity.DOWN, what, "Mend DNS, or correct the name.")
            if replicas.upstream.shares_address:
                yield Problem(
                    Severity.WARNING, f"{name} is not dedicated, since another upstream has its address.", SHARED_FIX
                )
            for replica in replicas.every:
                where = replica.where
                yield from _of_replica(where, replicas.upstream, replica)
                if status := replica.plugin_status:
                    yield from self._of_plugin(where, replicas, status)

    def _of_plugin(self, where: str, replicas: ReplicaSet, status: PluginStatus) -> Iterator[Problem]:
        for problem in status.problems:
            severity = Severity.LEAK if problem.kind is ProblemKind.CONNECTOR else Severity.FAULT
            yield Problem(severity, f"On {where}, {problem.reason}.", problem.remedy)
        if reason := self._plugins.why_unmet(replicas, status):
            yield Problem(Severity.FAULT, f"{where} cannot honour engine_tokens, since {reason}.", status.unmet_fix)


def _without_address(upstream: Upstream) -> Problem:
    if upstream.policy.pods:
        what = f"The pods of {upstream.name} have no address, so nothing behind its router is proven or erased."
        return Problem(Severity.DOWN, what, "Start the engines, or correct `pods`.")
    return Problem(Severity.DOWN, f"{upstream.name} has no address.", "Start the engine, or correct its url.")


def _of_replica(where: str, upstream: Upstream, replica: Replica) -> Iterator[Problem]:
    if leak := leak_of(replica):
        what = f"{where} leaks between tenants, so requests are refused."
        yield Problem(Severity.LEAK, what, f"{why(leak)} {LEAK_FIX}")
    elif replica.heartbeat.is_unreachable:
        yield Problem(Severity.DOWN, f"{where} is down.", "Start it, or correct its url or key.")
    elif replica.state == "down":
        yield Problem(Severity.DOWN, f"{where} fails every request.", "See its log, and check its key.")
    else:
        yield from _of_missing_proof(where, upstream, replica)


def _of_missing_proof(where: str, upstream: Upstream, replica: Replica) -> Iterator[Problem]:
    prefix, *others = channels_of(upstream, replica)
    if (media := next(iter(others), None)) and media["state"] == "refused":
        what = f"{where} is not proven to keep tenants' images apart, so they are refused."
        yield Problem(Severity.REFUSAL, what, media["remedy"])
    if not ((worst := worst_of(replica)) and worst.state is State.UNVERIFIED and prefix["remedy"]):
        return
    if prefix["state"] == "refused":
        what = f"{where} is not proven to isolate tenants, so requests are refused."
        yield Problem(Severity.REFUSAL, what, prefix["remedy"])
    else:
        yield Problem(Severity.WARNING, f"{where} is not proven to isolate tenants.", prefix["remedy"])


def _of_database(registry: "Registry", check: str) -> Iterator[Problem]:
    if not registry.follower.is_up:
        what = "The database does not answer, so changes and erases fail, and usage waits in memory."
        yield Problem(Severity.FAULT, what, f"Bring it back before this gateway stops. {check}")
    elif registry.is_read_only:
        what = "The database is read-only, so changes and erases fail, and usage waits in memory."
        yield Problem(Severity.FAULT, what, "Promote a standby, or make the URL's host lead to the primary.")
    elif registry.ledger.is_failing:
        what = "The database does not take the ledger's rows, so usage waits in memory."
        yield Problem(Severity.FAULT, what, "Mend it before this gateway stops. The log has the cause.")
