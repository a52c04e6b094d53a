"""Tunes the memory of a process that serves, once it has started."""

import ctypes
import gc

_ALLOCATIONS_PER_COLLECTION = 50_000


def settle_heap() -> None:
    # What was built at the start lives to the end, and a request's objects go without the collector's help.
    # At Python's default pace it would walk both again and again under load.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Compiling the signatures leaves some 30 MB free in glibc's heap. Other C libraries have no such call.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
