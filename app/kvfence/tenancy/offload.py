"""Keeps long computations off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

INLINE_BYTES = 8 * 2**10
Result = TypeVar("Result")


class Offloader:
    """Runs one job at a time. Each tenant has its own, so none can fill the pool of threads."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        self._turn = asyncio.Lock()

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """`size` is that of the work's input, in bytes."""
        return work() if size <= INLINE_BYTES else await self.in_thread(work)

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        await self._turn.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A thread cannot be cancelled, so the turn lasts until it ends, even if the client has gone.
        job.add_done_callback(lambda _: self._turn.release())
        try:
            return await asyncio.shield(job)
        finally:
            del job  # Its exception leads back to this frame, and the cycle would keep a large body in memory.
