"""Prometheus metrics. Every label's values come from the policy or the source, so no client can add a series."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.exposition import AcrossWorkers, CounterMetric, Figures, Gauge, Histogram, exposition_of
from kvfence.telemetry.tally import RequestKind, RequestSums, Tally

_WAITS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OVERHEADS = (0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_REPLICA = ("upstream", "replica")


class Metrics:
    def __init__(self, catch_up: Callable[[], None]) -> None:
        self._catch_up = catch_up
        self._all: list[CounterMetric | Histogram | Gauge] = []
        self._lock = threading.Lock()
        self.render_all_workers: Callable[[], bytes] | None = None
        self.changed = threading.Event()
        self._requests = self._counter("requests", "Requests, by final status", "tenant", "route", "status")
        self._cache = self._counter("cache_outcomes", "What the cache did, and why", "tenant", "outcome", "reason")
        self._evictions = self._counter("evictions", "Entries that a tenant's own writes pushed out", "tenant")
        self._tokens = self._counter("tokens", "Tokens that the engine processed, or a hit saved", "tenant", "kind")
        self._public = self._counter("public_tokens", "Prompt tokens read from a public prefix", "tenant", "prefix")
        self._findings = self._counter("findings", "Requests that a sanitizer rule matched", "tenant", "rule")
        self.broken_seals = self._counter("broken_seals", "Entries that had been tampered with")
        self.store_errors = self._counter("store_errors", "Store calls that failed")
        self.audit_dropped = self._counter("audit_dropped", "Audit records that could not be written")
        self._queue_wait = self._histogram("queue_wait", "Time in the fair queue", _WAITS, "upstream")
        self._first_token = self._histogram("first_token", "Time to a streamed miss's first event", _WAITS, "upstream")
        self._overhead = self._histogram("overhead", "Time in the gateway and its store", _OVERHEADS, "outcome")
        self.store_up = self._gauge("store_up", "1 while the store answers", "min")
        self.database_down = self._gauge("database_down", "1 while the database is away or takes no writes", "max")
        self.usage_waiting = self._gauge("usage_waiting_rows", "Ledger rows that are not saved yet", "sum")
        self.policy_stale = self._gauge("policy_stale", "1 while the policy's files are rejected", "max")
        budget = "tenant", "key_id", "budget"
        self.budget_used = self._gauge("budget_used_ratio", "The part of a month's budget that is used", "max", *budget)
        self.budget_spent = self._gauge("budget_spent", "1 while a budget refuses requests", "max", *budget)
        self.queued = self._gauge("queued_requests", "Requests in the fair queue", "sum", "upstream")
        self.running = self._gauge("upstream_requests", "Calls to the engine in flight", "sum", "upstream")
        self.replicas = self._gauge("replicas", "Replicas by canary verdict, or down", "max", "upstream", "state")
        self.plugin_active = self._gauge("plugin_active", "1 where the vLLM plugin is on", "max", *_REPLICA)
        self.plugin_problems = self._gauge("plugin_problems", "What the vLLM plugin reports", "max", *_REPLICA, "kind")
        self.partitions_unmet = self._gauge("partitions_unmet", "1 where engine_tokens fails", "max", *_REPLICA)
        self.resident_tokens = self._gauge(
            "engine_resident_tokens", "Tokens in the engine's KV cache", "max", *_REPLICA, "tenant"
        )
        self.pinned_tokens = self._gauge("prefix_pinned_tokens", "A public prefix's tokens", "max", *_REPLICA, "prefix")

    def add(self, records: Iterable[AuditRecord], tally: Tally) -> None:
        with self._lock:
            for kind, sums in tally.items():
                self._count(kind, sums)
            for record in records:
                if record.cache:
                    self._time(record)
                if record.public_tokens:
                    self._public.add(record.public_tokens, record.tenant, record.measurements.public_prefix)
        self.changed.set()

    def forget(self, tenant: str) -> None:
        self._catch_up()
        with self._lock:
            for counter in (self._requests, self._cache, self._evictions, self._tokens, self._public, self._findings):
                counter.forget(tenant)
        self.changed.set()

    def figures(self, with_created: bool = False) -> Figures:
        self._catch_up()
        return {family: values for metric in self._all for family, values in metric.figures(with_created).items()}

    def render(self) -> bytes:
        if self.render_all_workers:
            return self.render_all_workers()
        # Prometheus's own Python client has this switch.
        is_off = os.environ.get("PROMETHEUS_DISABLE_CREATED_SERIES", "").lower() in ("true", "1", "t")
        return exposition_of(self.figures(with_created=not is_off))

    def _count(self, kind: RequestKind, sums: RequestSums) -> None:
        tenant = kind.tenant or ""
        self._requests.add(sums.requests, tenant, kind.route or "", kind.status)
        for rule in kind.rules or ():
            self._findings.add(sums.requests, tenant, rule)
        if not kind.cache:
            return
        self._cache.add(sums.requests, tenant, kind.cache, kind.cache_reason or "")
        if kind.cache == "hit":
            self._tokens.add(sums.prompt_tokens + sums.completion_tokens, tenant, "saved")
        else:
            self._tokens.add(sums.prompt_tokens, tenant, "prompt")
            self._tokens.add(sums.completion_tokens, tenant, "completion")
            if kind.has_cached_tokens:
                self._tokens.add(sums.cached_tokens, tenant, "cached")
        if sums.evictions:
            self._evictions.add(sums.evictions, tenant)

    def _time(self, record: AuditRecord) -> None:
        measurements = record.measurements
        if measurements.queue_wait is not None:
            self._queue_wait.observe(measurements.queue_wait, record.upstream)
        if measurements.first_event is not None:
            self._first_token.observe(measurements.first_event - measurements.started, record.upstream)
        if record.status == 200:
            self._overhead.observe(measurements.seconds - measurements.waiting_seconds, record.cache)

    def _counter(self, name: str, meaning: str, *labels: str) -> CounterMetric:
        self._all.append(counter := CounterMetric(f"kvfence_{name}", meaning, *labels))
        return counter

    def _histogram(self, name: str, meaning: str, bounds: Sequence[float], label: str) -> Histogram:
        self._all.append(histogram := Histogram(f"kvfence_{name}_seconds", meaning, bounds, label))
        return histogram

    def _gauge(self, name: str, meaning: str, across_workers: AcrossWorkers, *labels: str) -> Gauge:
        self._all.append(gauge := Gauge(f"kvfence_{name}", meaning, across_workers, *labels))
        return gauge
