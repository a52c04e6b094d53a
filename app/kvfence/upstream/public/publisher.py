"""Keeps the policy's prefixes pinned on one replica. The plugin gives each prefix's calls to one process."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.plugin.calls import announce_prefixes
from kvfence.upstream.plugin.monitor import PluginMonitor
from kvfence.upstream.plugin.status import Holding, PublicStatus
from kvfence.upstream.public.prefix import PreparedPrefix, failure_of, new_ticket, send_prefix
from kvfence.upstream.routing import Upstream

ANNOUNCE_SECONDS = 5
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 60
AUDIT_AGAIN_SECONDS = 3600
"""So that a log which begins later still shows what was public."""
_SPARE_CALLS = 8


class PublisherSite(NamedTuple):
    client: UpstreamClient
    upstream: Callable[[], Upstream]
    url: str
    plugin: PluginMonitor
    pods: Callable[[], int]
    audit: AuditLog
    on_change: Callable[[], None]


@dataclass
class _Job:
    prefix: PreparedPrefix
    ticket: str = field(default_factory=new_ticket, repr=False)
    error: str | None = None
    calls: int = 0
    pause: float = 0
    not_before: float = 0

    def back_off(self, error: str | None) -> None:
        self.pause = min(max(2 * self.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self.error, self.calls, self.not_before = error, 0, time.monotonic() + self.pause

    def begin_again(self) -> None:
        self.error, self.calls, self.pause, self.not_before = None, 0, 0, 0


class PrefixPublisher:
    def __init__(self, site: PublisherSite) -> None:
        self.wanted: Sequence[PreparedPrefix] | None = None
        """In the order of their names. It is None until they have been prepared."""
        self.held = PublicStatus()
        """The plugin's answer to the last announcement."""
        self.pinned: Mapping[str, PreparedPrefix] = {}
        """For each model that has any of the wanted prefixes pinned, the one that the canary tests."""
        self.is_settled = False
        """Whether it has asked which of the wanted prefixes are pinned already."""
        self._site = site
        self._jobs: dict[str, _Job] = {}
        self._audited: dict[str, tuple[PreparedPrefix | None, float]] = {}
        self._woken, self._answered, self._announcing = asyncio.Event(), asyncio.Event(), asyncio.Lock()

    def want(self, prefixes: Sequence[PreparedPrefix]) -> None:
        if prefixes != self.wanted:
            former, self._jobs, self.wanted = self._jobs, {}, prefixes
            for prefix in prefixes:
                if prefix.id and prefix.id not in self._jobs:
                    self._jobs[prefix.id] = job = former.get(prefix.id) or _Job(prefix)
                    job.prefix = prefix
            self._hold(self.held)
            self.is_settled |= not self._jobs
            self._woken.set()

    def name_of(self, prefix_id: str) -> str | None:
        return job.prefix.name if (job := self._jobs.get(prefix_id)) else None

    def forget(self) -> None:
        """The engine may have been replaced."""
        for job in self._jobs.values():
            job.begin_again()
        self._hold(PublicStatus())

    def on_status(self) -> None:
        """A plugin that has just appeared is not left waiting for the next announcement."""
        if not self.held.is_active:
            self._woken.set()

    async def keep_announcing(self) -> None:
        while True:
            self._woken.clear()
            can_ask = self.wanted is not None and self._site.plugin.was_asked
            await self._announce()
            self.is_settled |= can_ask
            await wait_at_most(ANNOUNCE_SECONDS, self._woken)

    async def keep_publishing(self) -> None:
        while True:
            await self._answered.wait()
            self._answered.clear()
            if job := next(filter(self._is_due, self._jobs.values()), None):
                await self._publish(job, self.held.prefixes[job.prefix.id])
                await self._announce()

    async def _announce(self) -> None:
        site = self._site
        async with self._announcing:
            if self.wanted is None or (status := site.plugin.status) is None:
                return
            jobs = {} if status.why_not_public(site.pods()) else self._jobs
            offers = {prefix_id: {"salt": job.ticket, "error": job.error} for prefix_id, job in jobs.items()}
            held = status.public
            if offers or held.prefixes or (held.is_active and self._audited):
                try:
                    held = await announce_prefixes(site.client, site.upstream(), site.url, offers)
                except UpstreamError:
                    return
            self._audit(held)
            self._hold(held if offers else PublicStatus())
            for prefix_id, job in jobs.items():
                if (holding := held.prefixes.get(prefix_id)) and not holding.ranks_waiting:
                    job.begin_again()
            self._answered.set()

    def _is_due(self, job: _Job) -> bool:
        holding = self.held.prefixes.get(job.prefix.id)
        return bool(holding and holding.ranks_waiting and time.monotonic() >= job.not_before)

    async def _publish(self, job: _Job, holding: Holding) -> None:
        """No model needs more than one call for each block."""
        site, status = self._site, self._site.plugin.last_known
        if job.calls >= (holding.tokens // max(status.block_tokens, 1) + _SPARE_CALLS) * max(status.ranks, 1):
            return job.back_off("its calls make no headway")
        job.calls += 1

        async def send(rank: int) -> UpstreamError | None:
            target = rank if status.ranks > 1 else None
            try:
                await send_prefix(site.client, site.upstream(), site.url, job.prefix, job.ticket, target)
            except UpstreamError as error:
                return error
            return None

        if error := next(filter(None, await asyncio.gather(*map(send, holding.ranks_waiting))), None):
            job.back_off(None if error.is_transient else failure_of(error))

    def _hold(self, held: PublicStatus) -> None:
        """The canary takes the shortest prefix, but not one of a single block, which its own text may cut short."""
        block = self._site.plugin.last_known.block_tokens
        tokens = {prefix_id: one.tokens for prefix_id, one in held.prefixes.items() if one.is_readable}
        readable = [job.prefix for prefix_id, job in self._jobs.items() if prefix_id in tokens]
        readable.sort(key=lambda one: (tokens[one.id] <= block, tokens[one.id], one.id), reverse=True)
        former, self.held, self.pinned = self.pinned, held, {prefix.model: prefix for prefix in readable}
        if former != self.pinned:
            self._site.on_change()

    def _audit(self, held: PublicStatus) -> None:
        """Follows what the plugin holds, since a prefix that has left this policy stays public until it is unpinned."""
        now, tokens = time.monotonic(), {name: one.pinned_tokens for name, one in held.prefixes.items()}
        for prefix_id in [one for one in self._audited if not tokens.get(one)]:
            self._record("prefix_withdrawn", prefix_id, self._audited.pop(prefix_id)[0])
        for prefix_id in filter(tokens.get, tokens):
            prefix, due = self._audited.get(prefix_id, (None, 0))
            if (job := self._jobs.get(prefix_id)) and (job.prefix != prefix or now >= due):
                prefix, due = job.prefix, now + AUDIT_AGAIN_SECONDS
                self._record("prefix_published", prefix_id, prefix, tokens=tokens[prefix_id])
            self._audited[prefix_id] = prefix, due

    def _record(self, event: str, prefix_id: str, prefix: PreparedPrefix | None, **fields: int) -> None:
        named = {"name": prefix and prefix.name, "digest": prefix_id, "model": prefix and prefix.model}
        self._site.audit.event(event, **named, upstream=self._site.upstream().name, url=self._site.url, **fields)
