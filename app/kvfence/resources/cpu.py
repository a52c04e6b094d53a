"""Shares the CPU between tenants: short jobs take turns on the event loop, and long ones run in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from time import perf_counter
from typing import TypeVar

INLINE_BYTES = 16 * 2**10
"""A job's size is the text that it has to scan. At worst, this much takes about 20 ms."""
TURN_SECONDS = 0.004
_MEMORY_PER_SCANNED_BYTE = 512

Result = TypeVar("Result")


def copying(memory_bytes: int) -> int:
    """Returns the size of a job that only hashes or serialises a body that is reckoned at this much memory."""
    return memory_bytes // _MEMORY_PER_SCANNED_BYTE


class CpuShare:
    """Runs one tenant's jobs: for one turn in each pass of the loop on average, and in one thread at a time."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        self._thread_lock = asyncio.Lock()
        self._owed_seconds = 0.0
        self._rest: asyncio.Event | None = None

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        if size > INLINE_BYTES:
            return await self.in_thread(work)
        while self._rest:
            await self._rest.wait()
        began = perf_counter()
        try:
            return work()
        finally:
            self._charge(perf_counter() - began)

    async def spend(self, seconds: float) -> None:
        """Waits for the tenant's turn, and charges it for work that cannot be timed here."""
        await self.run(0, partial(self._charge, seconds))

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        await self._thread_lock.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A thread cannot be cancelled, so the lock is held until the job ends, even if the client has gone.
        job.add_done_callback(lambda _: self._thread_lock.release())
        try:
            return await asyncio.shield(job)
        finally:
            del job  # The job's exception refers to this frame, and the cycle would keep a large body in memory.

    def _charge(self, seconds: float) -> None:
        self._owed_seconds += seconds
        if self._owed_seconds > TURN_SECONDS and not self._rest:
            self._rest = asyncio.Event()
            asyncio.get_running_loop().call_soon(self._sit_out, self._rest)

    def _sit_out(self, rest: asyncio.Event) -> None:
        """The tenant misses one pass of the loop for each turn that it has used."""
        self._owed_seconds -= TURN_SECONDS
        if self._owed_seconds > TURN_SECONDS:
            asyncio.get_running_loop().call_soon(self._sit_out, rest)
        else:
            self._rest = None
            rest.set()
