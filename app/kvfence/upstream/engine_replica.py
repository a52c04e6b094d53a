"""A replica that is an engine, and so may have the plugin and hold public prefixes."""

from collections.abc import Callable
from functools import partial

from kvfence.apis.base import Api
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.plugin.monitor import POLL_SECONDS, PluginMonitor
from kvfence.upstream.plugin.status import GRAMMARS, PluginStatus
from kvfence.upstream.polls import SharedPoll
from kvfence.upstream.public.prefix import new_call_id
from kvfence.upstream.public.publisher import PrefixPublisher, PublisherSite
from kvfence.upstream.public.reuse import PublicCall
from kvfence.upstream.replica import Replica, Services


class EngineReplica(Replica):
    is_router = False

    def __init__(self, url: str, discovery: EngineDiscovery, services: Services) -> None:
        super().__init__(url, discovery, services)
        statuses = SharedPoll(services.client, services.polls, POLL_SECONDS)
        self.plugin = PluginMonitor(statuses, lambda: self.upstream, url, self._on_status)
        self.publisher = PrefixPublisher(self._publisher_site())
        log = services.reporter.log
        self._tasks += [
            start_supervised("PluginMonitor", self.plugin.run, log),
            start_supervised("Announcer", self.publisher.keep_announcing, log),
            start_supervised("Publisher", self.publisher.keep_publishing, log),
        ]

    @property
    def plugin_status(self) -> PluginStatus | None:
        return self.plugin.status

    @property
    def is_vouched_for(self) -> bool:
        return self.plugin.status is not None and self.was_vouched_for

    @property
    def was_vouched_for(self) -> bool:
        """When it last answered. A plugin's word counts for nothing against a stranger's hit."""
        return self.plugin.last_known.vouches and not any(one.shows_sharing for one in self.targets)

    @property
    def is_settled(self) -> bool:
        if self.monitor is None or self.heartbeat.is_unreachable:
            return True
        knows_prefixes = self.publisher.is_settled or not self.heartbeat.models
        return self.heartbeat.has_listed and self.plugin.was_asked and knows_prefixes and self.monitor.is_settled

    @property
    def may_hide_uncounted_pods(self) -> bool:
        """Whether a plugin may answer here for only one of several pods, which the first checks have yet to count."""
        if self.monitor is None or self.upstream.policy.pods or self.heartbeat.is_unreachable:
            return False
        if not self.plugin.was_asked:
            return True
        return self.plugin.last_known.is_active and (not self.heartbeat.has_listed or self.monitor.is_counting_pods)

    def plugin_fences(self, part: str) -> bool:
        """Behind one URL there may be pods that the plugin's answer does not speak for. A pod's own URL has none."""
        if (status := self.plugin.status) is None or not status.fences(part):
            return False
        return 0 < self.pods <= status.ranks or (not self.pods and self.is_awaiting_proof)

    def engines_for(self, model: str) -> list[Replica]:
        return [self]

    def has_pinned(self, model: str) -> bool:
        return model in self.publisher.pinned

    def new_call_id(self) -> str:
        return new_call_id()

    def record_holder(self, call_id: str) -> Callable[[AuditRecord], None]:
        return partial(self._services.reuse.hold, PublicCall(call_id, self.upstream, self.url, self.publisher.name_of))

    def keeps_media_ids(self, api: Api) -> bool:
        """A router that may drop them also hides the engine's OpenAPI document."""
        return self.upstream.engine.takes_media_ids and self._discovery.describes(api.route)

    def _publisher_site(self) -> PublisherSite:
        client, audit = self._services.client, self._services.reporter.audit
        return PublisherSite(
            client, lambda: self.upstream, self.url, self.plugin, lambda: self.pods, audit, self._check_public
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
        self.publisher.forget()
        self.plugin.forget()
        super()._on_away()

    def _on_back(self) -> None:
        self.plugin.forget()
        super()._on_back()
