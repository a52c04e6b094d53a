"""Applies the ledger to vLLM's block pool.

vLLM's own free queue and hash table still decide which block is free and what it holds. This only reorders the queue,
and takes blocks out of the table, so a fault in the ledger can cost a hit, but cannot hand out a wrong block.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from kvfence_vllm.guard import Guard, UnsupportedError
from kvfence_vllm.layout import Group, Layout, Place
from kvfence_vllm.ledger import BlockLedger

_OnBlocks = Callable[[list[Any]], None]


def layout_of(manager: Any, step_tokens: int) -> Layout:
    members, groups = manager.coordinator.single_type_managers, []
    if any(one.block_pool is not manager.block_pool for one in members):
        raise UnsupportedError("some layers have a block pool of their own", "Turn off HiSparse, or remove the plugin.")
    for one, config in zip(members, manager.kv_cache_config.kv_cache_groups, strict=True):
        described = config if hasattr(config, "prefix_cacheable") else config.kv_cache_spec
        groups.append(Group(one.block_size, one.get_num_skipped_tokens, described.prefix_cacheable))
    return Layout(groups, step_tokens)


class HashTable:
    def __init__(self, pool: Any, layout: Layout) -> None:
        from vllm.v1.core.kv_cache_utils import get_group_id

        self._pool, self._layout, self._group_of = pool, layout, get_group_id
        self._counts_whole_blocks = len(layout.groups) == 1 and layout.block_tokens == pool.hash_block_size

    def places_of(self, blocks: Iterable[int]) -> list[Place]:
        """A connector can take an idle block out of the table, which then stands nowhere."""
        found = map(self._pool.blocks.__getitem__, blocks)
        if self._counts_whole_blocks:
            return [(one.block_hash_num_tokens or 0, 0) for one in found]
        return [
            (one.block_hash_num_tokens, self._group_of(one.block_hash)) if one.block_hash else (0, 0) for one in found
        ]

    def tokens_of(self, blocks: list[int]) -> dict[int, int]:
        size, counted = self._layout.block_tokens, self._layout.counted
        if self._counts_whole_blocks:
            return dict.fromkeys(blocks, size)
        places = zip(blocks, self.places_of(blocks), strict=True)
        return {block: (end - 1) % size + 1 if group == counted else 0 for block, (end, group) in places}

    def uncache(self, blocks: list[int]) -> None:
        self._pool.evict_blocks(set(blocks))


class PartitionedPool:
    def __init__(self, pool: Any, layout: Layout, guard: Guard) -> None:
        """Takes over methods of a pool that nobody has used yet. vLLM keeps block 0 as a placeholder."""
        self.layout, self.guard, self.blocks = layout, guard, len(pool.blocks) - 1
        self.ledger = BlockLedger(self.blocks, layout, HashTable(pool, layout))
        self.asker: Any = None
        """The request that is being scheduled."""
        self.withheld = 0
        """So many free blocks are hidden from it."""
        self._pool, self._blocks, self._queue = pool, pool.blocks, pool.free_block_queue
        self._pins: Counter[int] = Counter()
        self._get_new_blocks, self._touch, self._reset = pool.get_new_blocks, pool.touch, pool.reset_prefix_cache
        self._prepend, append = self._queue.prepend_n, self._queue.append_n
        pool.get_num_free_blocks, pool.get_new_blocks = self.get_num_free_blocks, self.get_new_blocks
        pool.touch, pool.reset_prefix_cache = self.touch, self.reset_prefix_cache
        # Whichever way a block is freed, it ends up at one end of the queue.
        self._queue.prepend_n = self._releasing(self._prepend, self._on_prepended)
        self._queue.append_n = self._releasing(append, self._on_cached_released)

    @property
    def free(self) -> int:
        return int(self._queue.num_free_blocks)

    def get_num_free_blocks(self) -> int:
        free: int = self._queue.num_free_blocks - self.withheld
        return free if free > 0 else 0

    def get_new_blocks(self, num_blocks: int) -> Any:
        withheld, self.withheld = self.withheld, 0  # The request has been admitted by now.
        self.guard.run(self._put_first, num_blocks)
        blocks = self._get_new_blocks(num_blocks)
        self.withheld = withheld
        return blocks

    def touch(self, blocks: Sequence[Any]) -> None:
        if blocks:
            self.guard.run(self._on_hit, blocks)
        self._touch(blocks)

    def reset_prefix_cache(self, *args: Any, **options: Any) -> Any:
        if was_reset := self._reset(*args, **options):
            self.guard.run(self.ledger.on_reset)
        return was_reset

    def pin(self, blocks: Collection[int]) -> None:
        """Holds running blocks as a request would, until `unpin`. Prefixes with a common opening pin the same ones."""
        if new := [block for block in blocks if not self._pins[block]]:
            self._touch([self._blocks[block] for block in new])
            self.guard.run(self.ledger.on_pinned, new)
        self._pins.update(blocks)

    def unpin(self, blocks: Collection[int]) -> None:
        """They leave the hash table at once, even while requests are still reading them."""
        self._pins.subtract(blocks)
        gone = [block for block in blocks if not self._pins[block]]
        self.ledger.shares.resize(len(gone))
        self._pool.evict_blocks(set(gone))
        self._pool.free_blocks([self._blocks[block] for block in gone])

    def take_expired(self, released_by: float) -> list[int]:
        """Returns blocks to zero. vLLM itself must agree that each is unused and uncached."""
        blocks = map(self._blocks.__getitem__, self.ledger.take_expired(released_by))
        return [block.block_id for block in blocks if block.prev_free_block and block.block_hash is None]

    def _put_first(self, wanted: int) -> None:
        if self.asker is None:
            raise UnsupportedError("this vLLM takes blocks for no request")
        remove, moved = self._queue.remove, []
        try:
            for block in map(self._blocks.__getitem__, self.ledger.allocate(self.asker.kvfence_prefix, wanted)):
                remove(block)  # It raises for a block that is not free.
                moved.append(block)
        finally:
            self._prepend(moved)

    def _on_hit(self, blocks: Sequence[Any]) -> None:
        # Only a block that is in the free queue has a link to another. One may be listed twice.
        free = dict.fromkeys([block.block_id for block in blocks if block.prev_free_block])
        self.ledger.on_hit(self.asker and self.asker.kvfence_prefix, list(free))

    def _on_prepended(self, blocks: list[Any]) -> None:
        """vLLM puts only uncached blocks there. A connector also puts cached ones, which may have been free already."""
        self.ledger.on_released([block.block_id for block in blocks if not block.block_hash], is_cached=False)
        if cached := [block for block in blocks if block.block_hash and not self.ledger.is_free(block.block_id)]:
            self._on_cached_released(cached)

    def _on_cached_released(self, blocks: list[Any]) -> None:
        self.ledger.on_released([block.block_id for block in blocks], is_cached=True)
        self.withheld += len(blocks) if self.asker else 0  # An upper bound, until the next exact count.

    def _releasing(self, enqueue: _OnBlocks, record: _OnBlocks) -> _OnBlocks:
        def release(blocks: list[Any]) -> None:
            if blocks:
                enqueue(blocks)
                self.guard.run(record, blocks)

        return release
