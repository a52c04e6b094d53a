"""One upstream's replicas, and the order in which a conversation tries them."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from kvfence.apis.call import ApiCall
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.monitor import CanaryMonitor
from kvfence.upstream.canary.verdict import Channel, State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.plugin import PluginMonitor, PluginStatus
from kvfence.upstream.routing import Upstream, replica_urls

STATES = ("leaking", "down", "unverified", "isolated", "unchecked")
"""A replica is in the first of these that applies to it."""
DOWN_SECONDS = 5
RESOLVE_SECONDS = 10
_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.5, 4


@dataclass
class Replica:
    url: str
    monitor: CanaryMonitor | None = None
    plugin: PluginMonitor | None = None
    in_flight: int = 0
    down_until: float = 0

    @property
    def is_down(self) -> bool:
        return time.monotonic() < self.down_until

    @property
    def state(self) -> str:
        targets = [one for one in self.monitor.targets.values() if one.sets_replica_state] if self.monitor else []
        found: set[str] = {one.verdict.state for one in targets if one.verdict}
        if self.is_down or (self.monitor and self.monitor.is_down):
            found.add("down")
        return next((state for state in STATES if state in found), "unchecked")

    @property
    def plugin_status(self) -> PluginStatus | None:
        return self.plugin.status if self.plugin else None

    @property
    def pods(self) -> int:
        """How many caches the canary has found behind the URL, or 0 if it has not counted them."""
        targets = self.monitor.targets.values() if self.monitor else ()
        return max((one.verdict.pods for one in targets if one.verdict and one.channel is Channel.PREFIX), default=0)

    def partitions_media(self, call: ApiCall) -> bool:
        """Whether the plugin mixes the salt into media hashes, the salt is proven to arrive, and no pod is unheard."""
        if not (self.monitor and call.api.generates and (status := self.plugin_status)):
            return False
        verdict = self.monitor.verdict(call.model, call.api)
        return verdict.state is State.ISOLATED and 0 < verdict.pods <= status.ranks

    def mark_down(self) -> None:
        self.down_until = time.monotonic() + DOWN_SECONDS
        if self.monitor:
            self.monitor.invalidate()


class ReplicaSet:
    def __init__(self, discovery: EngineDiscovery, client: UpstreamClient, reporter: Reporter) -> None:
        self.by_url: dict[str, Replica] = {}
        self._discovery = discovery
        self.upstream: Upstream = discovery.upstream
        self.looked_up = asyncio.Event()
        self._client = client
        self._reporter = reporter
        self._resolver: asyncio.Task[None] | None = None

    @property
    def models(self) -> list[str]:
        return self._discovery.models

    def follow(self, discovery: EngineDiscovery) -> None:
        former, upstream = self.upstream, discovery.upstream
        self._discovery, self.upstream = discovery, upstream
        if self._resolver:
            self._resolver.cancel()
        if upstream.policy.expand_addresses:
            # The old URL's addresses must not be sent the new API key while the new URL is being resolved.
            if former.policy.url != upstream.policy.url:
                self._set_urls(())
                self.looked_up.clear()
            self._set_urls(list(self.by_url))
            self._resolver = start_supervised("Resolver", self._keep_resolving, self._reporter.log)
        else:
            self._set_urls(upstream.policy.url)
            self.looked_up.set()

    def stop(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        self._set_urls(())

    def in_order_for(self, call: ApiCall, conversation: Callable[[], bytes]) -> list[Replica]:
        """Orders by rendezvous hashing, so that all gateways agree and a change of replicas moves few conversations."""
        replicas = list(self.by_url.values())
        if len(replicas) < 2:
            return replicas
        key, load_limit = conversation(), sum(one.in_flight for one in replicas) / len(replicas) * _OVERLOAD_FACTOR
        for replica in replicas:
            if replica.monitor:
                replica.monitor.watch(call.model, call.api, Channel.PREFIX)

        def preference(replica: Replica) -> tuple[bool, bool, bool, bytes]:
            is_unchecked = replica.monitor is not None and not replica.monitor.has_verdict(call.model, call.api)
            is_overloaded = replica.in_flight > load_limit + _OVERLOAD_SLACK
            return replica.is_down, is_unchecked, is_overloaded, hashlib.sha256(key + replica.url.encode()).digest()

        return sorted(replicas, key=preference)

    def _set_urls(self, urls: Iterable[str]) -> None:
        former, self.by_url = self.by_url, {url: self.by_url.get(url) or Replica(url) for url in urls}
        for url, replica in {**former, **self.by_url}.items():
            if replica.plugin is None:
                replica.plugin = PluginMonitor(self._client, lambda: self.upstream, url, self._reporter.log)
            elif url not in self.by_url:
                replica.plugin.stop()
            if self.upstream.canary and url in self.by_url:
                replica.monitor = replica.monitor or CanaryMonitor(self._client, self._discovery, url, self._reporter)
                replica.monitor.follow(self._discovery)
            elif replica.monitor:
                replica.monitor.stop()
                # A removed replica keeps its verdicts, for the requests that have already chosen it.
                replica.monitor = None if url in self.by_url else replica.monitor

    async def _keep_resolving(self) -> None:
        while True:
            # The last addresses stay in use while DNS is failing.
            with suppress(OSError):
                self._set_urls(await replica_urls(self.upstream))
            self.looked_up.set()
            await asyncio.sleep(RESOLVE_SECONDS if self.by_url else 1)
