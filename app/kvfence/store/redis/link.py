"""Runs scripts on Redis, many to a round trip."""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import NoScriptError
from structlog.typing import FilteringBoundLogger

from kvfence.errors import StoreUnavailableError
from kvfence.store.redis.scripts import Script

Argument = bytes | str | int

ROUND_TRIP_SECONDS = 10
"""Bounds a pipeline whose replies trickle in, each just within the socket's timeout."""

REFUSAL_SECONDS = 5
"""A full or read-only Redis refuses only some calls, so it has recovered only when it has refused none this long."""


@dataclass(slots=True)
class _Call:
    script: Script
    key: str
    arguments: Sequence[Argument]
    reply: asyncio.Future[Any]


class Link:
    """Only this object's own task touches the connection, so a cancelled caller cannot leave a reply unread on it.

    One pipeline is out at a time. The calls made meanwhile, or in the same tick of the event loop, form the next.
    """

    def __init__(self, client: Redis, log: FilteringBoundLogger) -> None:
        self._client = client
        self._log = log
        self._waiting: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None
        self._closed = False
        self._down = False
        self._suspect_until = 0.0

    async def run(self, script: Script, key: str, arguments: Sequence[Argument]) -> Any:
        """Raises `StoreUnavailableError`, in which case the script may or may not have run."""
        if self._closed:
            raise StoreUnavailableError
        loop = asyncio.get_running_loop()
        call = _Call(script, key, arguments, loop.create_future())
        self._waiting.append(call)
        if self._sender is None or self._sender.done():
            # An empty context, so that nothing of this request reaches the task's log lines.
            self._sender = loop.create_task(self._send_waiting(), context=contextvars.Context())
        return await call.reply

    async def close(self) -> None:
        self._closed = True
        if self._sender is not None:
            await asyncio.wait([self._sender])
        await self._client.aclose()

    async def _send_waiting(self) -> None:
        while self._waiting:
            calls, self._waiting = self._waiting, []
            try:
                async with asyncio.timeout(ROUND_TRIP_SECONDS):
                    if unknown := await self._exchange(calls, with_source=False):
                        await self._exchange(unknown, with_source=True)
            except Exception as error:  # Whatever the client raises, requests go on without the cache.
                self._note_failure(error)
                # Those behind would only wait out the same timeout again.
                calls, self._waiting = calls + self._waiting, []
            else:
                self._note_success()
            finally:
                for call in calls:
                    if not call.reply.done():
                        call.reply.set_exception(StoreUnavailableError())

    async def _exchange(self, calls: list[_Call], *, with_source: bool) -> list[_Call]:
        """Delivers the replies, and returns the calls whose script Redis does not have."""
        pipeline = self._client.pipeline(transaction=False)
        for call in calls:
            command = ("EVAL", call.script.source) if with_source else ("EVALSHA", call.script.sha)
            pipeline.execute_command(*command, 1, call.key, *call.arguments)
        unknown = []
        for call, reply in zip(calls, await pipeline.execute(raise_on_error=False), strict=True):
            if isinstance(reply, NoScriptError):
                unknown.append(call)
            elif isinstance(reply, Exception):
                self._suspect_until = time.monotonic() + REFUSAL_SECONDS
                self._note_failure(reply)
            elif not call.reply.done():
                call.reply.set_result(reply)
        return unknown

    def _note_failure(self, error: Exception) -> None:
        if self._down:
            return
        self._down = True
        cause = f"{type(error).__name__}: {error}"
        if password := self._client.connection_pool.connection_kwargs.get("password"):
            cause = cause.replace(password, "***")
        self._log.warning("store_unavailable", cause=cause)

    def _note_success(self) -> None:
        if self._down and time.monotonic() >= self._suspect_until:
            self._down = False
            self._log.info("store_recovered")
