"""The store contract on Redis. Each script does a bounded amount of work, and says whether more is left."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from kvfence.errors import StoreUnavailableError
from kvfence.store.claims import Admission, Claim, Settlement
from kvfence.store.contract import Clock, Found, Health, Holdings, Note, Page, Written
from kvfence.store.meters import Meters
from kvfence.store.redis.announcements import listen
from kvfence.store.redis.batches import BYTES_PER_CALL, IDS_PER_CALL, batch_length
from kvfence.store.redis.calls import BULK_BYTES, Call
from kvfence.store.redis.capacity import Capacities
from kvfence.store.redis.client import client_for
from kvfence.store.redis.generations import Generations
from kvfence.store.redis.link import Link
from kvfence.store.redis.pipeline import Argument
from kvfence.store.redis.scripts import Script
from kvfence.store.redis.wire import admission_from, claim_text, settlement_text, share_text
from kvfence.store.terms import now_ms, ttl_ms
from kvfence.telemetry.logs import Log
from kvfence.tenancy.scope import Scope

WRITE_SECONDS = 10
UPKEEP_SECONDS = 60
SYNC_SECONDS = 1.0
TENANTS_PER_SYNC = 256
SWEEP_SECONDS = 0.5
"""What a sync may spend on deleting, since the other tenants wait for their turn meanwhile."""
MAX_ATTEMPTS = 8
"""A call is sent again each time that it finds another generation than it named."""


class RedisStore:
    def __init__(self, url: str, log: Log, clock: Clock = time.time) -> None:
        self._link = Link(client_for(url), log)
        self._capacities = Capacities(lambda: self._link.routes, log)
        self._clock = clock
        self._generations = Generations(clock)
        self._unswept: set[str] = set()
        """The namespaces in which this process has overruled a generation, whose entries may still be there."""
        self._erasing: Counter[str] = Counter()
        self._begin, self._finish, self._tidy, self._sweep = map(Script.load, ("begin", "finish", "tidy", "sweep"))
        self._notes, self._renew, self._tally, self._sync = map(Script.load, ("notes", "renew", "tally", "sync"))
        self._local = Meters()

    @property
    def health(self) -> Health:
        return Health(self._link.is_down, self._link.errors, self._link.cause)

    async def run(self) -> None:
        await asyncio.gather(listen(self._link, self._generations.announced), self._sync_in_turn())

    async def begin(
        self, scope: Scope, ids: Sequence[str], claim: Claim | None = None, max_bytes: int | None = None
    ) -> Found:
        limit = math.inf if max_bytes is None else max_bytes
        try:
            generation, admission, found = await self._look_up(scope, ids, claim, int(min(limit, BULK_BYTES)))
        except StoreUnavailableError:
            admission = self._local.admit(scope, claim, True, self._clock(), local=True) if claim else None
            return Found(self._generations.current(scope), [None] * len(ids), False, admission)
        unsent = [(index, size) for index, size in enumerate(found) if isinstance(size, int)]
        if (total := sum(size for _, size in unsent)) > limit:
            return Found(generation, [None] * len(ids), True, admission, total)
        try:
            generation, values = await self._fetch(scope, generation, ids, unsent) if unsent else (generation, found)
        except StoreUnavailableError:
            return Found(generation, [None] * len(ids), False, admission)
        return Found(generation, values, True, admission)

    async def renew(self, scope: Scope, claim: Claim) -> None:
        self._local.renew(scope, claim, self._clock())
        with suppress(StoreUnavailableError):
            await self._run(self._renew, scope, claim.id, claim.lease)

    async def finish(
        self,
        scope: Scope,
        generation: bytes,
        entries: Mapping[str, bytes],
        note: Note | None = None,
        settlement: Settlement | None = None,
    ) -> Written:
        head = (generation.hex(), note.feed, note.value) if note else (generation.hex(), "", "")
        if settlement and settlement.local:
            self._local.settle(scope, settlement, self._clock())
            # Redis may have granted the claim too, with only its reply lost.
            settlement = Settlement(settlement.id, settlement.lease)
        settling = settlement_text(scope, settlement) if settlement else ""
        if len(entries) <= IDS_PER_CALL and sum(map(len, entries.values())) <= BYTES_PER_CALL:
            return await self._write(scope, generation, (*head, settling), list(entries.items()))
        # A large write can fail or run out of time by itself, and the claim must be settled all the same.
        written = await self._write(scope, generation, (*head, ""), list(entries.items()))
        if settling:
            await self._write(scope, generation, (*head, settling), [])
        return written

    async def notes(self, scope: Scope, generation: bytes, feed: str, after: int) -> Page:
        try:
            _, (position, more, *flat) = await self._run(self._notes, scope, generation.hex(), feed, after)
        except StoreUnavailableError:
            return Page(after)
        ids = [entry_id.decode(errors="replace") for entry_id in flat[::2]]
        return Page(int(position), list(zip(ids, flat[1::2], strict=True)), bool(more))

    async def tidy(self, scope: Scope) -> Holdings:
        self._capacities.enrol(key_of(scope), scope.policy)
        for _ in _rounds(UPKEEP_SECONDS):
            _, (done, entries, size, maxmemory) = await self._run(self._tidy, scope)
            self._capacities.observe(key_of(scope), maxmemory, is_full=False)
            if done:
                return Holdings(entries, size)
        raise StoreUnavailableError

    async def erase(self, scope: Scope) -> Holdings:
        # The successor must be newer than what Redis holds. It insists, since an erase has no fallback.
        await self._run(self._sync, scope, insist=True)
        self._generations.advance(scope)
        self._erasing[scope.namespace] += 1
        try:
            return await self._sweep_retired(scope, UPKEEP_SECONDS)
        finally:
            self._erasing[scope.namespace] -= 1

    async def replicate(self, scope: Scope) -> tuple[int, int]:
        return await self._link.wait_for_replicas(key_of(scope))

    async def tally(self, scope: Scope, amounts: Mapping[str, int]) -> dict[str, int]:
        pairs: list[tuple[Argument, Argument]] = list(amounts.items())
        _, flat = await self._run(self._tally, scope, *chain.from_iterable(pairs))
        totals = zip(flat[::2], flat[1::2], strict=True)
        return {
            name.decode(errors="replace"): int(total) for name, total in totals if total.isdigit() and len(total) < 20
        }

    async def close(self) -> None:
        await self._link.close()

    async def _sync_in_turn(self) -> None:
        """Puts newer generations back after a rollback, and learns those whose announcement was missed."""
        due: list[Scope] = []
        while not self._link.is_closed:
            await asyncio.sleep(SYNC_SECONDS)
            due = due or self._generations.scopes
            batch, due = due[:TENANTS_PER_SYNC], due[TENANTS_PER_SYNC:]
            await asyncio.gather(self._link.note_replicas(), *map(self._sync_one, batch), return_exceptions=True)

    async def _sync_one(self, scope: Scope) -> None:
        await self._run(self._sync, scope)
        # An erase does its own sweeping, since its receipt counts what it deleted.
        if scope.namespace in self._unswept and not self._erasing[scope.namespace]:
            await self._sweep_retired(scope, SWEEP_SECONDS)

    async def _sweep_retired(self, scope: Scope, seconds: float) -> Holdings:
        deleted = Holdings()
        for _ in _rounds(seconds):
            _, (done, entries, size) = await self._run(self._sweep, scope, insist=True)
            deleted = Holdings(deleted.entries + entries, deleted.bytes + size)
            if done:
                self._unswept.discard(scope.namespace)
                return deleted
        raise StoreUnavailableError

    async def _look_up(
        self, scope: Scope, ids: Sequence[str], claim: Claim | None, max_bytes: int
    ) -> tuple[bytes, Admission | None, list[Any]]:
        """Finds the values, or only their sizes if they are over `max_bytes` or take more than one batch.

        The claim goes with the last batch of ids, when it is known whether any before have missed.
        """
        max_bytes = max_bytes if len(ids) <= IDS_PER_CALL else -1
        found: list[Any] = []
        for start in range(0, len(ids) or 1, IDS_PER_CALL):
            if claim and claim.reserve == "on_miss" and None in found:
                claim = claim._replace(reserve="always")
            claiming = claim_text(scope, claim) if claim and start + IDS_PER_CALL >= len(ids) else ""
            generation, (ruling, *batch) = await self._run(
                self._begin, scope, claiming, max_bytes, *ids[start : start + IDS_PER_CALL]
            )
            found += batch
        return generation, admission_from(ruling) if claim else None, found

    async def _fetch(
        self, scope: Scope, generation: bytes, ids: Sequence[str], unsent: list[tuple[int, int]]
    ) -> tuple[bytes, list[bytes | None]]:
        """Takes the index and size of each value. A batch that has grown since it was measured counts as missing."""
        values: list[bytes | None] = [None] * len(ids)
        while unsent:
            length = batch_length(size for _, size in unsent)
            batch, unsent = dict(unsent[:length]), unsent[length:]
            total = sum(batch.values())
            latest, (_, *found) = await self._run(
                self._begin, scope, "", total, *(ids[index] for index in batch), receives=total
            )
            if latest != generation:
                return latest, [None] * len(ids)
            for index, value in zip(batch, found, strict=True):
                values[index] = value if isinstance(value, bytes) else None
        return generation, values

    async def _write(
        self, scope: Scope, generation: bytes, head: Sequence[Argument], pending: list[tuple[str, bytes]]
    ) -> Written:
        key, capacities, written = key_of(scope), self._capacities, Written()
        capacities.enrol(key, scope.policy)
        with suppress(StoreUnavailableError):
            for _ in _rounds(WRITE_SECONDS):
                largest = capacities.largest_value(key)
                pending = [entry for entry in pending if len(entry[1]) <= largest]
                batch: Sequence[Sequence[Argument]] = pending[: batch_length(len(value) for _, value in pending)]
                share = share_text(capacities.maxmemory(key), capacities.share(key))
                latest, (handled, stored, evicted, maxmemory, is_full) = await self._run(
                    self._finish, scope, *head, share, *chain.from_iterable(batch)
                )
                capacities.observe(key, maxmemory, is_full)
                written, pending = Written(written.stored + stored, written.evicted + evicted), pending[handled:]
                if not pending or latest != generation:
                    break
        return written

    async def _run(
        self, script: Script, scope: Scope, *arguments: Argument, insist: bool = False, receives: int = 0
    ) -> tuple[bytes, list[Any]]:
        """Returns the tenant's generation, and the script's own reply."""
        policy, overruled = scope.policy, b""
        terms = (ttl_ms(policy), policy.eviction, policy.max_entries, int(policy.max_bytes))
        for _ in range(MAX_ATTEMPTS):
            generation = self._generations.current(scope)
            common = ((generation + overruled).hex(), now_ms(self._clock), *terms)
            reply = await self._link.run(Call(script, key_of(scope), (*common, *arguments), insist, receives))
            if isinstance(reply, list):
                self._generations.confirm(scope, generation)
                return generation, reply
            overruled = bytes.fromhex(reply.decode())
            self._generations.observe(scope, overruled)
            if overruled != self._generations.current(scope):
                self._unswept.add(scope.namespace)
        raise StoreUnavailableError


def key_of(scope: Scope, name: str = "generation") -> str:
    return f"kvf:1:{{{scope.namespace}}}:{name}"


def _rounds(seconds: float) -> Iterator[None]:
    """Other writers can keep adding work, so no loop waits for the end of it without a deadline."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
