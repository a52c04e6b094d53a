"""The plugin's part in one engine core: it expires and erases blocks, and reports on them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from kvfence_vllm.grammars import GrammarCaches
from kvfence_vllm.pool import LOGGER, PartitionedPool
from kvfence_vllm.scheduling import FairScheduling
from kvfence_vllm.support import why_unknown_engine
from kvfence_vllm.worker import end_shared_suffix_tree, zero_blocks

SWEEP_SECONDS = 1


class CorePlugin:
    """Every method runs on the core's own thread, between two steps."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._pool: PartitionedPool | None = None
        self._block_tokens = self._pool_tokens = 0
        self._can_zero = True
        self._grammars = GrammarCaches(core.structured_output_manager)
        speculation = core.vllm_config.speculative_config
        if speculation and speculation.method == "suffix":
            core.collective_rpc(end_shared_suffix_tree)
        self._why_unknown = why_unknown_engine(core.scheduler)
        if self._why_unknown:
            logging.getLogger(LOGGER).warning("The kvfence plugin leaves the KV cache alone: %s.", self._why_unknown)
        else:
            self._partition_pool(core.scheduler)

    def _partition_pool(self, scheduler: Any) -> None:
        blocks = scheduler.kv_cache_manager.block_pool
        self._block_tokens = blocks.hash_block_size
        self._pool_tokens = (len(blocks.blocks) - 1) * self._block_tokens
        self._pool = PartitionedPool(blocks, self._block_tokens)
        FairScheduling(scheduler, self._pool)
        logging.getLogger(LOGGER).info("The kvfence plugin shares out a KV cache of %d tokens.", self._pool_tokens)

    def status(self) -> dict[str, Any]:
        model, partitions = self._core.vllm_config.model_config, self._pool.ledger.partitions if self._pool else {}
        reason = self._pool.fault if self._pool else self._why_unknown
        return {
            "active": reason is None,
            "reason": reason,
            "generates": model.runner_type == "generate",
            "block_tokens": self._block_tokens,
            "pool_tokens": self._pool_tokens,
            "max_request_tokens": model.max_model_len,
            "resident_tokens": {name: one.held * self._block_tokens for name, one in partitions.items() if not reason},
        }

    def erase(self, partition: str) -> dict[str, Any]:
        self._grammars.drop(lambda label: label.partition == partition)
        pool = self._pool
        freed = pool.guarded(self._drop, pool, lambda: pool.ledger.erase(partition)) if pool else None
        status = self.status()
        return {
            "erased": freed is not None,
            "reason": status["reason"],
            "freed_tokens": (freed or 0) * self._block_tokens,
            "running_tokens": status["resident_tokens"].get(partition, 0),
            "zeroed": freed is not None and self._may_zero(),
        }

    def sweep(self) -> None:
        now, pool = time.time(), self._pool
        self._grammars.drop(lambda label: label.expires <= now)
        if pool:
            pool.guarded(self._drop, pool, lambda: pool.ledger.expire(now))

    def _drop(self, pool: PartitionedPool, choose: Callable[[], list[int]]) -> int:
        pool.uncache(dropped := choose())
        if self._may_zero() and (blocks := pool.take_expired()):
            self._can_zero = all(self._core.collective_rpc(zero_blocks, args=(blocks,)))
        return len(dropped)

    def _may_zero(self) -> bool:
        """A sleeping engine may have given the cache's memory back."""
        return self._can_zero and not self._core.is_sleeping()


def sweep_regularly(core: Any, plugin: CorePlugin, wakeup: object) -> None:
    """An idle core blocks on its input queue, so a thread wakes it through that."""
    handle = core._handle_client_request

    def handle_and_sweep(kind: object, request: object) -> None:
        handle(kind, request)
        if kind is wakeup:
            plugin.sweep()

    def keep_waking() -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            core.input_queue.put_nowait((wakeup, None))

    core._handle_client_request = handle_and_sweep
    threading.Thread(target=keep_waking, name="kvfence-sweep", daemon=True).start()
