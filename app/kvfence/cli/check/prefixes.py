"""Measures the public prefixes against a replica's room. It publishes nothing."""

from collections.abc import AsyncIterator, Sequence

import structlog

from kvfence.cli.check.result import CheckResult
from kvfence.errors import UpstreamError
from kvfence.pipeline.prefixes import prepare_prefixes
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.plugin.status import PluginStatus
from kvfence.upstream.public.prefix import (
    FAILURE_FIX,
    LENGTH_FIX,
    ROOM_FIX,
    PreparedPrefix,
    failure_of,
    new_ticket,
    send_prefix,
)
from kvfence.upstream.routing import Upstream


async def prefixes_for(client: UpstreamClient, snapshot: PolicySnapshot, upstream: Upstream) -> list[PreparedPrefix]:
    if upstream.engine.paid or not snapshot.policy.public_prefixes:
        return []
    discovery = EngineDiscovery(client, upstream, structlog.wrap_logger(structlog.ReturnLogger()))
    await discovery.learn()
    return prepare_prefixes(snapshot, discovery)


class PrefixCheck:
    def __init__(self, client: UpstreamClient, upstream: Upstream, url: str, status: PluginStatus) -> None:
        self.tokens = 0
        """What the prefixes would pin, once `run` has measured them."""
        self._client, self._upstream, self._url, self._status = client, upstream, url, status
        self._measured: dict[str, int] = {}

    async def run(self, prefixes: Sequence[PreparedPrefix], pods: int) -> AsyncIterator[CheckResult]:
        if not (prefixes and self._status.generates):
            return
        subject, public = f"{self._upstream.name} {self._url}\nPublic prefixes", self._status.public
        if obstacle := self._status.why_not_public(pods):
            yield CheckResult(subject, "warning", f"None is published here, since {obstacle[0]}.", obstacle[1])
            return
        for prefix in prefixes:
            yield await self._measure(f"{self._upstream.name} {self._url}\n{prefix.model}\n{prefix.name}", prefix)
        self.tokens = sum(self._measured.values())
        if self.tokens > public.room_tokens:
            yield CheckResult(subject, "fault", f"They do not fit: {public.why_no_room(self.tokens)}.", ROOM_FIX)
        else:
            yield CheckResult(subject, "ok", f"They take {self.tokens:,} tokens, of room for {public.room_tokens:,}.")

    async def _measure(self, subject: str, prefix: PreparedPrefix) -> CheckResult:
        if prefix.refusal:
            return CheckResult(subject, "fault", f"It cannot be published: {prefix.refusal}.", "Change its entry.")
        try:
            usage = await send_prefix(self._client, self._upstream, self._url, prefix, new_ticket())
        except UpstreamError as error:
            return CheckResult(subject, "fault", f"It cannot be published: {failure_of(error)}.", FAILURE_FIX)
        block = max(self._status.block_tokens, 1)
        tokens = self._measured[prefix.id] = ((usage.prompt_tokens or 1) - 1) // block * block
        if not tokens:
            return CheckResult(
                subject, "warning", f"Its public prefix is shorter than a block ({block:,}).", LENGTH_FIX
            )
        return CheckResult(subject, "ok", f"Its public prefix has {tokens:,} tokens.")
