"""Enforces each tenant's and key's `limit_policy`, for both the threaded and the asyncio interceptor."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from kvfence.apis.base import Usage
from kvfence.auth.identity import Identity
from kvfence.auth.scope import Scope
from kvfence.errors import StoreUnavailableError
from kvfence.limits.quota import QuotaLease
from kvfence.policy.money import TokenPrice
from kvfence.settings import Settings
from kvfence.store.contract import Store
from kvfence.store.limits import ReserveWhen
from kvfence.store.opening import open_store
from kvfence.telemetry.logs import Log

STEP_SECONDS = 30
CLOSE_SECONDS = 5

Step = Coroutine[Any, Any, None]


class Limiter:
    """Runs the store on an event loop in its own thread, since a threaded server has no loop."""

    def __init__(self, settings: Settings, log: Log) -> None:
        self.store = open_store(settings, log, time.time)
        self._loop = asyncio.new_event_loop()
        self._steps: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvfence-limits", daemon=True)
        self._thread.start()

    def submit(self, step: Step) -> Future[None]:
        """Steps start in submission order, so a slot that one call frees is available to the next."""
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
            async with asyncio.timeout(STEP_SECONDS):
                await task
        except TimeoutError:
            raise StoreUnavailableError from None

    async def _drain(self) -> None:
        try:
            if self._steps:
                await asyncio.wait(self._steps, timeout=CLOSE_SECONDS)
            async with asyncio.timeout(CLOSE_SECONDS):
                await self.store.close()
        finally:
            self._loop.call_soon(self._loop.stop)


class CallLimits:
    """Applies the limits of the tenant and the key to one call. Its coroutines run on the limiter's loop."""

    def __init__(self, store: Store, identity: Identity, request_id: str) -> None:
        self._store = store
        self._scope = Scope(identity.tenant)
        self._accounts = identity.accounts
        self._id = request_id
        self._reservation = QuotaLease(store, self._scope, self._accounts, request_id, set())
        self._prompt_tokens = self._unpaid_tokens = 0
        self.granted_tokens: int | None = None
        """The tokens of the messages that have been let through, or None until the call has been."""
        self._admitting = asyncio.Lock()
        """Makes `settle` wait for a pending decision, in case the call is cancelled while the store is deciding."""
        self._charging = asyncio.Lock()

    async def admit(self, tokens: int, reserve: ReserveWhen, price: TokenPrice | None) -> None:
        """Counts the call once, even if called again. With `always`, also reserves a slot and the prompt's tokens."""
        self._prompt_tokens = tokens
        self._reservation.price(tokens, price=price)
        async with self._admitting:
            await self._reservation.admit(reserve)
        if reserve == "always":
            self.granted_tokens = tokens

    async def charge(self, tokens: int, reply_tokens: int, price: TokenPrice | None) -> None:
        """Charges for one streamed message and the replies before it, since a client's stream may never end."""
        accounts = [account.for_tokens_only() for account in self._accounts]
        # If the message is refused, `settle` pays for the replies.
        self._unpaid_tokens += reply_tokens
        async with (
            self._charging,
            QuotaLease(self._store, self._scope, accounts, f"{self._id}_message", set()) as reservation,
        ):
            reservation.price(tokens, price=price)
            await reservation.admit("always")
            _pay(reservation, Usage(tokens, self._unpaid_tokens), price)
            self._unpaid_tokens = 0
            self.granted_tokens = (self.granted_tokens or 0) + tokens

    async def settle(self, reply_tokens: int, price: TokenPrice | None) -> None:
        # A call that ends while the store is deciding has not reached its handler.
        has_run = not self._admitting.locked()
        async with self._admitting, self._charging:
            if has_run:
                _pay(self._reservation, Usage(self._prompt_tokens, self._unpaid_tokens + reply_tokens), price)
            await self._reservation.settle()


def _pay(reservation: QuotaLease, usage: Usage, price: TokenPrice | None) -> None:
    reservation.charge(usage, cost=price.cost_of(usage) if price else None)
