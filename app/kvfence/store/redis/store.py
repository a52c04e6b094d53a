"""The store contract on Redis. Each script does a bounded amount of work, and says whether more is left."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from kvfence.auth.scope import Scope
from kvfence.errors import StoreUnavailableError
from kvfence.policy.models import CachePolicy
from kvfence.store.contract import (
    CacheSize,
    Clock,
    FeedPage,
    Origin,
    ReadResult,
    StoreHealth,
    VectorRecord,
    WriteResult,
    now_ms,
)
from kvfence.store.limits import Decision, LimitRequest, Settlement
from kvfence.store.local_limits import LocalLimits
from kvfence.store.redis.calls import (
    BYTES_PER_CALL,
    IDS_PER_CALL,
    UPKEEP_SECONDS,
    Argument,
    Script,
    ScriptCall,
    admission_from,
    batch_length,
    key_of,
    limit_request_text,
    origin_text,
    policy_text,
    settlement_text,
    until_deadline,
)
from kvfence.store.redis.capacity import ShardCapacities
from kvfence.store.redis.generations import GenerationTracker, listen
from kvfence.store.redis.replication import Replication
from kvfence.store.redis.shard_router import BULK_BYTES, ShardRouter
from kvfence.store.redis.tombstones import Tombstones
from kvfence.store.redis.topology import topology_of
from kvfence.store.redis.witness import Witness
from kvfence.store.shares import cost_of
from kvfence.telemetry.logs import Log

WRITE_SECONDS = 10
SYNC_SECONDS = 1.0
TENANTS_PER_SYNC = 256
SWEEP_SECONDS = 0.5
"""The most time that a sync may spend deleting entries, since other tenants' syncs wait meanwhile."""
MAX_ATTEMPTS = 8
"""A call is sent again whenever Redis holds a different generation from the one in the call."""


class RedisStore:
    def __init__(self, url: str, log: Log, clock: Clock = time.time, witnesses: bool = False) -> None:
        """`witnesses` is for a gateway with no database, which must itself see that Redis loses no erase."""
        self._clock = clock
        self._router = ShardRouter(topology_of(url), log)
        self._capacities = ShardCapacities(self._router, log)
        self._replication = Replication(self._router)
        self._generations = GenerationTracker(clock)
        self._witness = Witness(self._run, self._router, self._generations, clock) if witnesses else None
        self._tombstones = Tombstones(self._run, clock, self._witness)
        self._local = LocalLimits()
        self._unswept: set[str] = set()
        """The namespaces whose generation this process has replaced in Redis, and whose old entries may remain."""
        self._erasing: Counter[str] = Counter()
        self._policy_texts: dict[str, tuple[CachePolicy, str]] = {}
        """By namespace, the policy of the last call and its encoding."""
        self._begin = Script.load("begin")
        self._finish = Script.load("finish")
        self._tidy = Script.load("tidy")
        self._sweep = Script.load("sweep")
        self._vectors = Script.load("vectors")
        self._renew = Script.load("renew")
        self._add_counts = Script.load("add_counts")
        self._sync = Script.load("sync")
        self._notice = Script.load("notice", shared=())

    @property
    def health(self) -> StoreHealth:
        return StoreHealth(bool(self._router.cause), self._router.errors, self._router.cause)

    async def run(self) -> None:
        listening = listen(self._router, self._generations.announced)
        await asyncio.gather(listening, self._keep_syncing(), self._capacities.keep_measuring())

    async def begin(
        self, scope: Scope, ids: Sequence[str], request: LimitRequest | None = None, max_bytes: int | None = None
    ) -> ReadResult:
        try:
            read = await self._look_up(scope, ids, request, max_bytes)
        except StoreUnavailableError:
            admission = self._local.admit(scope, request, True, self._clock(), local=True) if request else None
            return ReadResult(self._generations.current(scope), [None] * len(ids), False, admission)
        if request and read.admission and read.admission.decision is not Decision.COUNTED:
            self._local.learn_month(scope, request, read.admission, self._clock())
        return await self._fetch(scope, ids, read, max_bytes) if int in map(type, read.values) else read

    async def renew(self, scope: Scope, request: LimitRequest) -> None:
        self._local.renew(scope, request, self._clock())
        with suppress(StoreUnavailableError):
            await self._run(self._renew, scope, request.id, request.lease, *(one.key_id for one in request.accounts))

    async def finish(
        self,
        scope: Scope,
        generation: bytes,
        entries: Mapping[str, bytes],
        vector: VectorRecord | None = None,
        settlement: Settlement | None = None,
        origin: Origin | None = None,
    ) -> WriteResult:
        pending = [] if origin and origin.is_erased(scope) else list(entries.items())
        if settlement and settlement.local:
            self._local.settle(scope, settlement, self._clock())
            # Redis may have granted the limit request too, with only its reply lost.
            settlement = Settlement(settlement.id, settlement.lease, used=settlement.used, accounts=settlement.accounts)
        settling = settlement_text(settlement, self._clock()) if settlement else ""
        writer = origin_text(scope, origin)
        if len(pending) <= IDS_PER_CALL and sum(map(len, entries.values())) <= BYTES_PER_CALL:
            return await self._write(scope, generation, writer, vector, pending, settling)
        # A large write can fail or time out, so the settlement is sent in a separate call.
        written = await self._write(scope, generation, writer, vector, pending, "")
        if settling:
            await self._write(scope, generation, "", None, [], settling)
        return written

    async def vectors(self, scope: Scope, generation: bytes, feed: str, after: int) -> FeedPage:
        try:
            _, (position, more, *flat) = await self._run(self._vectors, scope, generation.hex(), feed, after)
        except StoreUnavailableError:
            return FeedPage(after)
        ids = [entry_id.decode(errors="replace") for entry_id in flat[::2]]
        return FeedPage(int(position), list(zip(ids, flat[1::2], strict=True)), bool(more))

    async def tidy(self, scope: Scope) -> CacheSize:
        self._capacities.enrol(key_of(scope), scope.policy)
        for _ in until_deadline(UPKEEP_SECONDS):
            _, (done, entries, size, maxmemory) = await self._run(self._tidy, scope)
            self._capacities.observe(key_of(scope), maxmemory, is_full=False)
            if done:
                return CacheSize(entries, size)
        raise StoreUnavailableError

    async def erase(self, scope: Scope) -> CacheSize:
        # Sync first, so that the new generation is newer than Redis's. An erase has no fallback, so skip the breaker.
        await self._run(self._sync, scope, bypass_breaker=True)
        self._generations.advance(scope)
        self._erasing[scope.namespace] += 1
        try:
            return await self._sweep_retired(scope, UPKEEP_SECONDS)
        finally:
            self._erasing -= Counter([scope.namespace])  # This drops a count of 0.

    async def mark_erased(self, scope: Scope, target: str) -> None:
        await self._tombstones.mark(scope, target)

    async def purge(self, scope: Scope, target: str) -> CacheSize:
        return await self._tombstones.purge(scope, target)

    async def restore_erasures(self, scope: Scope) -> CacheSize:
        return await self._tombstones.restore(scope)

    def forget(self, scope: Scope) -> None:
        if self._witness:
            self._witness.forget(scope)
        self._generations.forget(scope)
        self._capacities.forget(key_of(scope))
        self._local.forget(scope)
        self._policy_texts.pop(scope.namespace, None)

    async def replicate(self, scope: Scope) -> tuple[int, int]:
        return await self._replication.confirm(key_of(scope))

    async def add_counts(self, scope: Scope, amounts: Mapping[str, int]) -> dict[str, int]:
        pairs: list[tuple[Argument, Argument]] = list(amounts.items())
        _, flat = await self._run(self._add_counts, scope, *chain.from_iterable(pairs))
        totals = zip(flat[::2], flat[1::2], strict=True)
        return {
            name.decode(errors="replace"): int(total) for name, total in totals if total.isdigit() and len(total) < 20
        }

    async def notice(self, name: str, value: bytes = b"", seconds: float = 0, replace: bool = True) -> bytes | None:
        call = ScriptCall(self._notice, f"kvf:1:{{{name}}}:notice", (value, math.ceil(seconds * 1000), int(replace)))
        with suppress(StoreUnavailableError):
            found: bytes | None = await self._router.run(call)
            return found or None
        return None

    async def close(self) -> None:
        await self._router.close()

    async def _keep_syncing(self) -> None:
        """Puts newer generations back after a rollback, and learns those whose announcement was missed."""
        due: list[Scope] = []
        while not self._router.is_closed:
            await asyncio.sleep(SYNC_SECONDS)
            due = due or self._generations.scopes
            batch, due = due[:TENANTS_PER_SYNC], due[TENANTS_PER_SYNC:]
            await asyncio.gather(self._replication.count_all(), *map(self._sync_one, batch), return_exceptions=True)

    async def _sync_one(self, scope: Scope) -> None:
        if not self._generations.knows(scope):
            return  # It has been forgotten since the round began.
        if self._witness and self._witness.has_looked(scope):
            await self._witness.keep_vouching(scope, self._tombstones.restore)
        else:
            await self._run(self._sync, scope)
        # An erase does its own sweeping, since its receipt counts what it deleted.
        if scope.namespace in self._unswept and not self._erasing[scope.namespace]:
            await self._sweep_retired(scope, SWEEP_SECONDS)

    async def _sweep_retired(self, scope: Scope, seconds: float) -> CacheSize:
        deleted = CacheSize()
        for _ in until_deadline(seconds):
            _, (done, entries, size) = await self._run(self._sweep, scope, bypass_breaker=True)
            deleted += CacheSize(entries, size)
            if done:
                self._unswept.discard(scope.namespace)
                return deleted
        raise StoreUnavailableError

    async def _look_up(
        self, scope: Scope, ids: Sequence[str], request: LimitRequest | None, max_bytes: int | None
    ) -> ReadResult:
        """Finds the values, or only their sizes if they are large, over `max_bytes`, or take more than one batch.

        The limit request goes with the last batch of ids, when it is known whether any earlier id missed.
        """
        most = BULK_BYTES if max_bytes is None or max_bytes > BULK_BYTES else max_bytes
        found: list[Any] = []
        while len(ids) > IDS_PER_CALL:
            most = -1
            _, (_, _, *sizes) = await self._run(self._begin, scope, "", "+", most, *ids[:IDS_PER_CALL])
            found += sizes
            ids = ids[IDS_PER_CALL:]
        if request and None in found and request.reserve == "on_miss":
            request = request._replace(reserve="always")
        asking = limit_request_text(scope, request, self._clock()) if request else ""
        generation, reply = await self._run(self._begin, scope, asking, scope.erase_tags, most, *ids)
        admission = admission_from(reply[0]) if request else None
        return ReadResult(generation, found + reply[2:], True, admission, 0, self._tombstones.learn(scope, reply[1]))

    async def _fetch(self, scope: Scope, ids: Sequence[str], read: ReadResult, max_bytes: int | None) -> ReadResult:
        """Fetches the values of which `read` has the sizes. A batch that has grown since counts as missing."""
        found: Sequence[Any] = read.values
        unsent = [(index, size) for index, size in enumerate(found) if size is not None]
        missed = read._replace(values=[None] * len(ids))
        if max_bytes is not None and (total := sum(size for _, size in unsent)) > max_bytes:
            return missed._replace(withheld=total)
        values = list(missed.values)
        while unsent:
            batch = dict(unsent[: batch_length(size for _, size in unsent)])
            del unsent[: len(batch)]
            size = sum(batch.values())
            try:
                generation, (_, _, *found) = await self._run(
                    self._begin, scope, "", "+", size, *(ids[index] for index in batch), size=size
                )
            except StoreUnavailableError:
                return missed._replace(reachable=False)
            if generation != read.generation:
                return missed._replace(generation=generation)
            for index, value in zip(batch, found, strict=True):
                values[index] = value if isinstance(value, bytes) else None
        return read._replace(values=values)

    async def _write(
        self,
        scope: Scope,
        generation: bytes,
        origin: str,
        vector: VectorRecord | None,
        pending: list[tuple[str, bytes]],
        settlement: str,
    ) -> WriteResult:
        key = key_of(scope)
        feed, record = (vector.feed, vector.value) if vector else ("", b"")
        head = (generation.hex(), origin, feed, record, settlement)
        deadline = time.monotonic() + WRITE_SECONDS
        stored = evicted = 0
        while True:
            shard = self._capacities.enrol(key, scope.policy)
            largest = shard.largest_value
            pending = [entry for entry in pending if len(entry[1]) <= largest]
            pairs, size = _next_batch(pending)
            cost = cost_of(len(pairs) // 2, size + len(pairs) // 2 * len(record))
            share = shard.share_text(cost)
            shard.used += cost  # Writes that are sent before this one's reply must count it.
            try:
                latest, reply = await self._run(self._finish, scope, *head, share, *pairs, size=size + len(record))
            except StoreUnavailableError:
                break
            handled, added, removed, grown, maxmemory, is_full = reply
            shard.used += grown - cost
            self._capacities.observe(key, maxmemory, is_full)
            stored += added
            evicted += removed
            del pending[:handled]
            if not pending or latest != generation or time.monotonic() >= deadline:
                break
        return WriteResult(stored, evicted)

    async def _run(
        self, script: Script, scope: Scope, *arguments: Argument, size: int = 0, bypass_breaker: bool = False
    ) -> tuple[bytes, list[Any]]:
        """Returns the tenant's generation, and the script's own reply."""
        if self._witness and not self._witness.has_looked(scope) and script is not self._witness.script:
            await self._witness.look_first(scope, bypass_breaker)
        policy, text = self._policy_texts.get(scope.namespace, (None, ""))
        if policy is not scope.policy:
            text = policy_text(scope.policy)
            self._policy_texts[scope.namespace] = scope.policy, text
        overruled = b""
        for _ in range(MAX_ATTEMPTS):
            generation = self._generations.current(scope)
            common = ((generation + overruled).hex(), now_ms(self._clock), text)
            reply = await self._router.run(ScriptCall(script, key_of(scope), common + arguments, size, bypass_breaker))
            if isinstance(reply, list):
                self._generations.confirm(scope, generation)
                return generation, reply
            overruled = bytes.fromhex(reply.decode())
            self._generations.observe(scope, overruled)
            if overruled != self._generations.current(scope):
                self._unswept.add(scope.namespace)
        raise StoreUnavailableError


def _next_batch(entries: list[tuple[str, bytes]]) -> tuple[list[Argument], int]:
    """Returns the ids and values, in turn, of the first entries that fit in one call, and the size of those values."""
    sizes = [len(value) for _, value in entries[:IDS_PER_CALL]]
    count = batch_length(sizes)
    return [part for entry in entries[:count] for part in entry], sum(sizes[:count])
