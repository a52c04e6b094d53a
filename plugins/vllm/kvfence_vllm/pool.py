"""Applies the ledger to vLLM's block pool.

vLLM's own free queue and hash table still decide which block is free and what it holds. This only reorders the queue,
and takes blocks out of the table, so a fault in the ledger can cost a hit, but cannot hand out a wrong block.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from kvfence_vllm.ledger import BlockLedger, Period

Result = TypeVar("Result")
LOGGER = "vllm.kvfence"


class PartitionedPool:
    def __init__(self, pool: Any, block_tokens: int) -> None:
        """Takes over five of the pool's methods. vLLM keeps block 0 as a placeholder."""
        self.ledger = BlockLedger(len(pool.blocks) - 1, block_tokens)
        self.fault: str | None = None
        self.asker: Period | None = None
        """The period of the request that is being given blocks."""
        self.withheld = 0
        """So many free blocks are hidden from that request."""
        self._pool = pool
        self._get_new_blocks, self._touch, self._free_blocks = pool.get_new_blocks, pool.touch, pool.free_blocks
        pool.get_new_blocks, pool.touch, pool.free_blocks = self.get_new_blocks, self.touch, self.free_blocks
        self._reset_prefix_cache = pool.reset_prefix_cache
        pool.get_num_free_blocks, pool.reset_prefix_cache = self.get_num_free_blocks, self.reset_prefix_cache

    def guarded(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Runs the plugin's own code. After one fault it runs none again, and vLLM goes on as it would alone."""
        if self.fault:
            return None
        try:
            return work(*args)
        except Exception as error:
            self.fault = f"it has stopped after a fault of its own ({type(error).__name__}); restart vLLM"
            logging.getLogger(LOGGER).exception("The kvfence plugin is off, since %s.", self.fault)
            return None

    def get_num_free_blocks(self) -> int:
        return max(int(self._pool.free_block_queue.num_free_blocks) - self.withheld, 0)

    def get_new_blocks(self, num_blocks: int) -> list[Any]:
        self.withheld = 0  # The request has been admitted by now.
        self.guarded(self._make_room, num_blocks)
        blocks: list[Any] = self._get_new_blocks(num_blocks)
        self.guarded(self.ledger.on_allocated, self.asker, [block.block_id for block in blocks])
        return blocks

    def touch(self, blocks: Sequence[Any]) -> None:
        self.guarded(self.ledger.on_hit, [block.block_id for block in blocks if block.ref_cnt == 0])
        self._touch(blocks)

    def free_blocks(self, ordered_blocks: Iterable[Any]) -> None:
        blocks = list(ordered_blocks)
        self._free_blocks(blocks)
        self.guarded(self._on_freed, blocks)

    def reset_prefix_cache(self) -> bool:
        was_reset: bool = self._reset_prefix_cache()
        if was_reset:
            self.guarded(self.ledger.on_reset)
        return was_reset

    def uncache(self, numbers: list[int]) -> None:
        self._pool.evict_blocks(set(numbers))
        self._move_to_front(numbers)

    def take_expired(self) -> list[int]:
        """Returns blocks to zero. vLLM itself must agree that each is unused and uncached."""
        blocks = [self._pool.blocks[number] for number in self.ledger.take_expired()]
        return [block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None]

    def _make_room(self, wanted: int) -> None:
        if self.asker is None:
            raise LookupError("Blocks were taken for no request.")
        blank = self._pool.free_block_queue.num_free_blocks - self.ledger.idle_blocks
        self._move_to_front(self.ledger.make_room(self.asker, wanted, blank))

    def _on_freed(self, blocks: list[Any]) -> None:
        cached: list[int] = []
        blank: list[int] = []
        for block in blocks:
            if block.ref_cnt == 0:
                (blank if block.block_hash is None else cached).append(block.block_id)
        if dropped := self.ledger.on_released(cached, blank):
            self.uncache(dropped)

    def _move_to_front(self, numbers: list[int]) -> None:
        queue, moved = self._pool.free_block_queue, []
        for block in map(self._pool.blocks.__getitem__, numbers):
            # Only a block that is in the free queue has a link to another.
            if block.prev_free_block is not None:
                queue.remove(block)
                moved.append(block)
        queue.prepend_n(moved)
