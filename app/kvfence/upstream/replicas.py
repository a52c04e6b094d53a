"""One upstream's replicas: who they are, and the order in which a conversation tries them."""

import asyncio
import contextvars
import hashlib
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from kvfence.protocol.call import Call
from kvfence.upstream.routing import Upstream
from kvfence.upstream.watch import Watch

STATES = ("leaking", "down", "unverified", "isolated", "unchecked")
"""A replica is in the first of these that applies to it."""
DOWN_SECONDS = 5
RESOLVE_SECONDS = 10
_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.5, 4


@dataclass
class Replica:
    url: str
    watch: Watch | None = None
    in_flight: int = 0
    down_until: float = 0

    @property
    def is_down(self) -> bool:
        return time.monotonic() < self.down_until

    @property
    def state(self) -> str:
        subjects = (
            [one for one in self.watch.subjects.values() if one.api.generates and not one.is_gone] if self.watch else []
        )
        found: set[str] = {one.verdict.state for one in subjects if one.verdict}
        if self.is_down or (self.watch and self.watch.is_down):
            found.add("down")
        return next((state for state in STATES if state in found), "unchecked")

    def note_down(self) -> None:
        self.down_until = time.monotonic() + DOWN_SECONDS


async def replica_urls(upstream: Upstream) -> list[str]:
    """Raises `OSError` if a name that is to be expanded does not resolve."""
    if not upstream.policy.expand_addresses:
        return list(upstream.policy.url)
    urls = []
    for url in map(urlsplit, upstream.policy.url):
        found = await asyncio.get_running_loop().getaddrinfo(url.hostname, url.port or 80, type=socket.SOCK_STREAM)
        for family, _, _, _, (address, port, *_) in found:
            host = f"[{address!s}]" if family == socket.AF_INET6 else str(address)
            urls.append(f"http://{host}:{port!s}{url.path}")
    return urls


class Replicas:
    def __init__(self, upstream: Upstream, watch: Callable[[Upstream, str], Watch]) -> None:
        self.by_url: dict[str, Replica] = {}
        self.upstream = upstream
        self.looked_up = asyncio.Event()
        self._watch = watch
        self._resolver: asyncio.Task[None] | None = None

    def follow(self, upstream: Upstream) -> None:
        self.upstream = upstream
        if self._resolver:
            self._resolver.cancel()
        if upstream.policy.expand_addresses:
            self._become(list(self.by_url))
            self._resolver = asyncio.create_task(self._keep_resolving(), context=contextvars.Context())
        else:
            self._become(upstream.policy.url)
            self.looked_up.set()

    def stop(self) -> None:
        if self._resolver:
            self._resolver.cancel()
        self._become(())

    def in_order_for(self, call: Call, conversation: Callable[[], bytes]) -> list[Replica]:
        """By rendezvous hashing, so that every gateway agrees, and a change of replicas moves few conversations."""
        replicas = list(self.by_url.values())
        if len(replicas) < 2:
            return replicas
        key, busiest = conversation(), sum(one.in_flight for one in replicas) / len(replicas) * _OVERLOAD_FACTOR

        def preference(replica: Replica) -> tuple[bool, bool, bool, bytes]:
            is_unchecked = replica.watch is not None and not replica.watch.has_verdict(call.model, call.api)
            is_overloaded = replica.in_flight > busiest + _OVERLOAD_SLACK
            return replica.is_down, is_unchecked, is_overloaded, hashlib.sha256(key + replica.url.encode()).digest()

        return sorted(replicas, key=preference)

    def _become(self, urls: Iterable[str]) -> None:
        former, self.by_url = self.by_url, {url: self.by_url.get(url) or Replica(url) for url in urls}
        for url, replica in {**former, **self.by_url}.items():
            if self.upstream.canary and url in self.by_url:
                replica.watch = replica.watch or self._watch(self.upstream, url)
                replica.watch.follow(self.upstream)
            elif replica.watch:
                replica.watch.stop()
                # One that has gone keeps its verdicts, for the requests that have already chosen it.
                replica.watch = None if url in self.by_url else replica.watch

    async def _keep_resolving(self) -> None:
        while True:
            # The last addresses stay in use while DNS is away.
            with suppress(OSError):
                self._become(await replica_urls(self.upstream))
            self.looked_up.set()
            await asyncio.sleep(RESOLVE_SECONDS if self.by_url else 1)
