"""Takes a scratch pool through a flood, an expiry and an erase. The real pool is touched only if that passes."""

import time
from functools import partial
from typing import Any

from kvfence_vllm.adapter.prefixes import PublicPrefixes
from kvfence_vllm.adapter.scratch import ScratchEngine
from kvfence_vllm.guard import UnsupportedError
from kvfence_vllm.label import new_salt
from kvfence_vllm.public import LEASE_SECONDS

_POOL_PROMPTS, _FLOODS, _HOUR = 8, 3, 3600
_MOST_CALLS = 8
_QUIET, _BRIEF, _BUSY = (digit * 16 for digit in "123")


def self_test(core: Any) -> None:
    """Raises if the plugin does not work on this engine's kind of KV cache."""
    engine, now = ScratchEngine(core, _POOL_PROMPTS), int(time.time())
    ledger, quiet, brief = engine.pool.ledger, new_salt(_QUIET, now + 2 * _HOUR), new_salt(_BRIEF, now + _HOUR)
    first = new_salt(_BUSY, now + 2 * _HOUR)
    require = partial(_require, engine)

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


def self_test_prefixes(core: Any) -> None:
    """Raises unless a prefix can be published, read by a tenant that may, and withdrawn."""
    engine, now = ScratchEngine(core, _POOL_PROMPTS), int(time.time())
    catalog = PublicPrefixes(engine, engine.pool, engine.pool.blocks, engine.pool.guard).catalog
    ticket, require = new_salt(_BRIEF, 0), partial(_require, engine)
    writer, reader = (f"{new_salt(tenant, now + _HOUR)}-p{'0' * 9}" for tenant in (_BUSY, _QUIET))

    for _ in range(_MOST_CALLS):
        if catalog.announce({"test": {"salt": ticket}}, now)["prefixes"]["test"]["wants_call"]:
            engine.start(ticket)
            engine.finish_all()
    require(engine.cached_tokens(reader), "a public prefix was not reused")
    require(not engine.cached_tokens(new_salt(_QUIET, now + _HOUR)), "a private request read a public prefix")

    catalog.announce({}, now + LEASE_SECONDS)
    require(engine.pool.free == engine.pool.blocks, "a withdrawn prefix kept its blocks")
    engine.start(writer)
    engine.finish_all()
    require(not engine.cached_tokens(reader), "a tenant's blocks became public")


def _require(engine: ScratchEngine, holds: object, fault: str) -> None:
    if engine.pool.guard.obstacle or not holds:
        raise UnsupportedError(f"its self-test failed on this vLLM and model: {fault}")
