"""Finds and keeps sealed answers in a tenant's partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from kvfence.cache.outcome import Outcome, Reason
from kvfence.cache.rules import CacheControl
from kvfence.cache.seal import Entry, seal, unseal
from kvfence.protocol.api import MAX_ANSWER_BYTES
from kvfence.store.claims import Admission, Claim, Settlement
from kvfence.store.contract import Clock, Found, Note, Store
from kvfence.tenancy.memory import Reservation
from kvfence.tenancy.scope import Scope

SMALL_ANSWER_BYTES = 16 * 2**10
"""Up to this size, answers are fetched with no reservation, and are sealed and opened on the event loop."""
_FETCHED_COPIES = 3

OnRuling = Callable[[Admission], None]


@dataclass(slots=True)
class Lookup:
    """One request's dealings with the cache."""

    scope: Scope
    ids: Sequence[str]
    """One for each unit of the request."""
    control: CacheControl
    outcome: Outcome = Outcome.MISS
    reason: Reason | None = None
    generation: bytes = b""
    evicted: int = 0
    entries: dict[int, Entry] = field(default_factory=dict)
    note: Callable[[float], Note] | None = None
    """Makes what the semantic cache wants stored with the answer, given the time of writing."""
    memory: Reservation | None = None

    @classmethod
    def of(cls, scope: Scope, ids: Sequence[str], control: CacheControl, bypass: Reason | None) -> Self:
        outcome = Outcome.BYPASS if bypass else Outcome.REQUEST if control.no_cache else Outcome.MISS
        return cls(scope, ids, control, outcome, bypass)

    @property
    def lease(self) -> str:
        """Names the answer that this request would store, for identical ones to wait on."""
        if not self.will_keep:
            return ""
        return self.ids[0] if len(self.ids) == 1 else self.scope.entry_id(b"lease", "".join(self.ids).encode())

    @property
    def missing(self) -> list[int]:
        return [index for index in range(len(self.ids)) if index not in self.entries]

    @property
    def will_keep(self) -> bool:
        return self.outcome is not Outcome.BYPASS and not self.control.no_store

    def filled_with(self, fresh: Sequence[bytes]) -> list[bytes]:
        """The cached answers and those to the missing units, in the request's order."""
        rest = iter(fresh)
        return [self.entries[index].payload if index in self.entries else next(rest) for index in range(len(self.ids))]


class ResponseCache:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self.clock = clock

    async def look_up(self, scope: Scope, ids: Sequence[str], control: CacheControl, bypass: Reason | None) -> Lookup:
        """For a caller that has no limits to apply."""
        lookup = Lookup.of(scope, ids, control, bypass)
        await self.read(lookup)
        return lookup

    async def read(self, lookup: Lookup, claim: Claim | None = None, on_ruling: OnRuling | None = None) -> None:
        # Even a request that reads nothing needs the generation, for its salt.
        found = await self._begin(lookup, lookup.ids if lookup.outcome is Outcome.MISS else (), claim, on_ruling)
        lookup.generation, lookup.entries = found.generation, {}
        if lookup.outcome is Outcome.BYPASS:
            return
        lookup.reason = None
        await self._open_all(lookup, lookup.ids, found.values)
        if len(lookup.entries) == len(lookup.ids):
            lookup.outcome = Outcome.HIT
        elif not lookup.reason:
            lookup.reason = _why_missed(lookup, found.reachable)

    async def reserve(self, lookup: Lookup, claim: Claim, on_ruling: OnRuling) -> None:
        await self._begin(lookup, (), claim, on_ruling)

    async def settle(self, lookup: Lookup, settlement: Settlement | None) -> None:
        """For a request that stores nothing."""
        if settlement:
            await self._store.finish(lookup.scope, lookup.generation, {}, None, settlement)

    async def adopt(self, lookup: Lookup, entry_id: str) -> bool:
        """Answers a request from the entry of another that means the same, if that entry still stands."""
        found = await self._begin(lookup, [entry_id], None, None)
        if found.generation == lookup.generation:
            await self._open_all(lookup, [entry_id], found.values)
        if lookup.entries:
            lookup.outcome, lookup.reason = Outcome.HIT, Reason.SEMANTIC
        elif not found.reachable:
            lookup.reason = Reason.STORE_UNAVAILABLE
        return bool(lookup.entries)

    async def keep(
        self, lookup: Lookup, payloads: Sequence[bytes], request_id: str, settlement: Settlement | None = None
    ) -> None:
        """Stores the answers to the missing units."""
        scope, now = lookup.scope, self.clock()
        if max(map(len, payloads)) > min(MAX_ANSWER_BYTES, scope.policy.max_bytes):
            lookup.reason = Reason.TOO_LARGE
            return await self.settle(lookup, settlement)
        ids = [lookup.ids[index] for index in lookup.missing]

        def seal_all() -> dict[str, bytes]:
            return {
                entry_id: seal(scope.sealing_key(lookup.generation, entry_id), Entry(payload, now, request_id))
                for entry_id, payload in zip(ids, payloads, strict=True)
            }

        sealed = seal_all() if _are_small(payloads) else await scope.offloader.in_thread(seal_all)
        written = await self._store.finish(
            scope, lookup.generation, sealed, lookup.note(now) if lookup.note else None, settlement
        )
        lookup.evicted = written.evicted
        if not written.stored:
            lookup.reason = lookup.reason or Reason.NOT_WRITTEN

    def age_of(self, entry: Entry) -> float:
        return max(self.clock() - entry.written, 0)

    async def _begin(
        self, lookup: Lookup, ids: Sequence[str], claim: Claim | None, on_ruling: OnRuling | None
    ) -> Found:
        found = await self._store.begin(lookup.scope, ids, claim, SMALL_ANSWER_BYTES if lookup.memory else None)
        if on_ruling and found.admission:
            on_ruling(found.admission)
        while lookup.memory and found.withheld:
            await lookup.memory.hold("reply", _FETCHED_COPIES * found.withheld)
            found = await self._store.begin(lookup.scope, ids, None, found.withheld)
        return found

    async def _open_all(self, lookup: Lookup, ids: Sequence[str], values: Sequence[bytes | None]) -> None:
        def open_all() -> None:
            for index, sealed in enumerate(values):
                if sealed is not None:
                    self._open(lookup, index, ids[index], sealed)

        open_all() if _are_small(values) else await lookup.scope.offloader.in_thread(open_all)

    def _open(self, lookup: Lookup, index: int, entry_id: str, sealed: bytes) -> None:
        entry = unseal(lookup.scope.sealing_key(lookup.generation, entry_id), sealed)
        if entry is None:
            lookup.reason = Reason.BROKEN_SEAL
        # The store's word on expiry is not trusted: someone may have put an old entry back.
        elif (age := self.age_of(entry)) < lookup.scope.policy.ttl_seconds:
            if age < lookup.control.max_age:
                lookup.entries[index] = entry
            else:
                lookup.outcome = Outcome.REQUEST


def _why_missed(lookup: Lookup, reachable: bool) -> Reason | None:
    if not reachable:
        return Reason.STORE_UNAVAILABLE
    if lookup.control.no_store:
        return Reason.NO_STORE
    return Reason.PARTIAL if lookup.entries else None


def _are_small(values: Sequence[bytes | None]) -> bool:
    return sum(map(len, filter(None, values))) <= SMALL_ANSWER_BYTES
