"""Copies the state of the store, the queues and the replicas into the metrics, and renders those."""

import asyncio
import time
from collections import Counter
from typing import TYPE_CHECKING

from kvfence.limits.queue import UpstreamQueues
from kvfence.store.contract import Store
from kvfence.telemetry.metrics import Metrics
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.replica import STATES

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry

SAMPLE_SECONDS = 1
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 4, 1


class GaugeSampler:
    def __init__(
        self, store: Store, queues: UpstreamQueues, pool: UpstreamPool, reporter: Reporter, registry: "Registry | None"
    ) -> None:
        self._registry = registry
        self._store = store
        self._queues = queues
        self._pool = pool
        self._reporter = reporter
        self._store_errors = self._audit_dropped = 0
        self._upstreams: set[str] = set()

    async def run(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(SAMPLE_SECONDS)

    def sample(self) -> None:
        self._reporter.catch_up()
        metrics, health, dropped = self._reporter.metrics, self._store.health, self._reporter.audit.dropped
        metrics.store_up.set(not health.is_down)
        metrics.store_errors.add(health.errors - self._store_errors)
        metrics.audit_dropped.add(dropped - self._audit_dropped)
        self._store_errors, self._audit_dropped = health.errors, dropped
        if self._registry:
            metrics.database_down.set(not self._registry.is_working)
            metrics.usage_waiting.set(self._registry.ledger.waiting_rows)
        states = {
            name: Counter(replica.state for replica in replicas.every)
            for (name, _), replicas in self._pool.by_upstream.items()
        }
        # An upstream that has left the policy is still sampled, so that its gauges drop to zero.
        self._upstreams.update(states)
        for name in self._upstreams:
            queue = self._queues.by_upstream[name]
            metrics.queued.set(queue.waiting, name)
            metrics.running.set(queue.running, name)
            for state in STATES:
                metrics.replicas.set(states.get(name, Counter())[state], name, state)


class MetricsRenderer:
    """Scrapes need no key, so concurrent ones share one rendering, and a pause after each limits the CPU they use."""

    def __init__(self, metrics: Metrics, gauges: GaugeSampler) -> None:
        self._metrics = metrics
        self._gauges = gauges
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[bytes] | None = None
        self._paused_until = 0.0

    async def render(self) -> bytes:
        self._next = self._next or asyncio.create_task(self._render_next())
        return await asyncio.shield(self._next)

    async def _render_next(self) -> bytes:
        async with self._lock:
            await asyncio.sleep(self._paused_until - time.monotonic())
            # A scrape that arrives after this point waits for the next rendering, so it never gets stale figures.
            self._next, started = None, time.monotonic()
            self._gauges.sample()
            text = await asyncio.to_thread(self._metrics.render)
            took = time.monotonic() - started
            self._paused_until = time.monotonic() + min(_PAUSE_FACTOR * took, _MAX_PAUSE_SECONDS)
            return text
