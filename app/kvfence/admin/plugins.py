"""Reports what the vLLM plugin says of each replica, and alerts on its problems and on unmet `engine_tokens`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from kvfence.admin.prefixes import PrefixReports
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.plugin.status import Holding, PluginProblem, PluginStatus, ProblemKind, partitioned_on
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replica import Replica
from kvfence.upstream.replicas import ReplicaSet

SAMPLE_SECONDS = 1


class PluginReports:
    def __init__(
        self, current: Callable[[], PolicySnapshot], pool: UpstreamPool, reporter: Reporter, prefixes: PrefixReports
    ) -> None:
        self._prefixes = prefixes
        self._warned: set[tuple[str, str, str, str | None]] = set()
        self._current = current
        self._pool = pool
        self._reporter = reporter
        self._sampled: object = None
        self._alerted: set[tuple[str, str]] = set()
        self._problems: set[tuple[str, str, ProblemKind, str]] = set()

    async def run(self) -> None:
        while True:
            answers = [(replica.url, replicas.models, status) for replicas, replica, status in self._answers()]
            state = self._current().fingerprint, answers
            if state != self._sampled:
                self._sample()
                self._sampled = state
            self._sample_problems(self._sample_prefixes())
            await asyncio.sleep(SAMPLE_SECONDS)

    def sample_again(self) -> None:
        self._sampled = None

    def described(self, replica: Replica) -> dict[str, Any] | None:
        if (status := replica.plugin_status) is None:
            return None
        figures = {"pool_tokens": status.pool_tokens, "resident_tokens": self._by_tenant(status)}
        state = {"installed": status.ranks > 0, "active": status.is_active, "reason": status.why_off}
        problems = [problem._asdict() for problem in status.problems]
        return {**state, **figures, "connectors": status.connectors, "problems": problems}

    def _answers(self) -> Iterator[tuple[ReplicaSet, Replica, PluginStatus]]:
        for replicas in self._pool.by_upstream.values():
            yield from ((replicas, one, status) for one in replicas.by_url.values() if (status := one.plugin_status))

    def _sample(self) -> None:
        active, unmet = {}, {}
        resident: dict[tuple[str, ...], int] = {}
        for replicas, replica, status in self._answers():
            where, reason = (replicas.upstream.name, replica.url), self.why_unmet(replicas, status)
            active[where], unmet[where] = status.is_active, reason is not None
            resident |= {(*where, tenant): tokens for tenant, tokens in self._by_tenant(status).items()}
            if reason and where not in self._alerted:
                self._reporter.partitions_unmet(*where, reason)
        self._alerted = {where for where, is_unmet in unmet.items() if is_unmet}
        metrics = self._reporter.metrics
        metrics.plugin_active.replace(active)
        metrics.partitions_unmet.replace(unmet)
        metrics.resident_tokens.replace(resident)

    def _sample_prefixes(self) -> dict[Replica, list[PluginProblem]]:
        """Returns the faults, and logs each lesser problem once."""
        pinned: Counter[tuple[str, str, str]] = Counter()
        faults: dict[Replica, list[PluginProblem]] = {}
        warned = set()
        for upstream, replica, prefix, standing in self._prefixes.standings():
            where = upstream, replica.url, prefix.name
            pinned[where] += replica.publisher.held.prefixes.get(prefix.id, Holding()).pinned_tokens
            if standing.is_fault:
                problem = PluginProblem(ProblemKind.PUBLIC_PREFIX, standing.about(prefix), standing.remedy or "")
                faults.setdefault(replica, []).append(problem)
            elif standing.is_warning and (warning := (*where, standing.reason)) not in warned:
                warned.add(warning)
                if warning not in self._warned:
                    self._reporter.prefix_unshared(*warning, standing.remedy)
        self._warned = warned
        self._reporter.metrics.pinned_tokens.replace(pinned)
        return faults

    def _sample_problems(self, prefix_faults: dict[Replica, list[PluginProblem]]) -> None:
        counts: dict[tuple[str, str, ProblemKind], int] = {}
        found = set()
        for replicas, replica, status in self._answers():
            where = replicas.upstream.name, replica.url
            counts |= {(*where, kind): 0 for kind in ProblemKind}
            for kind, reason, remedy in (*status.problems, *prefix_faults.get(replica, ())):
                counts[*where, kind] += 1
                found.add(problem := (*where, kind, reason))
                if problem not in self._problems:
                    self._reporter.plugin_problem(*problem, remedy)
        self._problems = found
        self._reporter.metrics.plugin_problems.replace(counts)

    def why_unmet(self, replicas: ReplicaSet, status: PluginStatus) -> str | None:
        snapshot = self._current()
        tenants = snapshot.directory.in_use()
        return status.why_unmet(partitioned_on(replicas.upstream, replicas.models, snapshot.router, tenants))

    def _by_tenant(self, status: PluginStatus) -> dict[str, int]:
        tenants = self._current().directory.in_use() if status.resident_tokens else ()
        return {one.id: tokens for one in tenants if (tokens := status.resident_tokens.get(one.partition))}
