"""Shares the CPU between tenants: short jobs take turns on the event loop, and long ones run in threads."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

INLINE_BYTES = 8 * 2**10
INLINE_JOBS_PER_PASS = 16
SLOW_JOB_SECONDS = 0.002
OFFLOAD_SECONDS = 1
"""After a small job has turned out slow, all of the tenant's jobs run in a thread for this long."""

Result = TypeVar("Result")


class Offloader:
    """Runs one tenant's jobs. It uses one thread at a time, so no tenant can fill the pool."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        self._thread_lock = asyncio.Lock()
        self._inline_slots = asyncio.Semaphore(INLINE_JOBS_PER_PASS)
        self._slots_taken = 0
        self._offload_until = 0.0

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs the job on the event loop or in a thread. `size` is the size of its input, in bytes."""
        if size > INLINE_BYTES:
            return await self.in_thread(work)
        # The slot is freed in the loop's next pass, so other tenants get to run however many jobs this one has.
        await self._inline_slots.acquire()
        if not self._slots_taken:
            asyncio.get_running_loop().call_soon(self._free_slots)
        self._slots_taken += 1
        if time.monotonic() < self._offload_until:
            return await self.in_thread(lambda: self._timed(work))
        return self._timed(work)

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        await self._thread_lock.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A thread cannot be cancelled, so the lock is held until the job ends, even if the client has gone.
        job.add_done_callback(lambda _: self._thread_lock.release())
        try:
            return await asyncio.shield(job)
        finally:
            del job  # The job's exception refers to this frame, and the cycle would keep a large body in memory.

    def _free_slots(self) -> None:
        for _ in range(self._slots_taken):
            self._inline_slots.release()
        self._slots_taken = 0

    def _timed(self, work: Callable[[], Result]) -> Result:
        began = time.thread_time()
        try:
            return work()
        finally:
            if time.thread_time() - began > SLOW_JOB_SECONDS:
                self._offload_until = time.monotonic() + OFFLOAD_SECONDS
