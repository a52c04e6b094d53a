"""The store contract on Redis. Each script does a bounded amount of work, and says whether more is left."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from kvfence.errors import StoreUnavailableError
from kvfence.store.claims import Claim, Settlement
from kvfence.store.contract import Clock, Found, Health, Holdings, Note, Page, Written
from kvfence.store.meters import Meters
from kvfence.store.redis.announcements import listen
from kvfence.store.redis.client import client_for
from kvfence.store.redis.generations import Generations
from kvfence.store.redis.link import Link
from kvfence.store.redis.pipeline import Argument
from kvfence.store.redis.scripts import Script
from kvfence.store.redis.wire import admission_from, claim_text, settlement_text
from kvfence.store.terms import now_ms, ttl_ms
from kvfence.telemetry.logs import Log
from kvfence.tenancy.scope import Scope

IDS_PER_CALL = 128
WRITE_SECONDS = 10
UPKEEP_SECONDS = 60
SYNC_SECONDS = 1.0
TENANTS_PER_SYNC = 256
SWEEP_SECONDS = 0.5
"""What a sync may spend on deleting, since the other tenants wait for their turn meanwhile."""
MAX_ATTEMPTS = 8
"""A call is sent again each time that it finds another generation than it named."""
_ANY_SIZE = 2**53


class RedisStore:
    def __init__(self, url: str, log: Log, clock: Clock = time.time) -> None:
        self._link = Link(client_for(url), log)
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
        try:
            return await self._look_up(scope, ids, claim, _ANY_SIZE if max_bytes is None else max_bytes)
        except StoreUnavailableError:
            admission = self._local.admit(scope, claim, True, self._clock(), local=True) if claim else None
            return Found(self._generations.current(scope), [None] * len(ids), False, admission)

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
        pending: list[tuple[Argument, Argument]] = list(entries.items())
        if settlement and settlement.local:
            self._local.settle(scope, settlement, self._clock())
            # Redis may have granted the claim too, with only its reply lost.
            settlement = Settlement(settlement.id, settlement.lease)
        settling = settlement_text(scope, settlement) if settlement else ""
        stored = evicted = 0
        with suppress(StoreUnavailableError):
            for _ in _rounds(WRITE_SECONDS):
                pairs = chain.from_iterable(pending[:IDS_PER_CALL])
                latest, (handled, wrote, displaced) = await self._run(
                    self._finish, scope, *head, settling, len(pending), *pairs
                )
                stored, evicted = stored + wrote, evicted + displaced
                del pending[:handled]
                if not pending or latest != generation:
                    break
        return Written(stored, evicted)

    async def notes(self, scope: Scope, generation: bytes, feed: str, after: int) -> Page:
        try:
            _, (position, more, *flat) = await self._run(self._notes, scope, generation.hex(), feed, after)
        except StoreUnavailableError:
            return Page(after)
        ids = [entry_id.decode(errors="replace") for entry_id in flat[::2]]
        return Page(int(position), list(zip(ids, flat[1::2], strict=True)), bool(more))

    async def tidy(self, scope: Scope) -> Holdings:
        for _ in _rounds(UPKEEP_SECONDS):
            _, (done, entries, size) = await self._run(self._tidy, scope)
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

    async def _look_up(self, scope: Scope, ids: Sequence[str], claim: Claim | None, max_bytes: int) -> Found:
        """Several batches are measured first, since none may be sent if they are too large together."""
        if len(ids) <= IDS_PER_CALL or max_bytes == _ANY_SIZE:
            return await self._read(scope, ids, claim, max_bytes)
        measured = await self._read(scope, ids, claim, -1)
        if not measured.withheld or measured.withheld > max_bytes:
            return measured
        return (await self._read(scope, ids, None, max_bytes))._replace(admission=measured.admission)

    async def _read(self, scope: Scope, ids: Sequence[str], claim: Claim | None, max_bytes: int) -> Found:
        """The claim goes with the last batch of ids, when it is known whether any before have missed."""
        generations: set[bytes] = set()
        values: list[bytes | None] = []
        total = 0
        for start in range(0, len(ids) or 1, IDS_PER_CALL):
            claiming = claim_text(scope, claim) if claim and start + IDS_PER_CALL >= len(ids) else ""
            generation, (ruling, missed, size, *found) = await self._run(
                self._begin, scope, claiming, max_bytes - total, *ids[start : start + IDS_PER_CALL]
            )
            if claim and claim.reserve == "on_miss" and missed:
                claim = claim._replace(reserve="always")
            generations.add(generation)
            values += found
            total += size
        admission = admission_from(ruling) if claim else None
        if total > max_bytes or len(generations) > 1:
            return Found(generation, [None] * len(ids), True, admission, total if total > max_bytes else 0)
        return Found(generation, values, True, admission)

    async def _run(
        self, script: Script, scope: Scope, *arguments: Argument, insist: bool = False
    ) -> tuple[bytes, list[Any]]:
        """Returns the tenant's generation, and the script's own reply."""
        policy, overruled = scope.policy, b""
        terms = (ttl_ms(policy), policy.eviction, policy.max_entries, int(policy.max_bytes))
        for _ in range(MAX_ATTEMPTS):
            generation = self._generations.current(scope)
            common = ((generation + overruled).hex(), now_ms(self._clock), *terms)
            reply = await self._link.run(script, key_of(scope), (*common, *arguments), insist=insist)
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
