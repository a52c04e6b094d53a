"""Takes a scratch pool through a flood, an expiry and an erase. The real pool is touched only if that passes."""

import time
from typing import Any

from kvfence_vllm.adapter.scratch import ScratchEngine
from kvfence_vllm.guard import UnsupportedError
from kvfence_vllm.label import new_salt

_POOL_PROMPTS, _FLOODS, _HOUR = 8, 3, 3600
_QUIET, _BRIEF, _BUSY = (digit * 16 for digit in "123")


def self_test(core: Any) -> None:
    """Raises if the plugin does not work on this engine's kind of KV cache."""
    engine, now = ScratchEngine(core, _POOL_PROMPTS), int(time.time())
    ledger, quiet, brief = engine.pool.ledger, new_salt(_QUIET, now + 2 * _HOUR), new_salt(_BRIEF, now + _HOUR)
    first = new_salt(_BUSY, now + 2 * _HOUR)

    def require(holds: object, fault: str) -> None:
        if engine.pool.guard.obstacle or not holds:
            raise UnsupportedError(f"its self-test failed on this vLLM and model: {fault}")

    for salt in (quiet, brief, first):
        engine.start(salt)
        engine.finish_all()
    cached = engine.cached_tokens(quiet)
    require(cached and ledger.partitions[_QUIET].cached_tokens >= cached, "a prompt was not cached and counted")

    for _ in range(_FLOODS):
        started = (engine.start(new_salt(_BUSY, now + 2 * _HOUR)) for _ in range(engine.pool.blocks))
        require(not all(started), "a flood never filled the pool")
        engine.finish_all()
    require(not engine.cached_tokens(first), "a flood evicted nothing")
    require(engine.cached_tokens(quiet) == engine.cached_tokens(brief) == cached, "a flood evicted a quiet tenant")

    ledger.expire(now + _HOUR, ())
    require(engine.pool.take_expired(now + _HOUR) and not engine.cached_tokens(brief), "an expiry freed nothing")
    require(engine.cached_tokens(quiet) == cached, "an expiry freed another tenant's blocks")

    ledger.erase(_QUIET)
    require(engine.pool.take_expired(now + _HOUR) and not engine.cached_tokens(quiet), "an erase freed nothing")
    require(not any(one.running for one in ledger.partitions.values()), "blocks were freed unnoticed")
