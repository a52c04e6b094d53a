"""Tombstones are the times of erases. This keeps them in Redis and in this process, and purges what they cover."""

import heapq
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter

from kvfence.auth.erasures import ANY_USER, EVERYTHING, MAX_TARGETS
from kvfence.auth.scope import Scope
from kvfence.errors import StoreUnavailableError
from kvfence.store.contract import CacheSize, Clock, now_ms
from kvfence.store.redis.calls import IDS_PER_CALL, UPKEEP_SECONDS, RunScript, Script, until_deadline
from kvfence.store.redis.witness import Witness, is_plausible


class Tombstones:
    def __init__(self, run: RunScript, clock: Clock, witness: Witness | None) -> None:
        self._run = run
        self._clock = clock
        self._witness = witness
        self._mark = Script.load("mark")
        self._purge = Script.load("purge")
        self._unfinished: set[str] = set()
        """The namespaces whose erases this process has begun to put back."""

    def learn(self, scope: Scope, times: Sequence[int]) -> int:
        """Takes Redis's times for `scope.erase_tags`, and returns the latest. Believing one can only cause misses."""
        if self._witness:
            self._witness.on_read(scope, times[0])
        if not times[0]:
            return 0
        latest, *times = (at if is_plausible(at, self._clock) else 0 for at in times)
        for target, at in zip((EVERYTHING, ANY_USER, *scope.users), times, strict=True):
            scope.erasures.note(target, at)
        scope.erasures.latest = max(scope.erasures.latest, latest)
        return latest

    async def mark(self, scope: Scope, target: str) -> None:
        at = scope.erasures.note_new(target, now_ms(self._clock))
        _, at = await self._send(scope, {target: at}, is_new=True)
        if is_plausible(at, self._clock):
            scope.erasures.note(target, at)

    async def purge(self, scope: Scope, target: str | None = None) -> CacheSize:
        tag = scope.tag_of(target) if target else ""
        cursor = b"0"
        deleted = CacheSize()
        for _ in until_deadline(UPKEEP_SECONDS):
            _, (cursor, entries, size) = await self._run(self._purge, scope, cursor, tag, bypass_breaker=True)
            deleted += CacheSize(entries, size)
            if cursor == b"0":
                return deleted
        raise StoreUnavailableError

    async def restore(self, scope: Scope) -> CacheSize:
        """A rollback loses the latest writes, so only the latest erases are looked for at first."""
        times = scope.erasures.times.copy()
        if not times:
            return CacheSize()
        latest = heapq.nlargest(IDS_PER_CALL, times.items(), key=itemgetter(1))
        if (await self._send(scope, dict(latest)))[0]:
            self._unfinished.add(scope.namespace)
        if scope.namespace not in self._unfinished:
            return CacheSize()
        pairs = list(times.items())
        for start in range(0, len(pairs), IDS_PER_CALL):
            await self._send(scope, dict(pairs[start : start + IDS_PER_CALL]))
        deleted = await self.purge(scope)
        self._unfinished.discard(scope.namespace)
        return deleted

    async def _send(self, scope: Scope, times: Mapping[str, int], is_new: bool = False) -> tuple[int, int]:
        pairs = chain.from_iterable((scope.tag_of(target), at) for target, at in times.items())
        _, reply = await self._run(self._mark, scope, int(is_new), MAX_TARGETS + 2, *pairs, bypass_breaker=True)
        raised, at, before = reply
        if self._witness:
            self._witness.on_read(scope, before)
            if is_plausible(at, self._clock):
                self._witness.on_sent(scope, max(at, *times.values()))
        return raised, at
