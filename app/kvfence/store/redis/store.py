"""The store contract on Redis. Each script does a bounded amount of work, and says whether more is left."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from structlog.typing import FilteringBoundLogger

from kvfence.errors import StoreUnavailableError
from kvfence.store.contract import Clock, Found, Holdings, Note, Page, Written
from kvfence.store.redis.client import client_for
from kvfence.store.redis.link import Argument, Link
from kvfence.store.redis.scripts import Script
from kvfence.store.terms import new_generation, now_ms, ttl_ms
from kvfence.tenancy.scope import Scope

IDS_PER_CALL = 128
WRITE_SECONDS = 10
UPKEEP_SECONDS = 60


class RedisStore:
    def __init__(self, url: str, log: FilteringBoundLogger, clock: Clock = time.time) -> None:
        self._link = Link(client_for(url), log)
        self._clock = clock
        self._last_seen: defaultdict[str, bytes] = defaultdict(new_generation)
        self._begin, self._finish, self._tidy, self._erase = map(Script.load, ("begin", "finish", "tidy", "erase"))
        self._notes = Script.load("notes")

    async def begin(self, scope: Scope, ids: Sequence[str]) -> Found:
        try:
            generation, values = await self._run(self._begin, scope, *ids[:IDS_PER_CALL])
            for start in range(IDS_PER_CALL, len(ids), IDS_PER_CALL):
                latest, more = await self._run(self._begin, scope, *ids[start : start + IDS_PER_CALL])
                if latest != generation:
                    return Found(latest, [None] * len(ids))
                values += more
        except StoreUnavailableError:
            return Found(self._last_seen[scope.namespace], [None] * len(ids), reachable=False)
        return Found(generation, values)

    async def finish(
        self, scope: Scope, generation: bytes, entries: Mapping[str, bytes], note: Note | None = None
    ) -> Written:
        head = (generation.hex(), note.feed, note.value) if note else (generation.hex(), "", "")
        pending: list[tuple[Argument, Argument]] = list(entries.items())
        stored = evicted = 0
        with suppress(StoreUnavailableError):
            for _ in _rounds(WRITE_SECONDS):
                pairs = chain.from_iterable(pending[:IDS_PER_CALL])
                latest, (handled, wrote, displaced) = await self._run(self._finish, scope, *head, *pairs)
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
        successor = [new_generation().hex()]
        deleted = Holdings()
        for _ in _rounds(UPKEEP_SECONDS):
            _, (done, entries, size) = await self._run(self._erase, scope, *successor)
            deleted = Holdings(deleted.entries + entries, deleted.bytes + size)
            if done:
                return deleted
            successor = []
        raise StoreUnavailableError

    async def close(self) -> None:
        await self._link.close()

    async def _run(self, script: Script, scope: Scope, *arguments: Argument) -> tuple[bytes, list[Any]]:
        """Returns the tenant's generation, and the script's own reply."""
        policy, namespace = scope.policy, scope.namespace
        terms = (ttl_ms(policy), policy.eviction, policy.max_entries, int(policy.max_bytes))
        common = (self._last_seen[namespace].hex(), now_ms(self._clock), *terms)
        stored, reply = await self._link.run(script, f"kvf:1:{{{namespace}}}:generation", (*common, *arguments))
        generation = self._last_seen[namespace] = bytes.fromhex(stored.decode())
        return generation, reply


def _rounds(seconds: float) -> Iterator[None]:
    """Other writers can keep adding work, so no loop waits for the end of it without a deadline."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
