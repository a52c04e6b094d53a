"""Tunes the memory and the threads of a process that serves, once it has started."""

import asyncio
import ctypes
import gc
import sys

TRIM_SECONDS = 5
_ALLOCATIONS_PER_COLLECTION = 50_000
_SWITCH_SECONDS = 0.0005
# The numbers of glibc's options.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_BLOCK_BYTES = 4 * 2**20
_SPARE_BYTES = 32 * 2**20


def settle_heap() -> None:
    # What was built at the start lives to the end, and a request's objects go without the collector's help.
    # At Python's default pace the collector would walk both again and again under load.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # The loop asks for the interpreter again after each system call, and by default a busy thread keeps it for 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)


async def keep_trimming() -> None:
    """Gives free pages back to the system, since no budget would count them.

    It does so now and then, and not at each `free`: faulting the pages in again costs more than copying a body does.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # Only glibc has these calls.
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _SPARE_BYTES)
    libc.mallopt(_M_ARENA_MAX, 1)  # Only the main arena is trimmed in full.
    while True:
        libc.malloc_trim(0)
        await asyncio.sleep(TRIM_SECONDS)
