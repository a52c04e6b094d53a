"""The look-up and store steps, for HTTP and gRPC. Each is one store call, which the cache and the limits share."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from kvfence.cache.lookup import CacheOutcome, CacheReason, Lookup
from kvfence.cache.responses import ResponseCache, bytes_to_fetch
from kvfence.limits.quota import QuotaLease
from kvfence.store.contract import Store
from kvfence.store.limits import ReserveWhen

WAIT_SECONDS = 120
MAX_WAITERS = 1024
"""This many of a tenant's requests may wait for identical ones, in each process. More go on as ordinary misses."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class CacheSteps:
    def __init__(self, store: Store, cache: ResponseCache) -> None:
        self._store = store
        self._cache = cache
        self._waiters: Counter[str] = Counter()

    async def admit_and_look_up(
        self, lookup: Lookup, quota: QuotaLease, is_streamed: bool, client: AbstractContextManager[None]
    ) -> None:
        """Afterwards a lookup that needs the upstream has its tokens and its slot reserved."""
        has_room = self._waiters[lookup.scope.namespace] < MAX_WAITERS
        await self.look_up(lookup, quota, lookup.outcome is CacheOutcome.MISS and not is_streamed and has_room)
        if quota.must_wait:
            await self._wait_for_identical(lookup, quota, client)
        # The store may have found what turned out to be too old or tampered with, or the wait may have run out.
        if lookup.needs_upstream and not quota.is_reserved:
            await quota.admit("always", lookup.lease)

    async def look_up(self, lookup: Lookup, quota: QuotaLease | None = None, may_wait: bool = False) -> None:
        """Even a request that reads no entry makes this call, since its salt depends on the tenant's generation."""
        reserve: ReserveWhen = "on_miss" if lookup.needs_upstream else "never"
        lease = lookup.lease if lookup.needs_upstream else ""
        begin = partial(self._store.begin, lookup.scope, lookup.ids_to_read, max_bytes=bytes_to_fetch(lookup))
        read = await (quota.admit_with(begin, reserve, lease, may_wait) if quota else begin())
        await self._cache.open(lookup, read)

    async def store(
        self,
        lookup: Lookup,
        payloads: Sequence[bytes],
        flaw: CacheReason | None,
        request_id: str,
        quota: QuotaLease | None = None,
    ) -> None:
        if lookup.on_answer(payloads, flaw):
            entries, vector_record = await self._cache.seal(lookup, payloads, request_id)
            settlement = quota.settlement() if quota else None
            origin = lookup.origin(request_id)
            lookup.on_write(
                await self._store.finish(lookup.scope, lookup.generation, entries, vector_record, settlement, origin)
            )

    async def _wait_for_identical(
        self, lookup: Lookup, quota: QuotaLease, client: AbstractContextManager[None]
    ) -> None:
        began, pause = time.monotonic(), _FIRST_PAUSE
        self._waiters[lookup.scope.namespace] += 1
        try:
            while quota.must_wait and lookup.needs_upstream and time.monotonic() < began + WAIT_SECONDS:
                with client:
                    await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                await self.look_up(lookup, quota, may_wait=True)
        finally:
            self._waiters -= Counter([lookup.scope.namespace])  # This drops a count of 0.
        lookup.on_waited(time.monotonic() - began)
