"""Makes vLLM's scheduler hold back the tenant that floods the pool, and not its neighbours."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from kvfence_vllm.adapter.pool import PartitionedPool
from kvfence_vllm.holdings import Partition
from kvfence_vllm.label import label_of
from kvfence_vllm.shares import Claim, Ruling

_QUEUES = ("waiting", "async_kv_waiting")
_partition_of: Callable[[Any], Partition] = attrgetter("kvfence_prefix.partition")


class FairScheduling:
    def __init__(self, scheduler: Any, pool: PartitionedPool) -> None:
        self._scheduler, self._pool, self._shares = scheduler, pool, pool.ledger.shares
        manager = scheduler.kv_cache_manager
        self._queues = [getattr(scheduler, name) for name in _QUEUES if hasattr(scheduler, name)]
        self._blocks_by_request = manager.coordinator.single_type_managers[pool.layout.counted].req_to_blocks
        self._step_blocks = pool.layout.blocks_to_run(scheduler.max_num_scheduled_tokens)
        self._held_back: tuple[Partition, frozenset[Partition]] | None = None
        """The tenant whose request was refused in this step, and the floods."""
        self._sorted_for: tuple[Partition, frozenset[Partition]] | None = None
        self._add_request, self._schedule = scheduler.add_request, scheduler.schedule
        self._allocate_slots = manager.allocate_slots
        scheduler.add_request, scheduler.schedule = self.add_request, self.schedule
        manager.allocate_slots = self.allocate_slots

    def add_request(self, request: Any, *args: Any, **options: Any) -> None:
        self._pool.guard.run(self._admit, request)
        self._add_request(request, *args, **options)

    def schedule(self, *args: Any, **options: Any) -> Any:
        pool = self._pool
        pool.withheld = pool.guard.run(self._begin_step) or 0
        try:
            return self._schedule(*args, **options)
        finally:
            pool.asker, pool.withheld = None, 0
            if self._held_back and self._held_back != self._sorted_for:
                pool.guard.run(self._let_others_pass, *self._held_back)

    def allocate_slots(self, request: Any, *args: Any, **options: Any) -> Any:
        """Returns None if there is no room. The scheduler then preempts a request, or stops admitting for this step.

        Most requests fit even with every share withheld, so only the others have their own claim weighed.
        """
        self._pool.asker = request
        blocks = self._allocate_slots(request, *args, **options)
        return self._try_again(request, args, options) if blocks is None else blocks

    def partitions_in_use(self) -> set[Partition]:
        return set(map(_partition_of, self._scheduler.requests.values()))

    def computed_tokens(self) -> Counter[Partition]:
        tokens: Counter[Partition] = Counter()
        for request in self._scheduler.requests.values():
            tokens[_partition_of(request)] += request.num_computed_tokens
        return tokens

    def _admit(self, request: Any) -> None:
        request.kvfence_prefix = self._pool.ledger.admit(label_of(request.cache_salt), time.time())
        if self._sorted_for and self._sorted_for[0] is not _partition_of(request):
            self._sorted_for = None

    def _begin_step(self) -> int:
        self._held_back = None
        self._pool.ledger.trim()
        withheld, running = self._shares.withheld(), self._scheduler.running
        if self._pool.free - withheld < len(running) * len(self._pool.layout.groups) + self._step_blocks:
            _put_heaviest_last(running)
        return withheld

    def _try_again(self, request: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        pool, tried = self._pool, self._pool.withheld
        ruling = pool.guard.run(self._rule_on, request, options) or Ruling(0)
        pool.withheld = ruling.withheld
        blocks = self._allocate_slots(request, *args, **options) if ruling.withheld < tried else None
        pool.withheld = pool.guard.run(self._shares.withheld) or 0
        if blocks is None and request.status.name == "RUNNING":
            self._sorted_for = None  # The request that is preempted for it goes to the head of the queue.
        elif blocks is None and ruling.floods is not None:
            self._held_back = _partition_of(request), ruling.floods
        return blocks

    def _rule_on(self, request: Any, options: dict[str, Any]) -> Ruling:
        scheduler = self._scheduler
        if request.num_computed_tokens and not scheduler.running:
            return Ruling(0)  # Requests that a connector has loaded cannot be preempted, so they must not all wait.
        holders = [name for name, blocks in self._blocks_by_request.items() if blocks and name != request.request_id]
        others = Counter(map(_partition_of, filter(None, map(scheduler.requests.get, holders))))
        # With no other request, no wait would free a block.
        return self._shares.rule_on(self._claim_of(request, options), others, self._pool.free) if others else Ruling(0)

    def _claim_of(self, request: Any, options: dict[str, Any]) -> Claim:
        found = options.get("new_computed_blocks")
        hits = sum(block.prev_free_block is not None for group in found.blocks for block in group) if found else 0
        computed = request.num_computed_tokens + options.get("num_new_computed_tokens", 0)
        new = self._pool.layout.blocks_to_run(request.num_tokens, computed)
        return Claim(_partition_of(request), max(new + hits, 1), hits)

    def _let_others_pass(self, refused: Partition, floods: frozenset[Partition]) -> None:
        """vLLM admits only from the head of its queue. Floods stay behind, so that their blocks come free."""

        def turn(request: Any) -> tuple[bool, bool]:
            return _partition_of(request) in floods, _partition_of(request) is refused

        queued = [sorted(queue, key=turn) for queue in self._queues]
        _arrive_in_order(sorted((request for requests in queued for request in requests), key=turn))
        for queue, requests in zip(self._queues, queued, strict=True):
            queue.remove_requests(requests)
            for request in requests:
                queue.add_request(request)
        self._sorted_for = refused, floods


def _put_heaviest_last(running: list[Any]) -> None:
    """vLLM preempts from the end of its list. A tenant's only request is spared, or a long one might never finish.

    With priorities it may preempt a request that it has just scheduled, whose new blocks then count as cached while
    they still hold another's text. In this order, the request that it picks has not been scheduled yet.
    """
    counts = Counter(map(_partition_of, running))
    loads = {one: one.running / one.weight if count > 1 else 0 for one, count in counts.items()}
    running.sort(key=lambda request: (request.priority, loads[_partition_of(request)]))
    _arrive_in_order(running)


def _arrive_in_order(requests: list[Any]) -> None:
    """Under priority scheduling, the time of arrival orders the requests of one priority. The core has no other use."""
    for request, arrival in zip(requests, sorted(request.arrival_time for request in requests), strict=True):
        request.arrival_time = arrival
