"""One upstream's replicas, and the order in which a conversation tries them."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from kvfence.apis.call import ApiCall
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.target import UNCHECKED
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.engine_replica import EngineReplica
from kvfence.upstream.fleet import RouterReplica
from kvfence.upstream.replica import Replica, Services
from kvfence.upstream.routing import Upstream, engine_urls

RESOLVE_SECONDS, RESOLVE_PODS_SECONDS = 10, 1
_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.5, 4

Kind = TypeVar("Kind", bound=Replica)


class ReplicaSet:
    def __init__(self, discovery: EngineDiscovery, services: Services) -> None:
        self.by_url: dict[str, EngineReplica] = {}
        """The engines. Behind a router they are its pods, and take no tenant's request from here."""
        self.routers: dict[str, Replica] = {}
        self._discovery, self._services = discovery, services
        self.upstream: Upstream = discovery.upstream
        self.looked_up = asyncio.Event()
        self._addresses: dict[str, list[str]] = {}
        """What each name last resolved to. It outlasts a reload, which may come while DNS is failing."""
        self._resolver: asyncio.Task[None] | None = None

    @property
    def every(self) -> list[Replica]:
        return [*self.routers.values(), *self.by_url.values()]

    @property
    def is_settled(self) -> bool:
        return self.looked_up.is_set() and self._discovery.is_ready and all(one.is_settled for one in self.every)

    @property
    def unresolved(self) -> list[str]:
        """The names that may stand for engines which are not in `by_url`."""
        policy = self.upstream.policy
        names = policy.engines if policy.pods or policy.expand_addresses else ()
        return [name for name in names if not (self.by_url and name in self._addresses)]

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
        policy = upstream.policy
        if former.policy.pods != policy.pods:
            self.routers = self._following(self.routers, (), self._new_router)  # They were proven for other pods.
        self.routers = self._following(self.routers, policy.url if policy.pods else (), self._new_router)
        if policy.expand_addresses or policy.pods:
            # The old URL's addresses must not be sent the new API key while the new URL is being resolved.
            if former.policy.engines != policy.engines:
                self._set_urls(())
                self._addresses = {name: urls for name, urls in self._addresses.items() if name in policy.engines}
                self.looked_up.clear()
            self._set_urls(list(self.by_url))
            self._resolver = start_supervised("Resolver", self._keep_resolving, self._services.reporter.log)
        else:
            self._addresses = {}
            self._set_urls(policy.url)
            self.looked_up.set()

    def stop(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        self._set_urls(())
        self.routers = self._following(self.routers, (), self._new_router)

    def in_order_for(self, call: ApiCall, tenant: str, conversation: Callable[[], bytes]) -> list[Replica]:
        """Orders by rendezvous hashing, so that all gateways agree and a change of replicas moves few conversations."""
        replicas: list[Replica] = list((self.routers or self.by_url).values())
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
        self.by_url = self._following(self.by_url, urls, self._new_engine)

    def _new_engine(self, url: str) -> EngineReplica:
        return EngineReplica(url, self._discovery, self._services)

    def _new_router(self, url: str) -> Replica:
        return RouterReplica(url, self._discovery, self._services, self)

    def _following(self, former: dict[str, Kind], urls: Iterable[str], new: Callable[[str], Kind]) -> dict[str, Kind]:
        replicas = {url: former.get(url) or new(url) for url in dict.fromkeys(urls)}
        for replica in replicas.values():
            replica.follow(self._discovery)
        for url in former.keys() - replicas.keys():
            former[url].stop()
        return replicas

    async def _keep_resolving(self) -> None:
        while True:
            urls = await engine_urls(self.upstream, self._addresses)
            # The last addresses stay in use while DNS is failing.
            if urls and set(urls) != self.by_url.keys():
                self._set_urls(urls)
            self.looked_up.set()
            await asyncio.sleep(RESOLVE_PODS_SECONDS if self.routers or not self.by_url else RESOLVE_SECONDS)
