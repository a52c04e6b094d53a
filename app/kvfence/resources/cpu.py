"""Shares the CPU between tenants: short jobs take turns on the event loop, and long ones run in threads."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

INLINE_BYTES = 8 * 2**10
INLINE_JOBS_PER_PASS = 16
SLOW_JOB_SECONDS = 0.002
OFFLOAD_SECONDS = 1
"""After two small jobs within this time have turned out slow, the tenant's jobs run in a thread for as long."""
# A larger job counts as several, both in its tenant's turn and in how long it may take.
_BYTES_PER_JOB = 2**10
_MEMORY_PER_SCANNED_BYTE = 512

Result = TypeVar("Result")


def copying(memory_bytes: int) -> int:
    """Returns the size of a job that only parses, hashes or serialises a body that is reckoned at this much memory."""
    return memory_bytes // _MEMORY_PER_SCANNED_BYTE


class Offloader:
    """Runs one tenant's jobs. It uses one thread at a time, so no tenant can fill the pool."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        self._thread_lock = asyncio.Lock()
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._jobs_left = INLINE_JOBS_PER_PASS
        self._suspect_until = self._offload_until = 0.0

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs the job on the event loop or in a thread. `size` is the bytes that it has to scan."""
        if size > INLINE_BYTES:
            return await self.in_thread(work)
        jobs = size // _BYTES_PER_JOB or 1
        # The turn ends with the loop's pass, so other tenants get to run however many jobs this one has.
        if self._jobs_left == INLINE_JOBS_PER_PASS:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        if self._waiting or jobs > self._jobs_left:
            self._waiting.append((turn := asyncio.get_running_loop().create_future(), jobs))
            await turn
        else:
            self._jobs_left -= jobs
        if time.monotonic() < self._offload_until:
            return await self.in_thread(lambda: self._timed(work, jobs))
        return self._timed(work, jobs)

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        await self._thread_lock.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, work)
        # A thread cannot be cancelled, so the lock is held until the job ends, even if the client has gone.
        job.add_done_callback(lambda _: self._thread_lock.release())
        try:
            return await asyncio.shield(job)
        finally:
            del job  # The job's exception refers to this frame, and the cycle would keep a large body in memory.

    def _begin_turn(self) -> None:
        self._jobs_left = INLINE_JOBS_PER_PASS
        while self._waiting and self._waiting[0][1] <= self._jobs_left:
            turn, jobs = self._waiting.popleft()
            if not turn.done():
                self._jobs_left -= jobs
                turn.set_result(None)
        if self._jobs_left < INLINE_JOBS_PER_PASS:
            asyncio.get_running_loop().call_soon(self._begin_turn)

    def _timed(self, work: Callable[[], Result], jobs: int) -> Result:
        """Reading CPU time is a costly system call, so it is done only once a job has looked slow by the clock."""
        is_suspect = time.monotonic() < self._suspect_until
        clock = time.thread_time if is_suspect else time.monotonic
        began = clock()
        try:
            return work()
        finally:
            if clock() - began > jobs * SLOW_JOB_SECONDS:
                self._suspect_until = time.monotonic() + OFFLOAD_SECONDS
                if is_suspect:
                    self._offload_until = self._suspect_until
