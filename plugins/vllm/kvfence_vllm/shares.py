"""Divides the pool between the tenants that use it, and says whose blocks to withhold and whose to evict.

- A tenant's share is its weight's part of the pool. Warm blocks within a share are withheld from a flood, which waits
  instead. At most half of the pool is withheld, so that a busy tenant always has room to run.
- A hard partition's idle blocks are withheld from everyone. Its share of the rest of the pool is only for running.
"""

import heapq
import itertools
import math
from collections import Counter
from typing import NamedTuple

from kvfence_vllm.holdings import Partition

_STALE_ENTRIES_PER_PARTITION = 4
_WEIGHT_DRIFT = 1 / 64


class Claim(NamedTuple):
    """What a request asks of the pool."""

    partition: Partition
    wanted: int
    """How many more blocks will be running once it has all that its tokens need."""
    hits: int
    """How many of those are cached and idle now."""


class Ruling(NamedTuple):
    withheld: int
    """So many free blocks are hidden from the request."""
    floods: frozenset[Partition] | None = None
    """If the request is to wait, the tenants that are to wait longer."""


class Shares:
    def __init__(self, blocks: int) -> None:
        self.changed: dict[Partition, None] = {}
        """The ledger adds each partition whose counts have changed. They are read when an answer is needed.

        Their order breaks ties between equals, and a set's would differ from one run to the next.
        """
        self._blocks = self._shared_blocks = blocks
        self._members: dict[Partition, None] = {}
        self._largest_first: list[tuple[float, int, Partition]] = []
        self._entries = itertools.count()
        self._withheld_for_shares = self._withheld_for_reserves = self._weights = 0
        self._drift = 0.0

    def join(self, partition: Partition) -> None:
        """Among many tenants, one more barely changes the others' shares, so those are revised only now and then."""
        if partition not in self._members:
            self._members[partition] = None
            self._drift += self._blocks if partition.reserved else partition.weight / max(self._weights, 1)
            partition.share = self._shared_blocks * partition.weight // (self._weights + partition.weight)
            self.changed[partition] = None

    def leave(self, partition: Partition) -> None:
        if partition in self._members:
            del self._members[partition]
            self._drift += self._blocks if partition.reserved else partition.weight / max(self._weights, 1)
            self._withhold(partition, 0)
            self.changed.pop(partition, None)
            partition.heap_entry = -1

    def resize(self, blocks: int) -> None:
        self._blocks += blocks
        self._drift = math.inf

    def withheld(self) -> int:
        """Returns the most that any request can be denied."""
        self._settle()
        return min(self._withheld_for_shares, self._shared_blocks // 2) + self._withheld_for_reserves

    def rule_on(self, claim: Claim, others: Counter[Partition], free: int) -> Ruling:
        """Shares are kept from a flood, and from a request that floods can make room for. Other work may use them.

        A tenant floods while it runs several requests that together use more than its share. A lone request is never a
        flood, since one that is larger than its share could otherwise never run. `others` counts the other requests.
        """
        partition, wanted, hits = claim
        self._settle()
        reserves = max(self._withheld_for_reserves - (hits if partition.reserved else 0), 0)
        withheld = self._shares_withheld_from(claim) + reserves
        floods = frozenset(one for one, count in others.items() if count > 1 and one.running > one.share)
        room_after_floods = free - withheld + sum(one.running for one in floods)
        would_flood = others[partition] and partition.running + wanted > partition.share
        return Ruling(withheld, floods) if would_flood or (floods and wanted <= room_after_floods) else Ruling(reserves)

    def largest(self) -> Partition | None:
        """Returns the tenant that holds most for its weight, of those that have warm blocks and no hard partition."""
        self._settle()
        heap = self._largest_first
        while heap and heap[0][1] != heap[0][2].heap_entry:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def _shares_withheld_from(self, claim: Claim) -> int:
        partition, shares = claim.partition, self._withheld_for_shares
        if not partition.reserved:
            own = min(partition.warm - claim.hits, partition.share - partition.running - claim.wanted)
            shares += max(own, 0) - partition.withheld
        return min(shares, self._shared_blocks // 2)

    def _settle(self) -> None:
        if self._drift > _WEIGHT_DRIFT:
            self._divide_pool()
        heap = self._largest_first
        for one in self.changed:
            self._withhold(one, min(one.warm, one.reserved or max(one.share - one.running, 0)))
            # The partition's older entries stay in the heap, and are skipped when they come up.
            one.heap_entry = next(self._entries)
            if one.warm and not one.reserved:
                heapq.heappush(heap, (-(one.running + one.warm) / one.weight, one.heap_entry, one))
        self.changed.clear()
        if len(heap) > _STALE_ENTRIES_PER_PARTITION * len(self._members):
            heap[:] = [entry for entry in heap if entry[1] == entry[2].heap_entry]
            heapq.heapify(heap)

    def _divide_pool(self) -> None:
        self._shared_blocks = max(self._blocks - sum(one.reserved for one in self._members), 0)
        self._weights, self._drift = sum(one.weight for one in self._members), 0
        for partition in self._members:
            partition.share = self._shared_blocks * partition.weight // self._weights
        self.changed.update(self._members)

    def _withhold(self, partition: Partition, blocks: int) -> None:
        if partition.reserved:
            self._withheld_for_reserves += blocks - partition.withheld
        else:
            self._withheld_for_shares += blocks - partition.withheld
        partition.withheld = blocks
