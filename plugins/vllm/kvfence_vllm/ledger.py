"""The eviction policy, over plain block numbers. It knows nothing of vLLM.

A block is running while a request uses it, idle while it is only cached, and otherwise blank.

- Blank blocks are used first. After those, an idle block comes from the tenant that holds most for its weight.
- A tenant's share is its weight's part of the pool. Idle blocks within a share are withheld from a flood, which waits
  instead. At most half of the pool is withheld, so that idle tenants cannot stall a busy one.
- A hard partition keeps its newest idle blocks up to its size, and those are withheld from everyone. Its share of the
  rest of the pool is only for running.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvfence_vllm.label import Label

_STALE_ENTRIES_PER_PARTITION = 4
_WEIGHT_DRIFT = 1 / 64


@dataclass(eq=False, slots=True)
class Partition:
    weight: int
    reserved: int = 0
    share: int = 0
    running: int = 0
    idle: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """The least recently used block is first."""
    withheld: int = 0
    periods: dict[float, "Period"] = field(default_factory=dict)
    """Those that are not over, by their expiry."""
    heap_entry: int = -1

    @property
    def held(self) -> int:
        return self.running + len(self.idle)


@dataclass(eq=False, slots=True)
class Period:
    """A tenant's requests and blocks that expire together."""

    label: Label
    partition: Partition
    is_over: bool = False
    blanks: set[int] = field(default_factory=set)
    """Blocks that are not cached, but still hold what these requests wrote."""


class BlockLedger:
    def __init__(self, blocks: int, block_tokens: int) -> None:
        """Blocks are numbered from 1 to `blocks`."""
        self.partitions: dict[str, Partition] = {}
        self.idle_blocks = 0
        self._blocks, self._block_tokens = blocks, block_tokens
        self._periods: list[Period | None] = [None] * (blocks + 1)
        self._expired: set[int] = set()
        self._largest_first: list[tuple[float, int, Partition]] = []
        self._entries = itertools.count()
        self._withheld_for_shares = self._withheld_for_reserves = self._shared_blocks = 0
        self._weights = self._joined_weights = 0
        self._shares_are_stale = False

    def period_of(self, label: Label, now: float) -> Period:
        """Registers a request. The newest label sets its tenant's weight and size."""
        partition = self._join(label)
        self._configure(partition, label)
        if label.expires <= now:
            return Period(label, partition, is_over=True)
        if label.expires not in partition.periods:
            partition.periods[label.expires] = Period(label, partition)
        return partition.periods[label.expires]

    @property
    def withheld(self) -> int:
        return min(self._withheld_for_shares, self._shared_blocks // 2) + self._withheld_for_reserves

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def withheld_from(self, period: Period, wanted: int, hits: int) -> int:
        """Returns how many idle blocks must stay, once `wanted` more are running. `hits` of those are idle now."""
        partition = self._partition_of(period)
        shares = self._withheld_for_shares
        if not partition.reserved:
            own = min(len(partition.idle) - hits, partition.share - partition.running - wanted)
            shares += max(own, 0) - partition.withheld
        return min(shares, self._shared_blocks // 2) + self.reserves_withheld_from(partition, hits)

    def reserves_withheld_from(self, partition: Partition, hits: int) -> int:
        return max(self._withheld_for_reserves - (hits if partition.reserved else 0), 0)

    def make_room(self, period: Period, wanted: int, blank: int) -> list[int]:
        """Counts `wanted` more blocks as running, and returns the idle ones to evict for them."""
        partition = self._partition_of(period)
        victims: list[int] = []
        partition.running += wanted
        self._changed(partition)
        while (missing := wanted - blank - len(victims)) > 0 and self.idle_blocks:
            donor, most = self._next_donor(partition)
            victims += self._take_oldest(donor, min(missing, most))
        return victims

    def on_allocated(self, period: Period, blocks: Iterable[int]) -> None:
        periods = self._periods
        for block in blocks:
            former, periods[block] = periods[block], period
            if former is not None:
                former.blanks.discard(block)
        if self._expired:
            self._expired.difference_update(blocks)

    def on_hit(self, blocks: Sequence[int]) -> None:
        """These idle blocks are running again."""
        for period, run in self._by_period(blocks):
            partition = period.partition
            for block in run:
                del partition.idle[block]
            partition.running += len(run)
            self.idle_blocks -= len(run)
            self._changed(partition)

    def on_released(self, cached: Sequence[int], blank: Sequence[int]) -> list[int]:
        """No request uses these blocks any more. Returns the blocks that must now leave the cache."""
        dropped = []
        for period, run in self._by_period(blank):
            period.partition.running -= len(run)
            (self._expired if period.is_over else period.blanks).update(run)
            self._changed(period.partition)
        for period, run in self._by_period(cached):
            partition = period.partition
            partition.running -= len(run)
            if period.is_over:
                self._expired.update(run)
                dropped += run
            else:
                idle = partition.idle
                for block in run:
                    idle[block] = None
                self.idle_blocks += len(run)
                dropped += self._trim(partition)
            self._changed(partition)
        return dropped

    def on_reset(self) -> None:
        """Nothing is cached any more."""
        for partition in self.partitions.values():
            self._blank_oldest(partition, len(partition.idle))

    def expire(self, now: float) -> list[int]:
        """Ends the periods that have run out, and returns the blocks that must leave the cache."""
        dropped = []
        for name, partition in list(self.partitions.items()):
            dropped += self._end(partition, [one for one in partition.periods.values() if one.label.expires <= now])
            dropped += self._trim(partition)
            if not (partition.periods or partition.held):
                del self.partitions[name]
                self._shares_are_stale = True
        return dropped

    def erase(self, name: str) -> list[int]:
        """Ends all of a tenant's periods. The blocks of its unfinished requests are dropped as those end."""
        partition = self.partitions.get(name)
        return self._end(partition, list(partition.periods.values())) if partition else []

    def take_expired(self) -> list[int]:
        """Returns, once, the blank blocks that still hold what an expired or erased period wrote."""
        expired, self._expired = self._expired, set()
        return sorted(expired)

    def _join(self, label: Label) -> Partition:
        """Among many tenants, a newcomer barely changes the others' shares, so those are revised only now and then."""
        if label.partition not in self.partitions:
            partition = self.partitions[label.partition] = Partition(label.weight)
            self._joined_weights += label.weight
            if self._joined_weights > self._weights * _WEIGHT_DRIFT:
                self._shares_are_stale = True
            else:
                partition.share = self._shared_blocks * label.weight // self._weights
            self._configure(partition, label)
        return self.partitions[label.partition]

    def _configure(self, partition: Partition, label: Label) -> None:
        reserved = self.blocks_for(label.reserved_tokens)
        if (partition.weight, partition.reserved) != (label.weight, reserved):
            self._withhold(partition, 0)
            partition.weight, partition.reserved, self._shares_are_stale = label.weight, reserved, True

    def _partition_of(self, period: Period) -> Partition:
        # A request can outlast its period, and its tenant may have left the ledger while it waited.
        if period.is_over:
            period.partition = self._join(period.label)
        if self._shares_are_stale:
            self._divide_pool()
        return period.partition

    def _divide_pool(self) -> None:
        partitions, self._shares_are_stale = self.partitions.values(), False
        self._shared_blocks = max(self._blocks - sum(one.reserved for one in partitions), 0)
        self._weights, self._joined_weights = sum(one.weight for one in partitions), 0
        self._largest_first.clear()
        for partition in partitions:
            partition.share = self._shared_blocks * partition.weight // self._weights
            self._changed(partition)

    def _changed(self, partition: Partition) -> None:
        idle, heap = len(partition.idle), self._largest_first
        self._withhold(partition, min(idle, partition.reserved or max(partition.share - partition.running, 0)))
        # The partition's older entries stay in the heap, and are skipped when they come up.
        partition.heap_entry = next(self._entries)
        if idle and not partition.reserved:
            heapq.heappush(heap, (-(partition.running + idle) / partition.weight, partition.heap_entry, partition))
        if len(heap) > _STALE_ENTRIES_PER_PARTITION * len(self.partitions):
            heap[:] = [entry for entry in heap if entry[1] == entry[2].heap_entry]
            heapq.heapify(heap)

    def _withhold(self, partition: Partition, blocks: int) -> None:
        if partition.reserved:
            self._withheld_for_reserves += blocks - partition.withheld
        else:
            self._withheld_for_shares += blocks - partition.withheld
        partition.withheld = blocks

    def _next_donor(self, asker: Partition) -> tuple[Partition, int]:
        """Returns who gives up idle blocks next, and how many before it is another's turn."""
        largest = self._largest()
        if largest is None:
            donor = asker if asker.idle else next(one for one in self.partitions.values() if one.idle)
            return donor, len(donor.idle)
        floor = largest.share if largest.held > largest.share else largest.share // 2
        return largest, max(largest.held - floor, 1)

    def _largest(self) -> Partition | None:
        heap = self._largest_first
        while heap and heap[0][1] != heap[0][2].heap_entry:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def _take_oldest(self, partition: Partition, count: int) -> list[int]:
        pop = partition.idle.popitem
        blocks = [pop(False)[0] for _ in range(min(count, len(partition.idle)))]
        self.idle_blocks -= len(blocks)
        self._changed(partition)
        return blocks

    def _trim(self, partition: Partition) -> list[int]:
        if not 0 < partition.reserved < len(partition.idle):
            return []
        return self._blank_oldest(partition, len(partition.idle) - partition.reserved)

    def _blank_oldest(self, partition: Partition, count: int) -> list[int]:
        blocks = self._take_oldest(partition, count)
        for period, run in self._by_period(blocks):
            period.blanks.update(run)
        return blocks

    def _end(self, partition: Partition, periods: list[Period]) -> list[int]:
        if not periods:
            return []
        for period in periods:
            del partition.periods[period.label.expires]
            self._expired |= period.blanks
            period.is_over, period.blanks = True, set()
        dropped = [block for period, run in self._by_period(list(partition.idle)) if period.is_over for block in run]
        for block in dropped:
            del partition.idle[block]
        self._expired.update(dropped)
        self.idle_blocks -= len(dropped)
        self._changed(partition)
        return dropped

    def _by_period(self, blocks: Sequence[int]) -> list[tuple[Period, list[int]]]:
        return [(period, list(run)) for period, run in itertools.groupby(blocks, self._periods.__getitem__) if period]
