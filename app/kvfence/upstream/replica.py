"""One engine: whether it is up, what its canary has proven, and what its plugin says."""

from typing import NamedTuple

from kvfence.apis.base import Api
from kvfence.apis.call import ApiCall
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.canary.monitor import CanaryMonitor, Proofs
from kvfence.upstream.canary.router import Pod
from kvfence.upstream.canary.runner import CanarySite
from kvfence.upstream.canary.sharing import SharedFindings
from kvfence.upstream.canary.verdict import State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.grammars import WarmGrammars
from kvfence.upstream.heartbeat import BEAT_SECONDS, Heartbeat
from kvfence.upstream.plugin import GRAMMARS, POLL_SECONDS, PluginMonitor, PluginStatus
from kvfence.upstream.polls import PollBoard, SharedPoll
from kvfence.upstream.public.prefix import new_call_id
from kvfence.upstream.public.publisher import PrefixPublisher, PublisherSite
from kvfence.upstream.public.reuse import ReuseCounter
from kvfence.upstream.routing import Upstream

_ROUTERS = "'s router"
STATES = ("leaking", "down", "unverified", "uncached", "isolated", "unchecked")
"""A replica is in the first of these that applies to it."""


class Services(NamedTuple):
    """What every replica of a process uses."""

    client: UpstreamClient
    shared: SharedFindings
    reporter: Reporter
    reuse: ReuseCounter
    polls: PollBoard


class Replica:
    is_router = False

    def __init__(self, url: str, discovery: EngineDiscovery, services: Services) -> None:
        self.url, self.in_flight = url, 0
        self.monitor: CanaryMonitor | None = None
        self.grammars = WarmGrammars()
        beats, statuses = (SharedPoll(services.client, services.polls, one) for one in (BEAT_SECONDS, POLL_SECONDS))
        self.plugin = PluginMonitor(statuses, lambda: self.upstream, url, self._on_status)
        self.publisher = PrefixPublisher(self._publisher_site(services))
        self.reuse = services.reuse
        self.heartbeat = Heartbeat(beats, url, self._start_checks, self._on_away, self._on_back)
        self._discovery, self._services = discovery, services
        log = services.reporter.log
        self._tasks = [start_supervised("Heartbeat", lambda: self.heartbeat.run(lambda: self._discovery), log)]
        if self.is_router:
            return
        self._tasks += [
            start_supervised("PluginMonitor", self.plugin.run, log),
            start_supervised("Announcer", self.publisher.keep_announcing, log),
            start_supervised("Publisher", self.publisher.keep_publishing, log),
        ]

    @property
    def upstream(self) -> Upstream:
        return self._discovery.upstream

    @property
    def where(self) -> str:
        return f"{self.upstream.name}{_ROUTERS * self.is_router} at {self.url}"

    @property
    def proofs(self) -> Proofs | None:
        """What decides how a request that is sent here is fenced."""
        return self.monitor

    @property
    def is_vouched_for(self) -> bool:
        return self.plugin.status is not None and self.plugin.status.vouches

    @property
    def is_awaiting_proof(self) -> bool:
        """Whether it is a new pod, whose plugin stands in for the canary."""
        targets = [one for one in self.monitor.targets if one.sets_replica_state] if self.monitor else []
        is_pod = bool(self.upstream.policy.pods and self.monitor)
        return is_pod and self.is_vouched_for and not any(one.standing for one in targets)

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
        if not (self.proofs and call.api.generates and self.plugin_fences(part)):
            return False
        return self.proofs.verdict(call.model, call.api).state is State.ISOLATED

    def engines_for(self, model: str) -> list["Replica"]:
        """Those that may serve a request which is sent here."""
        return [self]

    def pods_behind(self, model: str) -> list[Pod]:
        return []

    def has_pinned(self, model: str) -> bool:
        return model in self.publisher.pinned

    def new_call_id(self) -> str:
        return new_call_id()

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
            client, shared, reporter, *_ = self._services
            site = CanarySite(client, upstream, self.url, shared, reporter, self.heartbeat.on_answer)
            site.pods_behind = self.pods_behind if self.is_router else None
            self.monitor = CanaryMonitor(site)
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
