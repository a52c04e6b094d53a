"""Opens and seals the entries of a lookup. The pipeline makes the store's two calls, since limits share them."""

from collections.abc import Sequence

from kvfence.cache.lookup import Lookup
from kvfence.cache.seal import Entry, seal, unseal
from kvfence.resources.cpu import INLINE_BYTES
from kvfence.store.contract import Clock, ReadResult, Store, VectorRecord

SMALL_ANSWER_BYTES = 16 * 2**10
"""Up to this size, answers are fetched with no memory reserved."""
_SEALS_PER_SCAN = 16
"""Encrypting a byte is at least this many times quicker than scanning one."""
_WORK_PER_ENTRY = 256
_FETCHED_COPIES = 3


def bytes_to_fetch(lookup: Lookup) -> int | None:
    return SMALL_ANSWER_BYTES if lookup.memory else None


class ResponseCache:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def open(self, lookup: Lookup, read: ReadResult) -> None:
        """Takes what the store has returned for `lookup.ids_to_read`."""
        lookup.on_read(*await self._opened(lookup, lookup.ids_to_read, read), self._clock())

    async def open_similar(self, lookup: Lookup, entry_id: str) -> None:
        """Answers a request from the entry of another that means the same, if that entry still stands."""
        read = await self._store.begin(lookup.scope, [entry_id], None, bytes_to_fetch(lookup))
        lookup.on_semantic_read(*await self._opened(lookup, [entry_id], read), self._clock())

    async def seal(
        self, lookup: Lookup, payloads: Sequence[bytes], request_id: str
    ) -> tuple[dict[str, bytes], VectorRecord | None]:
        """Takes the answers to the missing units, and returns what the store is to write."""
        scope, now, ids = lookup.scope, self._clock(), [lookup.ids[index] for index in lookup.missing]

        def seal_all() -> dict[str, bytes]:
            return {
                entry_id: seal(
                    scope.sealing_key(lookup.generation, entry_id), Entry(payload, now, request_id, scope.users)
                )
                for entry_id, payload in zip(ids, payloads, strict=True)
            }

        sealed = seal_all() if _work_of(payloads) <= INLINE_BYTES else await scope.cpu.in_thread(seal_all)
        return sealed, lookup.make_vector_record(now) if lookup.make_vector_record else None

    async def _opened(
        self, lookup: Lookup, ids: Sequence[str], read: ReadResult
    ) -> tuple[ReadResult, dict[int, Entry | None]]:
        while lookup.memory and read.withheld:
            await lookup.memory.hold("reply", _FETCHED_COPIES * read.withheld)
            read = await self._store.begin(lookup.scope, ids, None, read.withheld)

        def open_all() -> dict[int, Entry | None]:
            return {
                index: unseal(lookup.scope.sealing_key(read.generation, ids[index]), sealed)
                for index, sealed in enumerate(read.values)
                if sealed is not None
            }

        is_small = _work_of(read.values) <= INLINE_BYTES
        return read, open_all() if is_small else await lookup.scope.cpu.in_thread(open_all)


def _work_of(values: Sequence[bytes | None]) -> int:
    return sum(map(len, filter(None, values))) // _SEALS_PER_SCAN + _WORK_PER_ENTRY * len(values)
