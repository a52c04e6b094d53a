"""The live state of every upstream, which outlasts policy reloads."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace

from kvfence.apis.content import Json
from kvfence.errors import RequestError, UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.addresses import AddressBook
from kvfence.upstream.attempt import Attempt, Result, try_in_turn
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.isolation import OutboundRequest
from kvfence.upstream.replica import Services
from kvfence.upstream.replicas import RESOLVE_SECONDS, ReplicaSet
from kvfence.upstream.routing import Router, Upstream
from kvfence.upstream.weights import WeightsBoard

TakeSlot = Callable[[Upstream, int], AbstractAsyncContextManager[object]]
"""Waits in an upstream's queue, on one tenant's behalf, for a call of so many tokens."""

READY_SECONDS = 120
"""A process that still lacks a first verdict after this long is ready all the same."""


class UpstreamPool:
    def __init__(self, services: Services, weights_board: WeightsBoard) -> None:
        self._weights_board = weights_board
        self.by_upstream: dict[tuple[str, str], ReplicaSet] = {}
        """Keyed by upstream and engine name. A different engine is fenced differently, so its verdicts start anew."""
        self._discoveries: dict[str, EngineDiscovery] = {}
        self._services, self._client, self._log = services, services.client, services.reporter.log
        self._addresses, self._addresses_compared = AddressBook(), asyncio.Event()
        self._comparer: asyncio.Task[None] | None = None
        self._ready_at = time.monotonic() + READY_SECONDS

    def adopt(self, router: Router) -> None:
        former, self._discoveries = self._discoveries, {}
        for upstream in router.upstreams:
            known = former.get(upstream.name)
            if known and known.follows(upstream):
                self._discoveries[upstream.name] = former.pop(upstream.name)
            else:
                self._discoveries[upstream.name] = EngineDiscovery(self._client, upstream, self._log, known)
                self._discoveries[upstream.name].start(self._follow_discoveries, self._weights_board)
        for discovery in former.values():
            discovery.stop()
        self._compare_addresses(router.upstreams)
        self._follow_discoveries()

    def stop(self) -> None:
        if self._comparer:
            self._comparer.cancel()
        for replicas in self.by_upstream.values():
            replicas.stop()
        for discovery in self._discoveries.values():
            discovery.stop()

    def require_ready(self) -> None:
        """Once ready, a process stays so: an engine's later trouble is no reason to stop serving hits."""
        if self._addresses_compared.is_set() and all(one.is_settled for one in self.by_upstream.values()):
            self._ready_at = 0
        if time.monotonic() < self._ready_at:
            raise RequestError(503, "starting", "The gateway is still checking its upstreams. Try again shortly.")

    async def call(
        self, chosen: Upstream, outbound: OutboundRequest, send: Callable[[Attempt], Awaitable[Result]]
    ) -> Result:
        """Calls `send` for each replica in turn, until one may have begun work.

        It uses the upstream's current policy, so that after a reload its new key goes only to its new hosts.
        """
        replicas, call = await self.known_replicas(chosen), outbound.call
        ordered = replicas.in_order_for(call, outbound.tenant, lambda: (outbound.salt + call.opening()).encode())
        return await try_in_turn(self._client, replicas.upstream, ordered, outbound.tenant, send)

    async def known_replicas(self, chosen: Upstream) -> ReplicaSet:
        """After a start or a reload, waits a limited time for the kind of engine and for its addresses."""
        if not self.discovery_of(chosen).is_recognised:
            with suppress(UpstreamError):
                await self.discovery_of(chosen).recognise()
        if chosen.policy.dedicated_to:
            await self._addresses_compared.wait()
        if not self._replicas(chosen).looked_up.is_set():
            await wait_at_most(chosen.policy.timeouts.connect_seconds, self._replicas(chosen).looked_up)
        return self._replicas(chosen)

    def discovery_of(self, chosen: Upstream) -> EngineDiscovery:
        discovery = self._discoveries.get(chosen.name)
        # A request that began before a reload was authorized for the upstream as it was.
        if discovery is None or discovery.upstream.policy.dedicated_to != chosen.policy.dedicated_to:
            raise RequestError(503, "upstream_changed", "This upstream has just been changed. Send the request again.")
        return discovery

    def models_of(self, chosen: Upstream) -> list[Json]:
        """Returns what its engines have lately listed."""
        discovery = self._discoveries.get(chosen.name)
        return list(discovery.listed.values()) if discovery else []

    def _replicas(self, chosen: Upstream) -> ReplicaSet:
        return self.by_upstream[chosen.name, self.discovery_of(chosen).upstream.engine_name]

    def _compare_addresses(self, upstreams: list[Upstream]) -> None:
        """Until their names are resolved, requests for dedicated upstreams wait."""
        if self._comparer:
            self._comparer.cancel()
        self._mark_shared(upstreams)
        if len({upstream.policy.dedicated_to for upstream in upstreams}) < 2:
            return self._addresses_compared.set()

        async def keep_comparing() -> None:
            while True:
                await self._addresses.look_up(upstreams)
                if self._mark_shared(upstreams):
                    self._follow_discoveries()
                self._addresses_compared.set()
                await asyncio.sleep(RESOLVE_SECONDS)

        self._addresses_compared.clear()
        self._comparer = start_supervised("Addresses", keep_comparing, self._log)

    def _mark_shared(self, upstreams: list[Upstream]) -> bool:
        """Returns whether anything has changed."""
        sharing = self._addresses.sharing(upstreams)
        changed = [one for name, one in self._discoveries.items() if one.upstream.shares_address != (name in sharing)]
        for discovery in changed:
            discovery.upstream = replace(discovery.upstream, shares_address=discovery.upstream.name in sharing)
        return bool(changed)

    def _follow_discoveries(self) -> None:
        former, self.by_upstream = self.by_upstream, {}
        for name, discovery in self._discoveries.items():
            key = name, discovery.upstream.engine_name
            self.by_upstream[key] = former.pop(key) if key in former else ReplicaSet(discovery, self._services)
            self.by_upstream[key].follow(discovery)
        for replicas in former.values():
            replicas.stop()
