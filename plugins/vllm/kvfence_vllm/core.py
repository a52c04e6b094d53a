"""The plugin's part in one engine core: it expires and erases blocks, and reports on them."""

import logging
import time
from collections.abc import Callable
from typing import Any

from kvfence_vllm.adapter import engine
from kvfence_vllm.adapter.grammars import GrammarCaches
from kvfence_vllm.adapter.prefixes import PublicPrefixes
from kvfence_vllm.adapter.worker import zero_blocks
from kvfence_vllm.guard import LOGGER, Guard
from kvfence_vllm.label import SaltWatch
from kvfence_vllm.selftest import self_test, self_test_prefixes

SWEEP_SECONDS = 1
OFFLOAD_SECONDS = 2
"""A connector may still be copying a block that has just been freed, and must not be made to store zeros."""


class CorePlugin:
    """Every method runs on the core's own thread, between two steps."""

    def __init__(self, core: Any) -> None:
        self._core, self._salts, self._can_zero = core, SaltWatch(), True
        self._generates, self._connectors = engine.generates(core), engine.connectors_of(core)
        self._guard = Guard("the KV cache")
        self._fences = {name: Guard(name) for name in ("grammars", "unsalted requests", "suffix decoding's drafts")}
        grammars, unsalted, suffixes = self._fences.values()
        self._grammars = grammars.set_up(lambda: GrammarCaches(core.structured_output_manager, grammars))
        unsalted.set_up(engine.salt_unsalted_requests, core, self._salts, unsalted)
        suffixes.set_up(engine.require_no_shared_suffixes, core)
        self._guard.set_up(self._partition_pool)
        self._public_guard = Guard("public prefixes")
        if not self._guard.obstacle:
            self._public_guard.set_up(self._share_prefixes)

    def sweep_regularly(self) -> None:
        self._guard.set_up(engine.call_regularly, self._core, SWEEP_SECONDS, self.sweep)

    def status(self) -> dict[str, Any]:
        figures, unsalted_at = self._guard.run(self._figures) or {}, self._salts.unsalted_at
        return {
            **self._state(),
            **figures,
            "public": self._public(lambda: self._catalog.status()),
            "generates": self._generates,
            "unfenced": {name: one.obstacle.remedy for name, one in self._fences.items() if one.obstacle},
            "unsalted_requests": self._salts.unsalted_requests,
            "unsalted_seconds_ago": unsalted_at and time.time() - unsalted_at,
        }

    def erase(self, partition: str) -> dict[str, Any]:
        if self._grammars:
            self._grammars.drop(lambda label: label.partition == partition)
        return (self._guard.run(self._erase, partition) or {"erased": False}) | self._state()

    def announce(self, wanted: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return self._public(lambda: self._catalog.announce(wanted, time.time()))

    def reuse(self, call_ids: list[str]) -> dict[str, Any]:
        return {} if self._guard.obstacle else self._public_guard.run(lambda: self._catalog.take_reuse(call_ids)) or {}

    def sweep(self) -> None:
        now = time.time()
        if self._grammars:
            self._grammars.drop(lambda label: label.expires <= now)
        self._guard.run(self._expire, now)

    def _partition_pool(self) -> None:
        engine.require_prefix_cache(self._core)
        self_test(self._core)
        self._pool, self._scheduling = engine.partition_pool(self._core, self._guard)
        tokens = self._pool.layout.tokens_in(self._pool.blocks)
        logging.getLogger(LOGGER).info("The kvfence plugin shares out a KV cache of %d tokens.", tokens)

    def _share_prefixes(self) -> None:
        self_test_prefixes(self._core)
        room = engine.public_room(self._core)
        self._catalog = PublicPrefixes(self._core, self._pool, room, self._public_guard).catalog

    def _public(self, describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        figures = None if self._guard.obstacle else self._public_guard.run(describe)
        reason, remedy = self._guard.obstacle or self._public_guard.obstacle or (None, None)
        state = {"active": reason is None, "reason": reason, "remedy": remedy}
        return state | (figures or {"room_tokens": 0, "prefixes": {}})

    def _state(self) -> dict[str, Any]:
        reason, remedy = self._guard.obstacle or (None, None)
        return {"active": reason is None, "reason": reason, "remedy": remedy, "connectors": self._connectors}

    def _figures(self) -> dict[str, Any]:
        layout, running = self._pool.layout, self._running_tokens()
        self._pool.ledger.trim()
        return {
            "block_tokens": layout.block_tokens,
            "pool_tokens": layout.tokens_in(self._pool.blocks),
            "max_request_tokens": layout.tokens_in(layout.blocks_to_run(engine.longest_request(self._core))),
            "partition_cost": layout.partition_cost,
            "resident_tokens": {
                name: one.cached_tokens + running[name] for name, one in self._pool.ledger.partitions.items()
            },
        }

    def _running_tokens(self) -> dict[str, int]:
        """Tokens count a shared prefix once for each request, and blocks count windows and states, so both are high."""
        computed, partitions = self._scheduling.computed_tokens(), self._pool.ledger.partitions
        return {name: min(computed[one], self._pool.layout.tokens_in(one.running)) for name, one in partitions.items()}

    def _erase(self, partition: str) -> dict[str, Any]:
        freed = self._pool.ledger.erase(partition)
        self._zero_expired(time.time())
        running = self._running_tokens().get(partition, 0)
        return {"erased": True, "freed_tokens": freed, "running_tokens": running, "zeroed": self._may_zero()}

    def _expire(self, now: float) -> None:
        self._pool.ledger.trim()
        self._pool.ledger.expire(now, self._scheduling.partitions_in_use())
        self._zero_expired(now)

    def _zero_expired(self, now: float) -> None:
        if self._may_zero() and (blocks := self._pool.take_expired(now - OFFLOAD_SECONDS * bool(self._connectors))):
            self._can_zero = all(self._core.collective_rpc(zero_blocks, args=(blocks,)))

    def _may_zero(self) -> bool:
        """A sleeping engine may have given the cache's memory back."""
        return self._can_zero and not self._core.is_sleeping()
