"""A cache of work that vLLM does before the prefill, and shares between all salts."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable

_MAX_ENTRIES = 4096

Sleep = Callable[[float], Awaitable[None]]


class UnsaltedCache:
    def __init__(self, sleep: Sleep) -> None:
        self._sleep = sleep
        self._entries: OrderedDict[bytes, None] = OrderedDict()

    async def load(self, keys: Iterable[bytes], seconds_per_miss: float) -> None:
        for key in keys:
            digest = hashlib.sha256(key).digest()
            if seconds_per_miss and digest not in self._entries:
                await self._sleep(seconds_per_miss)
            self._entries[digest] = None
            self._entries.move_to_end(digest)
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem(last=False)
