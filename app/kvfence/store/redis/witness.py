"""Stands in for the database's record of erases, where there is no database.

Redis can lose an erase when it loads a snapshot or fails over, and either gives it a new run id. A process that was
watching a tenant sees whether an erase has gone, and so can vouch for the tenant's keys in the new run. A process that
finds keys for which nobody has vouched starts the tenant cold.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis.exceptions import RedisError, ResponseError

from kvfence.auth.erasures import EVERYTHING, MAX_SKEW_MS
from kvfence.auth.scope import Scope
from kvfence.errors import StoreUnavailableError
from kvfence.store.contract import Clock, now_ms
from kvfence.store.redis.calls import RunScript, Script, key_of
from kvfence.store.redis.generations import GenerationTracker
from kvfence.store.redis.shard_router import ShardRouter
from kvfence.store.redis.topology import NodeAddress


def is_plausible(erased_at: int, clock: Clock) -> bool:
    """A forged time far ahead would void the tenant's entries for good."""
    return erased_at <= now_ms(clock) + MAX_SKEW_MS


class ServerRun(NamedTuple):
    id: bytes
    """It is empty if the server does not say."""
    began_empty: bool
    """Whether it is sure to have nothing from a disk or from a primary. Then no key needs vouching for."""

    @classmethod
    def of(cls, info: dict[str, Any]) -> "ServerRun":
        sources = ("rdb_last_load_keys_loaded", "aof_enabled", "total_net_repl_input_bytes")
        return cls(str(info.get("run_id", "")).encode(), all(info.get(name) == 0 for name in sources))

    def continues(self, vouched_in: bytes) -> bool:
        return vouched_in == self.id if vouched_in else self.began_empty


@dataclass(slots=True)
class _Observed:
    first_look: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_looked: bool = False
    latest: int = 0
    """The time of the latest erase that Redis has had."""
    latest_of_others: int = 0
    """The same, of those that this process did not send. It may not know whom they were for."""


class Witness:
    def __init__(self, run: RunScript, router: ShardRouter, generations: GenerationTracker, clock: Clock) -> None:
        self.script = Script.load("vouch")
        """The only script that may run for a tenant before `look_first`."""
        self._run = run
        self._router = router
        self._generations = generations
        self._clock = clock
        self._watches: dict[str, _Observed] = {}
        self._asking: dict[NodeAddress | None, asyncio.Task[ServerRun | None]] = {}

    def has_looked(self, scope: Scope) -> bool:
        return self._of(scope).has_looked

    async def look_first(self, scope: Scope, bypass_breaker: bool) -> None:
        """Starts the tenant cold, unless Redis has run throughout since a gateway vouched for its keys."""
        watch = self._of(scope)
        async with watch.first_look:
            if watch.has_looked:
                return
            vouched_in = await self._vouched_in(scope, bypass_breaker)
            run = await self._present_run(scope)
            if not run.continues(vouched_in):
                self._generations.advance(scope)
                await self._run(self.script, scope, run.id, bypass_breaker=bypass_breaker)
            watch.has_looked = True

    async def keep_vouching(self, scope: Scope, restore_erasures: Callable[[Scope], Awaitable[object]]) -> None:
        """Vouches for the tenant in a new run of Redis, once the erases that this process knows of are back."""
        vouched_in = await self._vouched_in(scope)
        run = await self._present_run(scope)
        if run.id and not run.continues(vouched_in) and not scope.erasures.under_way.locked():
            await self._vouched_in(scope)  # The first reading of the latest erase may have been of the former run.
            await restore_erasures(scope)
            await self._run(self.script, scope, run.id)

    def on_read(self, scope: Scope, latest: int) -> None:
        """If Redis has lost an erase that this process cannot put back, all that is older counts as erased."""
        watch = self._of(scope)
        if latest > watch.latest and is_plausible(latest, self._clock):
            watch.latest = watch.latest_of_others = latest
        elif latest < watch.latest_of_others:
            scope.erasures.note(EVERYTHING, watch.latest_of_others)

    def on_sent(self, scope: Scope, at: int) -> None:
        watch = self._of(scope)
        watch.latest = max(watch.latest, at)

    def forget(self, scope: Scope) -> None:
        self._watches.pop(scope.namespace, None)

    async def _vouched_in(self, scope: Scope, bypass_breaker: bool = False) -> bytes:
        """Returns the run in which the tenant's keys were last vouched for, and takes note of its latest erase."""
        _, (vouched_in, latest) = await self._run(self.script, scope, "", bypass_breaker=bypass_breaker)
        self.on_read(scope, latest)
        return bytes(vouched_in)

    async def _present_run(self, scope: Scope) -> ServerRun:
        """Concurrent callers share one INFO for each server."""
        address = self._router.routes.primary_of(key_of(scope))
        if address not in self._asking:
            self._asking[address] = asyncio.create_task(self._ask_for_run(address))
        if (run := await asyncio.shield(self._asking[address])) is None:
            raise StoreUnavailableError
        return run

    async def _ask_for_run(self, address: NodeAddress | None) -> ServerRun | None:
        try:
            async with asyncio.timeout(self._router.topology.timeout):
                return ServerRun.of(await self._router.client_at(address).info())
        except ResponseError:
            return ServerRun.of({})
        except (StoreUnavailableError, RedisError, OSError):
            return None
        finally:
            del self._asking[address]

    def _of(self, scope: Scope) -> _Observed:
        return self._watches.get(scope.namespace) or self._watches.setdefault(scope.namespace, _Observed())
