"""Copies the state of the store, the queues and the replicas into the metrics."""

import asyncio
from collections import Counter

from kvfence.limits.queue import Queues
from kvfence.store.contract import Store
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.replicas import STATES

SAMPLE_SECONDS = 1


class Vitals:
    def __init__(self, store: Store, queues: Queues, fleet: Fleet, reporter: Reporter) -> None:
        self._store = store
        self._queues = queues
        self._fleet = fleet
        self._reporter = reporter
        self._store_errors = self._audit_dropped = 0
        self._upstreams: set[str] = set()

    async def run(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(SAMPLE_SECONDS)

    def sample(self) -> None:
        metrics, health, dropped = self._reporter.metrics, self._store.health, self._reporter.audit.dropped
        metrics.store_up.set(not health.is_down)
        metrics.store_errors.inc(health.errors - self._store_errors)
        metrics.audit_dropped.inc(dropped - self._audit_dropped)
        self._store_errors, self._audit_dropped = health.errors, dropped
        states = {
            name: Counter(replica.state for replica in replicas.by_url.values())
            for (name, _), replicas in self._fleet.by_upstream.items()
        }
        # One that has left the policy goes to zero, and does not stay at its last value.
        self._upstreams.update(states)
        for name in self._upstreams:
            queue = self._queues.by_upstream[name]
            metrics.queued.labels(name).set(queue.waiting)
            metrics.running.labels(name).set(queue.running)
            for state in STATES:
                metrics.replicas.labels(name, state).set(states.get(name, Counter())[state])
