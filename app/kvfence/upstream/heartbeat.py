"""Follows whether one replica is up: by asking for its models, and by what becomes of tenants' requests."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvfence.apis.content import Json
from kvfence.errors import UpstreamError
from kvfence.upstream.catalog import model_names_at
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.polls import SharedPoll

BEAT_SECONDS = 2
SILENT_SECONDS = 10
"""An engine that has answered no call for this long may have been restarted behind a proxy."""
PASSED_OVER_SECONDS = 5
FAILING_SECONDS = 300
"""How long an engine counts as failing after its last failure, if it is sent nothing more."""
MISSED_BEATS, FAILED_REQUESTS = 3, 5
"""So many in a row are more than an engine that sheds load would fail."""


@dataclass
class Heartbeat:
    poll: SharedPoll
    url: str
    on_listed: Callable[[], None]
    on_away: Callable[[], None]
    """Called once for each outage that may be a restart."""
    on_back: Callable[[], None]
    models: list[str] = field(default_factory=list)
    has_listed: bool = False
    is_refusing: bool = False
    """Whether the last connection to it was refused."""
    _can_list: bool = False
    _is_away: bool = False
    _missed_beats: int = 0
    _failed_requests: int = 0
    _failed_for: set[str] = field(default_factory=set)
    _failed_at: float = -FAILING_SECONDS
    _silent_since: float | None = None

    @property
    def is_unreachable(self) -> bool:
        return self._missed_beats >= MISSED_BEATS

    @property
    def fails_every_request(self) -> bool:
        return self._failed_requests >= FAILED_REQUESTS and time.monotonic() < self._failed_at + FAILING_SECONDS

    def may_serve(self, model: str) -> bool:
        return model in self.models or not self._can_list

    def is_passed_over(self, tenant: str) -> bool:
        """One tenant's failures move nobody else. Only a request can show a recovery, so one is soon let through."""
        has_just_failed = time.monotonic() < self._failed_at + PASSED_OVER_SECONDS
        concerns_tenant = tenant in self._failed_for or len(self._failed_for) > 1
        return self.is_unreachable or (has_just_failed and self.fails_every_request and concerns_tenant)

    async def run(self, discovery: Callable[[], EngineDiscovery]) -> None:
        while True:
            # A provider's API counts every call against a limit, so only requests show its outages.
            if not discovery().upstream.engine.paid:
                await self._beat(discovery())
            else:
                self.has_listed, self._missed_beats = True, 0
            # A router may use a pod as soon as it listens.
            is_awaited = self.is_refusing and discovery().upstream.policy.pods
            await asyncio.sleep(BEAT_SECONDS / 4 if is_awaited else BEAT_SECONDS)

    def on_answer(self) -> None:
        """The engine has served a request, a tenant's or the canary's."""
        self._failed_requests, self._missed_beats = 0, 0
        self._failed_for.clear()
        self._on_sign_of_life()

    def on_failed_request(self, error: UpstreamError, tenant: str) -> None:
        self._failed_requests, self._failed_at = self._failed_requests + 1, time.monotonic()
        self._failed_for.add(tenant)
        if error.never_sent:
            self._on_no_connection(error)

    async def _beat(self, discovery: EngineDiscovery) -> None:
        try:
            # If the engine is not the kind that was assumed, this replica is replaced before its canary makes a call.
            await discovery.recognise()
            on_listed = partial(self._on_listing, discovery)
            self.models = await model_names_at(self.poll, discovery.upstream, self.url, self.models, on_listed)
        except UpstreamError as error:
            self._missed_beats += 1
            self.is_refusing = error.was_refused
            self._silent_since = self._silent_since or time.monotonic()
            is_silent = self._missed_beats >= MISSED_BEATS and time.monotonic() >= self._silent_since + SILENT_SECONDS
            if error.never_sent:
                self._on_no_connection(error)
            if is_silent:
                self._on_outage()
        else:
            self.has_listed, self._missed_beats = True, 0
            self.on_listed()
            self._on_sign_of_life()

    def _on_listing(self, discovery: EngineDiscovery, url: str, models: list[Json]) -> None:
        """Some routers have a list of their own, which names neither weights nor adapters."""
        self._can_list, policy = True, discovery.upstream.policy
        if not (policy.pods and url in policy.url):
            discovery.on_listed(url, models)

    def _on_no_connection(self, error: UpstreamError) -> None:
        """A timeout may be only load, but a refusal means that the engine has stopped."""
        self._missed_beats = max(self._missed_beats, MISSED_BEATS)
        if error.code != "upstream_timeout":
            self._on_outage()

    def _on_outage(self) -> None:
        if not self._is_away:
            self._is_away = True
            self.poll.distrust()
            self.on_away()

    def _on_sign_of_life(self) -> None:
        self._silent_since, self.is_refusing = None, False
        if self._is_away:
            self._is_away = False
            self.on_back()
