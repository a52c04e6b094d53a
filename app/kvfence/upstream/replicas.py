"""One upstream's replicas, and the order in which a conversation tries them."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from kvfence.apis.base import Api
from kvfence.apis.call import ApiCall
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.monitor import CanaryMonitor
from kvfence.upstream.canary.runner import CanarySite
from kvfence.upstream.canary.sharing import SharedFindings
from kvfence.upstream.canary.target import UNCHECKED
from kvfence.upstream.canary.verdict import State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.grammars import WarmGrammars
from kvfence.upstream.heartbeat import Heartbeat
from kvfence.upstream.plugin import GRAMMARS, PluginMonitor, PluginStatus
from kvfence.upstream.public.publisher import PrefixPublisher, PublisherSite
from kvfence.upstream.public.reuse import ReuseCounter
from kvfence.upstream.routing import Upstream, replica_urls

STATES = ("leaking", "down", "unverified", "uncached", "isolated", "unchecked")
"""A replica is in the first of these that applies to it."""
RESOLVE_SECONDS = 10
_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.5, 4


class Services(NamedTuple):
    """What every replica of a process uses."""

    client: UpstreamClient
    shared: SharedFindings
    reporter: Reporter
    reuse: ReuseCounter


class Replica:
    def __init__(self, url: str, discovery: EngineDiscovery, services: Services) -> None:
        self.url, self.in_flight = url, 0
        self.monitor: CanaryMonitor | None = None
        self.grammars = WarmGrammars()
        self.plugin = PluginMonitor(services.client, lambda: self._discovery.upstream, url, self._on_status)
        self.publisher = PrefixPublisher(self._publisher_site(services))
        self.reuse = services.reuse
        self.heartbeat = Heartbeat(services.client, url, self._start_checks, self._on_away, self._on_back)
        self._discovery, self._services = discovery, services
        log = services.reporter.log
        self._tasks = [
            start_supervised("Heartbeat", lambda: self.heartbeat.run(lambda: self._discovery), log),
            start_supervised("PluginMonitor", self.plugin.run, log),
            start_supervised("Announcer", self.publisher.keep_announcing, log),
            start_supervised("Publisher", self.publisher.keep_publishing, log),
        ]

    @property
    def fails_requests(self) -> bool:
        targets = self.monitor.targets if self.monitor else ()
        return self.heartbeat.fails_every_request or any(target.is_failing for target in targets)

    @property
    def state(self) -> str:
        targets = self.monitor.targets if self.monitor else ()
        found = {str(one.state) for one in targets if one.sets_replica_state}
        if self.heartbeat.is_unreachable or self.fails_requests:
            found.add("down")
        return next((state for state in STATES if state in found), "unchecked")

    @property
    def is_settled(self) -> bool:
        """Whether a first request would be answered, or fail, without a wait for the canary."""
        if self.monitor is None or self.heartbeat.is_unreachable:
            return True
        knows_prefixes = self.publisher.is_settled or not self.heartbeat.models
        return self.heartbeat.has_listed and self.plugin.was_asked and knows_prefixes and self.monitor.is_settled

    @property
    def plugin_status(self) -> PluginStatus | None:
        return self.plugin.status

    @property
    def pods(self) -> int:
        """How many caches the canary has found behind the URL, or 0 if it has not counted them."""
        return self.monitor.pods if self.monitor else 0

    def plugin_fences(self, part: str) -> bool:
        """Behind one URL there may be pods that the plugin's answer does not speak for."""
        status = self.plugin.status
        return status is not None and status.fences(part) and 0 < self.pods <= status.ranks

    def plugin_partitions(self, call: ApiCall, part: str) -> bool:
        """Whether the plugin keeps this call's media or grammars apart, which it does by the salt."""
        if not (self.monitor and call.api.generates and self.plugin_fences(part)):
            return False
        return self.monitor.verdict(call.model, call.api).state is State.ISOLATED

    def keeps_media_ids(self, api: Api) -> bool:
        """Whether media ids reach the engine. A router that may drop them also hides the engine's OpenAPI document."""
        return self._discovery.upstream.engine.takes_media_ids and self._discovery.describes(api.route)

    def follow(self, discovery: EngineDiscovery) -> None:
        self._discovery, upstream = discovery, discovery.upstream
        if upstream.canary is None and self.monitor:
            self.monitor.stop()
            self.monitor = None
        elif self.monitor:
            self.monitor.follow(upstream)
        elif upstream.canary:
            client, shared, reporter, _ = self._services
            self.monitor = CanaryMonitor(
                CanarySite(client, upstream, self.url, shared, reporter, self.heartbeat.on_answer)
            )
            self._start_checks()

    def stop(self) -> None:
        """It keeps its verdicts, for the requests that have already chosen it."""
        for task in self._tasks:
            task.cancel()
        if self.monitor:
            self.monitor.stop()

    def _publisher_site(self, services: Services) -> PublisherSite:
        upstream, audit = lambda: self._discovery.upstream, services.reporter.audit
        return PublisherSite(
            services.client, upstream, self.url, self.plugin, lambda: self.pods, audit, self._check_public
        )

    def _on_status(self) -> None:
        self.publisher.on_status()
        self._start_checks()

    def _check_public(self) -> None:
        if self.monitor:
            self.monitor.check_public(self.publisher.pinned, {one.model for one in self.publisher.wanted or ()})

    def _start_checks(self) -> None:
        self._check_public()
        if self.monitor:
            status = self.plugin.last_known
            self.monitor.heed(status)
            self.monitor.start_checks(self.heartbeat.models, self.plugin.was_asked and not status.fences(GRAMMARS))

    def _on_away(self) -> None:
        self.grammars.clear()
        self.publisher.forget()
        self.plugin.forget()
        if self.monitor:
            self.monitor.doubt()

    def _on_back(self) -> None:
        self.plugin.forget()
        if self.monitor:
            self.monitor.hurry()


class ReplicaSet:
    def __init__(self, discovery: EngineDiscovery, services: Services) -> None:
        self.by_url: dict[str, Replica] = {}
        self._discovery, self._services = discovery, services
        self.upstream: Upstream = discovery.upstream
        self.looked_up = asyncio.Event()
        self._resolver: asyncio.Task[None] | None = None

    @property
    def is_settled(self) -> bool:
        replicas = self.by_url.values()
        return self.looked_up.is_set() and self._discovery.is_ready and all(one.is_settled for one in replicas)

    @property
    def models(self) -> list[str]:
        return self._discovery.models

    @property
    def discovery(self) -> EngineDiscovery:
        return self._discovery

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
            self._resolver = start_supervised("Resolver", self._keep_resolving, self._services.reporter.log)
        else:
            self._set_urls(upstream.policy.url)
            self.looked_up.set()

    def stop(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        self._set_urls(())

    def in_order_for(self, call: ApiCall, tenant: str, conversation: Callable[[], bytes]) -> list[Replica]:
        """Orders by rendezvous hashing, so that all gateways agree and a change of replicas moves few conversations."""
        replicas = list(self.by_url.values())
        if len(replicas) < 2:
            return replicas
        key, load_limit = conversation(), sum(one.in_flight for one in replicas) / len(replicas) * _OVERLOAD_FACTOR

        def preference(replica: Replica) -> tuple[bool, bool, bool, bytes]:
            is_unchecked = replica.monitor is not None and replica.monitor.verdict(call.model, call.api) is UNCHECKED
            is_overloaded = replica.in_flight > load_limit + _OVERLOAD_SLACK
            rank = hashlib.sha256(key + replica.url.encode()).digest()
            return replica.heartbeat.is_passed_over(tenant), is_unchecked, is_overloaded, rank

        return sorted(replicas, key=preference)

    def _set_urls(self, urls: Iterable[str]) -> None:
        former, self.by_url = self.by_url, {}
        for url in dict.fromkeys(urls):
            self.by_url[url] = former.pop(url) if url in former else Replica(url, self._discovery, self._services)
            self.by_url[url].follow(self._discovery)
        for replica in former.values():
            replica.stop()

    async def _keep_resolving(self) -> None:
        while True:
            # The last addresses stay in use while DNS is failing.
            with suppress(OSError):
                self._set_urls(await replica_urls(self.upstream))
            self.looked_up.set()
            await asyncio.sleep(RESOLVE_SECONDS if self.by_url else 1)
