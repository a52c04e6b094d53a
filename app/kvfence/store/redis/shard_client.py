"""The client for one Redis server: an automatic pipeline, filled from each tenant in turn, behind a circuit breaker."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hiredis
from redis.asyncio import Connection, Redis
from redis.exceptions import AskError, NoScriptError, ReadOnlyError, RedisError, ResponseError, TryAgainError

from kvfence.errors import StoreUnavailableError
from kvfence.store.redis.calls import ScriptCall
from kvfence.store.redis.topology import NodeAddress, Topology
from kvfence.telemetry.logs import Log
from kvfence.telemetry.tasks import start_supervised

MAX_WAITING = 10_000
"""The most queued calls per tenant, so that one tenant's backlog cannot fail another's calls."""
TURNS_PER_PIPELINE = 16
"""Calls per waiting tenant. A lookup's reply size is unknown in advance, so only this bounds a pipeline's replies."""
PIPELINE_BYTES = 2 * 2**20
ARGUMENT_BYTES = 4 * 2**10
"""Each argument counts as this many bytes, which take Redis about as long to handle as one id."""
ROUND_TRIP_SECONDS = 10
"""Bounds a pipeline whose replies trickle in, each just within the timeout."""
TIMER_SLACK_SECONDS = 0.01
"""A pipeline's timer is put off at most this often, since doing so costs more than reading a reply."""
PROBE_SECONDS = 0.25
REFUSAL_SECONDS = 5
"""A read-only Redis refuses only some calls, so it counts as recovered only after this long without a refusal."""

PendingCall = tuple[ScriptCall, asyncio.Future[Any]]


class ShardClient:
    """Only this object's own task touches the pipeline, so a cancelled caller cannot leave a reply unread on it.

    At most one pipeline is in flight. The calls made meanwhile, or in the same tick of the event loop, form the next.
    After a failure the breaker stays open until a background probe succeeds, so requests do not wait on a dead server.
    """

    def __init__(
        self, topology: Topology, address: NodeAddress, timeout: float, on_change: Callable[[], None], log: Log
    ) -> None:
        self.client: Redis = topology.connect(address)
        """For commands that are not scripts. It has connections of its own."""
        self.is_open = False
        """Whether the circuit breaker is open, so that calls fail at once."""
        self.fault = ""
        """The last failure, as text, since an exception would keep the failed calls in memory for the whole outage."""
        self._topology = topology
        self._timeout = min(timeout, ROUND_TRIP_SECONDS)
        self._on_change = on_change
        # With a `socket_timeout`, redis-py would start a task for each write and a timer for each reply.
        self._pool = topology.connect(address, socket_timeout=None, redis_connect_func=self._log_in).connection_pool
        self._connection: Connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        self._waiting: dict[str, deque[PendingCall]] = {}
        self._has_work = asyncio.Event()
        self._closing = False
        self._faulty_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._prober: asyncio.Task[None] | None = None
        self._sender = start_supervised("Redis pipeline", self._keep_sending, log)

    def send(self, call: ScriptCall) -> asyncio.Future[Any]:
        """Returns the script's reply, or an exception as the result. After a redirect, the script has not run."""
        waiting = self._waiting.get(call.key, ())
        is_refused = self.is_open or len(waiting) >= MAX_WAITING
        if is_refused and (not call.bypass_breaker or len(waiting) >= 2 * MAX_WAITING):
            raise StoreUnavailableError
        reply = self._loop.create_future()
        if waiting:
            waiting.append((call, reply))
        else:
            self._waiting[call.key] = deque([(call, reply)])
            self._has_work.set()
        return reply

    async def close(self) -> None:
        """Sends the calls that are waiting first."""
        self._closing = True
        self._has_work.set()
        try:
            await asyncio.wait([self._sender])
        finally:
            self.is_open = False
            if self._prober is not None:
                self._prober.cancel()
                await asyncio.wait([self._prober])
            with suppress(RedisError, OSError):
                await self._connection.disconnect(nowait=True)
                await self.client.aclose()

    async def _log_in(self, connection: Connection) -> None:
        async with asyncio.timeout(self._timeout):
            await connection.on_connect()

    async def _keep_sending(self) -> None:
        while self._waiting or not self._closing:
            if self._waiting:
                await self._deliver(self._take_pipeline())
            else:
                self._has_work.clear()
                await self._has_work.wait()

    def _take_pipeline(self) -> list[PendingCall]:
        """Takes one call from each tenant in turn, so that one tenant's backlog does not starve the others."""
        by_tenant = self._waiting
        taken: list[PendingCall] = []
        weight = 0
        while weight < PIPELINE_BYTES and len(taken) < TURNS_PER_PIPELINE * len(by_tenant):
            waiting = by_tenant.pop(next(iter(by_tenant)))
            call, _reply = pending = waiting.popleft()
            taken.append(pending)
            weight += call.size + len(call.arguments) * ARGUMENT_BYTES
            if waiting:
                by_tenant[call.key] = waiting
        return taken

    async def _deliver(self, calls: list[PendingCall]) -> None:
        try:
            if unknown := await self._exchange(calls, with_source=False):
                await self._exchange(unknown, with_source=True)
        except Exception as error:  # Whatever the client raises, requests go on without the cache.
            self._trip(error, calls[0][0].key)
            # The replies that were not read must not be taken for those of the next pipeline.
            with suppress(RedisError, OSError):
                await self._connection.disconnect(nowait=True)
            # The calls still queued would only wait out the same timeout again.
            calls += [pending for waiting in self._waiting.values() for pending in waiting]
            self._waiting.clear()
        else:
            self._on_success()
        finally:
            for _, reply in calls:
                if not reply.done():
                    reply.set_result(StoreUnavailableError())

    async def _exchange(self, calls: list[PendingCall], *, with_source: bool) -> list[PendingCall]:
        """Passes on the replies, and returns the calls whose script Redis does not have."""
        replies = await self._round_trip([self._command(call, with_source) for call, _ in calls])
        unknown = []
        demoted = ""
        for pending, reply in zip(calls, replies, strict=True):
            if not isinstance(reply, Exception) or isinstance(reply, AskError | TryAgainError):
                if not pending[1].done():
                    pending[1].set_result(reply)
            elif isinstance(reply, NoScriptError):
                unknown.append(pending)
            else:
                self._faulty_until = time.monotonic() + REFUSAL_SECONDS
                self._set_fault(reply)
                if isinstance(reply, ReadOnlyError) or "READONLY" in str(reply):
                    demoted = str(reply)
        if demoted:
            # A new connection resolves the name again, which may by now lead to the new primary.
            await self.client.connection_pool.disconnect(inuse_connections=False)
            raise ReadOnlyError(demoted)
        return unknown

    def _command(self, call: ScriptCall, with_source: bool) -> bytes:
        head = (b"EVAL", call.script.source) if with_source else (b"EVALSHA", call.script.sha)
        command: bytes = hiredis.pack_command(head + self._topology.declared_keys(call.key) + call.arguments)  # type: ignore[arg-type]
        return command

    async def _round_trip(self, commands: list[bytes]) -> list[Any]:
        """Returns one reply per command. The reply to a refused command is its exception."""
        await self._pool.ensure_connection(self._connection)
        replies = []
        began = renewed = time.monotonic()
        async with asyncio.timeout(self._timeout) as timer:
            await self._connection.send_packed_command(b"".join(commands))
            for _ in commands:
                if (now := time.monotonic()) > renewed + TIMER_SLACK_SECONDS:
                    renewed = now
                    timer.reschedule(self._loop.time() + min(self._timeout, began + ROUND_TRIP_SECONDS - now))
                try:
                    replies.append(await self._connection.read_response())
                except ResponseError as refusal:
                    # Its traceback leads back to the calls, and the cycle would keep their answers in memory.
                    replies.append(refusal.with_traceback(None))
        return replies

    def _trip(self, error: Exception, key: str) -> None:
        self.is_open = True
        self._set_fault(error)
        if self._prober is None or self._prober.done():
            self._prober = asyncio.create_task(self._probe(key))

    async def _probe(self, key: str) -> None:
        """Sends a script, since a Redis that has paused its writers still answers PING. Some services demand a key."""
        while self.is_open:
            await asyncio.sleep(PROBE_SECONDS)
            with suppress(Exception):
                try:
                    await self.client.eval("return 1", 1, key)
                except ResponseError:
                    # It answers, if only to say that the key has moved. The next call shows whether it works.
                    self.is_open = False
                else:
                    self._on_success()

    def _on_success(self) -> None:
        self.is_open = False
        if self.fault and time.monotonic() >= self._faulty_until:
            self._set_fault(None)

    def _set_fault(self, fault: Exception | None) -> None:
        self.fault = self._topology.describe(fault) if fault else ""
        self._on_change()
