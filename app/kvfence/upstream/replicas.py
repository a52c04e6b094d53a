"""One upstream's replicas: who they are, and the order in which a conversation tries them."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from kvfence.protocol.call import Call
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.routing import Upstream, replica_urls
from kvfence.upstream.survey import Survey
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
        subjects = [one for one in self.watch.subjects.values() if one.speaks_for_replica] if self.watch else []
        found: set[str] = {one.verdict.state for one in subjects if one.verdict}
        if self.is_down or (self.watch and self.watch.is_down):
            found.add("down")
        return next((state for state in STATES if state in found), "unchecked")

    def note_down(self) -> None:
        self.down_until = time.monotonic() + DOWN_SECONDS
        if self.watch:
            self.watch.doubt()


class Replicas:
    def __init__(self, survey: Survey, watch: Callable[[Survey, str], Watch], log: Log) -> None:
        self.by_url: dict[str, Replica] = {}
        self._survey = survey
        self.upstream: Upstream = survey.upstream
        self.looked_up = asyncio.Event()
        self._watch = watch
        self._log = log
        self._resolver: asyncio.Task[None] | None = None

    def follow(self, survey: Survey) -> None:
        former, upstream = self.upstream, survey.upstream
        self._survey, self.upstream = survey, upstream
        if self._resolver:
            self._resolver.cancel()
        if upstream.policy.expand_addresses:
            # Another name's addresses must not get this one's key while it is looked up.
            if former.policy.url != upstream.policy.url:
                self._become(())
                self.looked_up.clear()
            self._become(list(self.by_url))
            self._resolver = start_supervised("Resolver", self._keep_resolving, self._log)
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
                replica.watch = replica.watch or self._watch(self._survey, url)
                replica.watch.follow(self._survey)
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
