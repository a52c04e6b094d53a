"""The store while the secret is being rotated.

Entries, limits and erases stay where the previous secret puts them, so the gateways that have only that secret share
them. Limits and erases are also repeated where the new secret puts them, for the gateways that have only the new one.
"""

from collections.abc import Mapping, Sequence

from kvfence.auth.erasures import EVERYTHING
from kvfence.auth.scope import Scope
from kvfence.store.contract import (
    CacheSize,
    FeedPage,
    Origin,
    ReadResult,
    Store,
    StoreHealth,
    VectorRecord,
    WriteResult,
)
from kvfence.store.limits import Admission, Decision, LimitRequest, Settlement


class RotatingStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def health(self) -> StoreHealth:
        return self._store.health

    async def run(self) -> None:
        await self._store.run()

    async def begin(
        self, scope: Scope, ids: Sequence[str], request: LimitRequest | None = None, max_bytes: int | None = None
    ) -> ReadResult:
        read = await self._store.begin(scope, ids, request, max_bytes)
        first = read.admission
        if first and first.retry_seconds:
            return read
        repeated = _repeated(request, first) if request and first else None
        mirror = await self._store.begin(scope.successor, (), repeated)
        if read.reachable and mirror.last_erase > read.last_erase:
            await self._learn_of_erase(scope, mirror.last_erase)
        if not (request and first and mirror.admission and mirror.admission.retry_seconds):
            return read
        await self._store.finish(scope, b"", {}, None, _undoing(request, first))
        return read._replace(admission=mirror.admission)

    async def _learn_of_erase(self, scope: Scope, at: int) -> None:
        """An erase under the new secret alone does not say whom it was for, so it counts for the whole tenant."""
        # Another gateway may have erased in both places between the two reads.
        again = await self._store.begin(scope, ())
        if again.reachable and at > again.last_erase:
            scope.erasures.note(EVERYTHING, at)

    async def renew(self, scope: Scope, request: LimitRequest) -> None:
        await self._store.renew(scope, request)
        await self._store.renew(scope.successor, request)

    async def finish(
        self,
        scope: Scope,
        generation: bytes,
        entries: Mapping[str, bytes],
        vector: VectorRecord | None = None,
        settlement: Settlement | None = None,
        origin: Origin | None = None,
    ) -> WriteResult:
        if entries:
            await self.begin(scope, ())
        if settlement:
            await self._store.finish(scope.successor, b"", {}, None, settlement)
        return await self._store.finish(scope, generation, entries, vector, settlement, origin)

    async def vectors(self, scope: Scope, generation: bytes, feed: str, after: int) -> FeedPage:
        return await self._store.vectors(scope, generation, feed, after)

    async def tidy(self, scope: Scope) -> CacheSize:
        return await self._store.tidy(scope)

    async def erase(self, scope: Scope) -> CacheSize:
        return await self._store.erase(scope) + await self._store.erase(scope.successor)

    async def mark_erased(self, scope: Scope, target: str) -> None:
        await self.begin(scope, ())
        await self._store.mark_erased(scope, target)

    async def purge(self, scope: Scope, target: str) -> CacheSize:
        return await self._store.purge(scope, target)

    async def restore_erasures(self, scope: Scope) -> CacheSize:
        return await self._store.restore_erasures(scope) + await self._store.restore_erasures(scope.successor)

    async def replicate(self, scope: Scope) -> tuple[int, int]:
        """In a Cluster the two places may be on two shards. The one that lacks more replicas is reported."""
        counts = [await self._store.replicate(scope), await self._store.replicate(scope.successor)]
        return min(counts, key=lambda count: count[0] - count[1])

    async def add_counts(self, scope: Scope, amounts: Mapping[str, int]) -> dict[str, int]:
        return await self._store.add_counts(scope, amounts)

    async def notice(self, name: str, value: bytes = b"", seconds: float = 0, replace: bool = True) -> bytes | None:
        return await self._store.notice(name, value, seconds, replace)

    def forget(self, scope: Scope) -> None:
        self._store.forget(scope)
        self._store.forget(scope.successor)

    async def close(self) -> None:
        await self._store.close()


def _repeated(request: LimitRequest, first: Admission) -> LimitRequest:
    is_reserved = first.decision is Decision.RESERVED
    floors = [used.month for used in first.used]
    return request._replace(reserve="always" if is_reserved else "never", lease="", waits_for="", floors=floors)


def _undoing(request: LimitRequest, first: Admission) -> Settlement:
    tokens = -request.tokens if first.decision is Decision.RESERVED else 0
    refund_from = first.second * request.counts
    return Settlement(
        request.id, request.lease, tokens, first.second, refund_from, first.local, accounts=request.accounts
    )
