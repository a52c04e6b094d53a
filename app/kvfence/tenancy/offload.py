"""Keeps long computations off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

INLINE_BYTES = 32 * 2**10
Result = TypeVar("Result")


class Offloader:
    """Runs one job at a time. Each tenant has its own, so none can fill the pool of threads."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """`size` is that of the work's input, in bytes."""
        if size <= INLINE_BYTES:
            return work()
        await self._turn.acquire()
        job = asyncio.get_running_loop().run_in_executor(None, work)
        # A thread cannot be cancelled, so the turn lasts until it ends, even if the client has gone.
        job.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(job)
