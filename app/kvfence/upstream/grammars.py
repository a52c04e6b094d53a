"""Hides whether an engine had already compiled a grammar, which it keeps for all callers alike.

When a scope first uses a grammar, a one-token call compiles it, and that step is padded to a fixed time. The real call
then always finds the grammar compiled, whether or not anyone else has sent it.
"""

import asyncio
import secrets
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable

from kvfence.errors import UpstreamError

MIN_HOLD_SECONDS, MAX_HOLD_SECONDS = 1.5, 10
REMEMBERED_PER_TENANT = 64
"""Kept small, so that a tenant cannot evict a grammar from the engine's cache while the gateway thinks it is warm."""
REMEMBERED_SECONDS = 600
_HOLD_PER_CANARY = 8


def hold_seconds(canary_seconds: float) -> float:
    return min(max(MIN_HOLD_SECONDS, _HOLD_PER_CANARY * canary_seconds), MAX_HOLD_SECONDS)


class WarmGrammars:
    """The grammars that each tenant has recently used on one replica, as digests under its salt."""

    def __init__(self) -> None:
        self._last_used: defaultdict[str, OrderedDict[bytes, float]] = defaultdict(OrderedDict)

    def clear(self) -> None:
        self._last_used.clear()

    async def warm(self, tenant: str, digest: bytes, compile_it: Callable[[], Awaitable[object]], hold: float) -> None:
        used = self._last_used[tenant]
        if time.monotonic() - used.get(digest, -float("inf")) > REMEMBERED_SECONDS:
            await _compile_padded(compile_it, hold)
        used[digest] = time.monotonic()
        used.move_to_end(digest)
        if len(used) > REMEMBERED_PER_TENANT:
            used.popitem(last=False)


async def _compile_padded(compile_it: Callable[[], Awaitable[object]], hold: float) -> None:
    began, failure = time.monotonic(), None
    try:
        await compile_it()
    except UpstreamError as error:
        if error.is_outage:
            raise
        # An engine may fail to parse a call that was cut off after one token, but it has compiled the grammar by then.
        failure = None if error.code == "upstream_failed" else error
    elapsed, draws = time.monotonic() - began, secrets.SystemRandom()
    # The threshold for being late is random, or an attacker could pad a grammar to just short of it.
    is_late = elapsed > draws.uniform(hold / 2, hold)
    await asyncio.sleep(draws.uniform(hold, 3 * hold) if is_late else hold - elapsed)
    if failure:
        raise failure
