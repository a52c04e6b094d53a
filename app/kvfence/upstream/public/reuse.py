"""Holds back the records of requests that could read a public prefix, until the plugin has said how much they read."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kvfence.errors import UpstreamError
from kvfence.resources.timeout import wait_at_most
from kvfence.telemetry.audit import AuditRecord
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.plugin.calls import public_reuse
from kvfence.upstream.routing import Upstream

GATHER_SECONDS = 0.25
ANSWER_SECONDS = 5
"""The engine answers between two of its steps."""
MAX_HELD_RECORDS = 10_000


class PublicCall(NamedTuple):
    id: str
    upstream: Upstream
    url: str
    name_of: Callable[[str], str | None]
    """Gives the policy's name for a prefix's id."""


Batch = list[tuple[PublicCall, AuditRecord]]


class ReuseCounter:
    """Every record that it is given goes on to `release`, whatever the plugin does."""

    def __init__(self, client: UpstreamClient, release: Callable[[AuditRecord], None]) -> None:
        self._client, self._release = client, release
        self._batches: dict[tuple[str, str], Batch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = 0
        self._closing = asyncio.Event()

    def hold(self, call: PublicCall, record: AuditRecord) -> None:
        if self._held >= MAX_HELD_RECORDS or self._closing.is_set():
            return self._release(record)
        if (replica := (call.upstream.name, call.url)) not in self._batches:
            self._batches[replica] = []
            self._tasks.add(task := asyncio.create_task(self._settle(replica), context=contextvars.Context()))
            task.add_done_callback(self._tasks.discard)
        self._batches[replica].append((call, record))
        self._held += 1

    async def close(self) -> None:
        self._closing.set()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _settle(self, replica: tuple[str, str]) -> None:
        batch = self._batches[replica]
        try:
            await self._gather(replica)
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await self._count(batch)
        finally:
            self._held -= len(batch)
            for _, record in batch:
                self._release(record)

    async def _gather(self, replica: tuple[str, str]) -> None:
        try:
            await wait_at_most(GATHER_SECONDS, self._closing)
        finally:
            del self._batches[replica]

    async def _count(self, batch: Batch) -> None:
        last = batch[-1][0]
        reused = await public_reuse(self._client, last.upstream, last.url, [call.id for call, _ in batch])
        for call, record in batch:
            prefix_id, tokens = reused.get(call.id, ("", 0))
            record.public_tokens = tokens if record.cached_tokens is None else min(tokens, record.cached_tokens)
            record.measurements.public_prefix = call.name_of(prefix_id) or ""
