"""Admits a request and looks it up, waiting for an identical one that is already on its way to the engine."""

import asyncio
import time
from collections import Counter

from kvfence.cache.outcome import Outcome, Reason
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.rules import CacheControl
from kvfence.limits.ticket import Ticket
from kvfence.store.claims import Ruling
from kvfence.tenancy.scope import Scope

SMALL_BODY_BYTES = 64 * 2**10
WAIT_SECONDS = 120
MAX_WAITERS = 1024
"""Per tenant and process. More go on as ordinary misses, under the tenant's limits."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class Admitter:
    def __init__(self, cache: ResponseCache) -> None:
        self._cache = cache
        self._waiters: Counter[str] = Counter()
        self._at_limit: set[str] = set()
        """The tenants that had no request left for the minute when they were last counted."""

    async def count_before_read(self, scope: Scope, ticket: Ticket, body_bytes: int | None) -> None:
        """This takes a call to the store, so a small request skips it unless its tenant is likely to be refused."""
        is_small = body_bytes is not None and body_bytes <= SMALL_BODY_BYTES
        if scope.limits.requests_per_minute and (not is_small or scope.namespace in self._at_limit):
            try:
                await self._cache.reserve(_nothing(scope), ticket.claim("never", "", may_wait=False), ticket.take)
            finally:
                self._note_limit(scope, ticket)

    async def refund(self, scope: Scope, ticket: Ticket) -> None:
        """For a request that the gateway refused before it was looked up."""
        ticket.refused = True
        await self._cache.settle(_nothing(scope), ticket.settlement())

    async def admit(self, lookup: Lookup, ticket: Ticket, streamed: bool) -> None:
        """Ends with a hit, or with the ticket reserved for a call to the engine, unless no call is allowed."""
        try:
            await self._admit(lookup, ticket, streamed)
        finally:
            self._note_limit(lookup.scope, ticket)

    def _note_limit(self, scope: Scope, ticket: Ticket) -> None:
        if ticket.is_at_request_limit:
            self._at_limit.add(scope.namespace)
        else:
            self._at_limit.discard(scope.namespace)

    async def _admit(self, lookup: Lookup, ticket: Ticket, streamed: bool) -> None:
        if lookup.control.only_if_cached:
            return await self._cache.read(lookup, ticket.claim("never", "", may_wait=False), ticket.take)
        lease = lookup.lease
        may_wait = (
            lookup.outcome is Outcome.MISS and not streamed and self._waiters[lookup.scope.namespace] < MAX_WAITERS
        )
        await self._cache.read(lookup, ticket.claim("on_miss", lease, may_wait), ticket.take)
        if _is_waiting(ticket):
            await self._wait(lookup, ticket, lease)
        # The store may have found what turned out to be too old or tampered with; or the wait has run out.
        if lookup.outcome is not Outcome.HIT and not ticket.is_reserved:
            await self._cache.reserve(lookup, ticket.claim("always", lease, may_wait=False), ticket.take)

    async def _wait(self, lookup: Lookup, ticket: Ticket, lease: str) -> None:
        deadline, pause = time.monotonic() + WAIT_SECONDS, _FIRST_PAUSE
        self._waiters[lookup.scope.namespace] += 1
        try:
            while _is_waiting(ticket) and time.monotonic() < deadline:
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                await self._cache.read(lookup, ticket.claim("on_miss", lease, may_wait=True), ticket.take)
        finally:
            self._waiters[lookup.scope.namespace] -= 1
        ticket.waited = time.monotonic() - deadline + WAIT_SECONDS
        if lookup.outcome is Outcome.HIT:
            lookup.reason = Reason.COLLAPSED


def _is_waiting(ticket: Ticket) -> bool:
    return ticket.admission is not None and ticket.admission.ruling is Ruling.WAIT


def _nothing(scope: Scope) -> Lookup:
    return Lookup(scope, (), CacheControl())
