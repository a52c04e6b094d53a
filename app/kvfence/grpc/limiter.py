"""Holds calls to their tenants' `limit_policy`, for both flavours of interceptor."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Literal

from kvfence.errors import StoreUnavailableError
from kvfence.limits.ticket import Ticket
from kvfence.policy.models import LimitPolicy
from kvfence.store.contract import Store
from kvfence.store.opening import open_store
from kvfence.telemetry.logs import Log
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant

STEP_SECONDS = 30
CLOSE_SECONDS = 5

Step = Coroutine[Any, Any, None]


class Limiter:
    """The store needs an event loop and a threaded server has none, so it runs on a thread of its own."""

    def __init__(self, redis_url: str | None, log: Log) -> None:
        self.store = open_store(redis_url, log, time.time)
        self._loop = asyncio.new_event_loop()
        self._steps: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvfence-limits", daemon=True)
        self._thread.start()

    def submit(self, step: Step) -> Future[None]:
        """Steps start in the order of their submission, so a slot is free for the next call that asks for it."""
        if self._loop.is_closed():
            step.close()
            raise StoreUnavailableError
        # An empty context, so that no timer of the store keeps the call alive.
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, self._bounded(step), self._loop)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop)
        self._thread.join(3 * CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()

    async def _bounded(self, step: Step) -> None:
        task = asyncio.create_task(step)
        self._steps.add(task)
        task.add_done_callback(self._steps.discard)
        try:
            await asyncio.wait_for(task, STEP_SECONDS)
        except TimeoutError:
            raise StoreUnavailableError from None

    async def _drain(self) -> None:
        try:
            if self._steps:
                await asyncio.wait(self._steps, timeout=CLOSE_SECONDS)
            await asyncio.wait_for(self.store.close(), CLOSE_SECONDS)
        finally:
            self._loop.call_soon(self._loop.stop)


class CallLimits:
    """One call's standing with its tenant's limits. Its coroutines are steps for the limiter."""

    def __init__(self, store: Store, tenant: Tenant, request_id: str) -> None:
        self._store = store
        self._tenant = tenant
        self._scope = Scope(tenant)
        self._id = request_id
        self._ticket: Ticket | None = None
        self._ruling = asyncio.Lock()
        """A call that is cancelled while the store rules on it is settled only after that ruling."""

    async def admit(self, tokens: int, reserve: Literal["never", "always"]) -> None:
        """Counts the call once, however often it is asked. With `always`, it takes a slot and the prompt's tokens."""
        if self._ticket is None:
            self._ticket = Ticket(self._store, self._scope, self._id)
            self._ticket.price(tokens, 0)
        async with self._ruling:
            await self._claim(self._scope, self._ticket, reserve)

    async def charge(self, tokens: int, reply_tokens: int) -> None:
        """A client's stream may never end, so each message pays for itself, and for the replies before it."""
        scope = Scope(self._tenant)
        scope.limits = LimitPolicy(tokens_per_minute=scope.limits.tokens_per_minute)
        ticket = Ticket(self._store, scope, f"{self._id}_message")
        ticket.price(tokens, 0)
        try:
            await self._claim(scope, ticket, "always")
        finally:
            await self._settle(scope, ticket, reply_tokens)

    async def settle(self, reply_tokens: int) -> None:
        async with self._ruling:
            if self._ticket:
                await self._settle(self._scope, self._ticket, reply_tokens)

    async def _claim(self, scope: Scope, ticket: Ticket, reserve: Literal["never", "always"]) -> None:
        found = await self._store.begin(scope, (), ticket.claim(reserve, "", may_wait=False))
        if found.admission:
            ticket.take(found.admission)

    async def _settle(self, scope: Scope, ticket: Ticket, reply_tokens: int) -> None:
        ticket.spent += reply_tokens
        if settlement := ticket.settlement():
            await self._store.finish(scope, b"", {}, None, settlement)
