"""Makes vLLM's scheduler hold back the tenant that floods the pool, and not its neighbours.

A tenant floods while it runs several requests that together use more than its share. A lone request is never
a flood, since one that is larger than its share could otherwise never run.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from kvfence_vllm.label import label_of
from kvfence_vllm.ledger import Partition
from kvfence_vllm.pool import PartitionedPool


class FairScheduling:
    def __init__(self, scheduler: Any, pool: PartitionedPool) -> None:
        self._scheduler, self._pool = scheduler, pool
        manager = scheduler.kv_cache_manager
        self._add_request, self._schedule = scheduler.add_request, scheduler.schedule
        self._allocate_slots = manager.allocate_slots
        scheduler.add_request, scheduler.schedule = self.add_request, self.schedule
        manager.allocate_slots = self.allocate_slots

    def add_request(self, request: Any) -> None:
        label = label_of(request.cache_salt)
        request.kvfence_period = self._pool.guarded(self._pool.ledger.period_of, label, time.time())
        self._add_request(request)

    def schedule(self, *args: Any, **options: Any) -> Any:
        self._pool.guarded(self._put_heaviest_last)
        return self._schedule(*args, **options)

    def allocate_slots(self, request: Any, *args: Any, **options: Any) -> Any:
        """Returns None if there is no room. The scheduler then preempts a request, or stops admitting for this step."""
        found = options.get("new_computed_blocks")
        hits = found.blocks[0] if found else ()
        allocate = functools.partial(self._allocate_slots, request, *args, **options)
        blocks = self._attempt(allocate, self._withheld_at_first, request, hits)
        return self._attempt(allocate, self._withheld_at_last, request, hits) if blocks is None else blocks

    def _attempt(self, allocate: Callable[[], Any], withheld: Callable[..., int], *args: Any) -> Any:
        pool = self._pool
        pool.withheld = pool.guarded(withheld, *args) or 0
        try:
            return allocate()
        finally:
            pool.asker, pool.withheld = None, 0

    def _withheld_at_first(self, request: Any, hits: Sequence[Any]) -> int:
        self._pool.asker = period = request.kvfence_period
        return self._pool.ledger.withheld_from(period, self._wanted(request, hits), _count_idle(hits))

    def _withheld_at_last(self, request: Any, hits: Sequence[Any]) -> int:
        """Shares are kept from a flood, and from a request that floods can make room for. Other work may use them."""
        withheld, partition = self._withheld_at_first(request, hits), _partition_of(request)
        others = Counter(_partition_of(one) for one in self._scheduler.running if one is not request)
        if not others:
            return 0  # No wait would free a block.
        wanted = self._wanted(request, hits)
        floods = {one for one, count in others.items() if count > 1 and one.running > one.share}
        room_after_floods = self._pool.get_num_free_blocks() - withheld + sum(one.running for one in floods)
        would_flood = others[partition] and partition.running + wanted > partition.share
        if would_flood or (floods and wanted <= room_after_floods):
            self._let_others_pass(request, floods)
            return withheld
        return self._pool.ledger.reserves_withheld_from(partition, _count_idle(hits))

    def _wanted(self, request: Any, hits: Sequence[Any]) -> int:
        """Returns how many more blocks will be running once the request has all that its tokens need."""
        blocks_for = self._pool.ledger.blocks_for
        held = blocks_for(request.num_computed_tokens) + len(hits) - _count_idle(hits)
        return max(blocks_for(request.num_tokens) - held, 1)

    def _let_others_pass(self, request: Any, floods: set[Partition]) -> None:
        """vLLM admits only from the head of its queue. Floods stay behind, so that their blocks come free."""
        waiting, partition = self._scheduler.waiting, _partition_of(request)
        if waiting and waiting[0] is request:
            ordered = sorted(waiting, key=lambda one: (_partition_of(one) in floods, _partition_of(one) is partition))
            waiting.clear()
            waiting.extend(ordered)

    def _put_heaviest_last(self) -> None:
        """vLLM preempts from the end of its list. The order is left alone while every request has room to grow."""
        running, ledger = self._scheduler.running, self._pool.ledger
        most_wanted = len(running) + ledger.blocks_for(self._scheduler.max_num_scheduled_tokens)
        if self._pool.get_num_free_blocks() - ledger.withheld >= most_wanted:
            return
        counts = Counter(map(_partition_of, running))
        # A tenant's only request is spared, or a long one might never finish.
        loads = {one: one.running / one.weight if count > 1 else 0 for one, count in counts.items()}
        running.sort(key=lambda request: loads[_partition_of(request)])


def _partition_of(request: Any) -> Partition:
    partition: Partition = request.kvfence_period.partition
    return partition


def _count_idle(blocks: Sequence[Any]) -> int:
    return sum(block.ref_cnt == 0 for block in blocks) if blocks else 0
