"""The live state of every upstream, which outlasts policy reloads."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress

from kvfence.errors import RequestError, UpstreamError
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.attempt import Attempt, attempts_on
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.isolation import OutboundRequest
from kvfence.upstream.replicas import ReplicaSet
from kvfence.upstream.routing import Router, Upstream

TakeSlot = Callable[[Upstream, int], AbstractAsyncContextManager[object]]
"""Waits in an upstream's queue, on one tenant's behalf, for a call of so many tokens."""


class UpstreamPool:
    def __init__(self, client: UpstreamClient, reporter: Reporter) -> None:
        self.by_upstream: dict[tuple[str, str], ReplicaSet] = {}
        """Keyed by upstream and engine name. A different engine is fenced differently, so its verdicts start anew."""
        self._discoveries: dict[str, EngineDiscovery] = {}
        self._client = client
        self._reporter = reporter

    def adopt(self, router: Router) -> None:
        former, self._discoveries = self._discoveries, {}
        for upstream in router.upstreams:
            known = former.get(upstream.name)
            if known and known.follows(upstream):
                self._discoveries[upstream.name] = former.pop(upstream.name)
            else:
                self._discoveries[upstream.name] = EngineDiscovery(self._client, upstream, self._reporter.log, known)
                self._discoveries[upstream.name].start(on_new_engine=self._follow_discoveries)
        for discovery in former.values():
            discovery.stop()
        self._follow_discoveries()

    def stop(self) -> None:
        for replicas in self.by_upstream.values():
            replicas.stop()
        for discovery in self._discoveries.values():
            discovery.stop()

    async def discovery_of(self, upstream: Upstream) -> EngineDiscovery:
        """Waits a limited time for the first discovery, so that a conversation's first turn is edited like the rest."""
        discovery = self._discovery(upstream)
        await discovery.ready()
        return discovery

    async def attempts(self, chosen: Upstream, outbound: OutboundRequest) -> Iterator[Attempt]:
        """Uses the upstream's current policy, so that after a reload its new key goes only to its new hosts."""
        with suppress(UpstreamError):
            await self._discovery(chosen).recognise()
        if not self._replicas(chosen).looked_up.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replicas(chosen).looked_up.wait(), chosen.policy.timeouts.connect_seconds)
        replicas, call = self._replicas(chosen), outbound.call
        ordered = replicas.in_order_for(call, lambda: (outbound.salt + call.opening()).encode())
        return attempts_on(self._client, replicas.upstream, ordered)

    def _discovery(self, chosen: Upstream) -> EngineDiscovery:
        discovery = self._discoveries.get(chosen.name)
        # A request that began before a reload was authorized for the upstream as it was.
        if discovery is None or discovery.upstream.policy.dedicated_to != chosen.policy.dedicated_to:
            raise RequestError(503, "upstream_changed", "This upstream has just been changed. Send the request again.")
        return discovery

    def _replicas(self, chosen: Upstream) -> ReplicaSet:
        return self.by_upstream[chosen.name, self._discovery(chosen).upstream.engine_name]

    def _follow_discoveries(self) -> None:
        former, self.by_upstream = self.by_upstream, {}
        for name, discovery in self._discoveries.items():
            key = name, discovery.upstream.engine_name
            self.by_upstream[key] = (
                former.pop(key) if key in former else ReplicaSet(discovery, self._client, self._reporter)
            )
            self.by_upstream[key].follow(discovery)
        for replicas in former.values():
            replicas.stop()
