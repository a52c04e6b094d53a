"""One URL of an upstream, an engine's or a router's: whether it is up, and what its canary has proven."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from kvfence.apis.base import Api
from kvfence.apis.call import ApiCall
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.monitor import CanaryMonitor, Proofs
from kvfence.upstream.canary.runner import CanarySite
from kvfence.upstream.canary.sharing import SharedFindings
from kvfence.upstream.canary.target import CanaryTarget
from kvfence.upstream.canary.verdict import State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.grammars import WarmGrammars
from kvfence.upstream.heartbeat import BEAT_SECONDS, Heartbeat
from kvfence.upstream.plugin.status import PluginStatus
from kvfence.upstream.polls import PollBoard, SharedPoll
from kvfence.upstream.public.reuse import ReuseCounter
from kvfence.upstream.routing import Upstream

STATES = ("leaking", "down", "unverified", "uncached", "isolated", "unchecked")
"""A replica is in the first of these that applies to it."""


class Services(NamedTuple):
    """What every replica of a process uses."""

    client: UpstreamClient
    shared: SharedFindings
    reporter: Reporter
    reuse: ReuseCounter
    polls: PollBoard


class Replica(ABC):
    is_router: ClassVar[bool]

    def __init__(self, url: str, discovery: EngineDiscovery, services: Services) -> None:
        self.url, self.in_flight = url, 0
        self.monitor: CanaryMonitor | None = None
        self.grammars = WarmGrammars()
        beats = SharedPoll(services.client, services.polls, BEAT_SECONDS)
        self.heartbeat = Heartbeat(beats, url, self._start_checks, self._on_away, self._on_back)
        self._discovery, self._services = discovery, services
        log = services.reporter.log
        self._tasks = [start_supervised("Heartbeat", lambda: self.heartbeat.run(lambda: self._discovery), log)]

    @property
    def upstream(self) -> Upstream:
        return self._discovery.upstream

    @property
    def where(self) -> str:
        return f"{self.upstream.name} at {self.url}"

    @property
    def proofs(self) -> Proofs | None:
        """What decides how a request that is sent here is fenced."""
        return self.monitor

    @property
    def targets(self) -> list[CanaryTarget]:
        return self.monitor.targets if self.monitor else []

    @property
    def state(self) -> str:
        found = {str(one.state) for one in self.targets if one.sets_replica_state}
        fails_requests = self.heartbeat.fails_every_request or any(one.is_failing for one in self.targets)
        if self.heartbeat.is_unreachable or fails_requests:
            found.add("down")
        return next((state for state in STATES if state in found), "unchecked")

    @property
    def pods(self) -> int:
        """How many caches the canary has found behind the URL, or 0 if it has not counted them."""
        return self.monitor.pods if self.monitor else 0

    @property
    def plugin_status(self) -> PluginStatus | None:
        return None

    @property
    def is_vouched_for(self) -> bool:
        return False

    @property
    def is_awaiting_proof(self) -> bool:
        """Whether it is a new pod, whose plugin stands in for the canary."""
        is_vouched_pod = bool(self.upstream.policy.pods and self.monitor) and self.is_vouched_for
        return is_vouched_pod and not any(one.standing for one in self.targets if one.sets_replica_state)

    @property
    @abstractmethod
    def is_settled(self) -> bool:
        """Whether a first request would be answered, or fail, without a wait for the canary."""

    def plugin_partitions(self, call: ApiCall, part: str) -> bool:
        """Whether the plugin keeps this call's media or grammars apart, which it does by the salt."""
        if not (self.proofs and call.api.generates and self.plugin_fences(part)):
            return False
        return self.proofs.verdict(call.model, call.api).state is State.ISOLATED

    @abstractmethod
    def plugin_fences(self, part: str) -> bool: ...

    @abstractmethod
    def engines_for(self, model: str) -> Sequence["Replica"]:
        """Those that may serve a request which is sent here."""

    @abstractmethod
    def has_pinned(self, model: str) -> bool: ...

    @abstractmethod
    def new_call_id(self) -> str: ...

    @abstractmethod
    def record_holder(self, call_id: str) -> Callable[[AuditRecord], None] | None:
        """Returns what takes the call's record until its `public_tokens` are known."""

    @abstractmethod
    def keeps_media_ids(self, api: Api) -> bool: ...

    def follow(self, discovery: EngineDiscovery) -> None:
        self._discovery, upstream = discovery, discovery.upstream
        if upstream.canary is None and self.monitor:
            self.monitor.stop()
            self.monitor = None
        elif self.monitor:
            self.monitor.follow(upstream)
        elif upstream.canary:
            self.monitor = CanaryMonitor(self._canary_site())
            self._start_checks()

    def stop(self) -> None:
        """It keeps its verdicts, for the requests that have already chosen it."""
        for task in self._tasks:
            task.cancel()
        if self.monitor:
            self.monitor.stop()

    def _canary_site(self) -> CanarySite:
        client, shared, reporter, *_ = self._services
        return CanarySite(client, self.upstream, self.url, shared, reporter, self.heartbeat.on_answer)

    @abstractmethod
    def _start_checks(self) -> None: ...

    def _on_away(self) -> None:
        self.grammars.clear()
        if self.monitor:
            self.monitor.doubt()

    def _on_back(self) -> None:
        if self.monitor:
            self.monitor.hurry()
