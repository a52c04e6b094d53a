"""Keeps long computations off the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from kvfence.tenancy.tenant import Tenant

INLINE_BYTES = 32 * 2**10
Result = TypeVar("Result")


class Offloader:
    """Each tenant has one thread at a time, so none can fill the pool."""

    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, tenant: Tenant, size: int, work: Callable[[], Result]) -> Result:
        if size <= INLINE_BYTES:
            return work()
        turn = self._turns[tenant.id]
        await turn.acquire()
        job = asyncio.get_running_loop().run_in_executor(None, work)
        # A thread cannot be cancelled, so the turn lasts until it ends, even if the client has gone.
        job.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(job)
