"""The eviction policy, over plain block numbers. It knows nothing of vLLM.

A block is running while a request uses it, idle while it is only cached, and otherwise blank. Idle blocks are kept by
prefix, which is warm at first, and turns cold when it has long been unused.

Blank blocks are used first, then the coldest prefix, and then the oldest of the tenant that holds most for its weight.
A prefix is cut from its end, so that what stays can still be hit.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Protocol

from kvfence_vllm.holdings import MOST_WARM_SECONDS, Partition, Period, Prefix
from kvfence_vllm.label import UNLABELLED, Label
from kvfence_vllm.layout import Layout, Place
from kvfence_vllm.shares import Shares

_EVICTED_AT_ONCE = 1 / 1024
"""Of the pool. Requests mostly ask for one block, and choosing a victim for each would cost more than the rest."""


class BlockCache(Protocol):
    """The engine's table of cached blocks."""

    def places_of(self, blocks: Iterable[int]) -> list[Place]: ...

    def tokens_of(self, blocks: list[int]) -> dict[int, int]: ...

    def uncache(self, blocks: list[int]) -> None: ...


class BlockLedger:
    def __init__(self, blocks: int, layout: Layout, cache: BlockCache) -> None:
        """Blocks are numbered from 1 to `blocks`."""
        self.partitions: dict[str, Partition] = {}
        self.shares = Shares(blocks)
        self._layout, self._cache = layout, cache
        self._batch = int(blocks * _EVICTED_AT_ONCE)
        self._now = 0.0
        nobody = Partition(UNLABELLED.weight)
        self._writers = [Prefix(Period(UNLABELLED, nobody), nobody)] * (blocks + 1)
        self._public = Prefix(Period(UNLABELLED, nobody, is_over=True), nobody)
        self._zeroed = list(range(blocks, 0, -1))
        self._blank: dict[int, int] = {}
        """Blank blocks that still hold what was written. Evicted ones can be hit until they are reused."""
        self._cold: OrderedDict[Prefix, None] = OrderedDict()
        self._to_trim: dict[Partition, None] = {}
        self._has_expired_blanks = False

    def admit(self, label: Label, now: float) -> Prefix:
        """Registers a request. The newest label sets its tenant's weight and size."""
        self._now, partition = now, self._partition_for(label)
        if label.expires <= now:
            return Prefix(Period(label, partition, is_over=True), partition)
        if label.expires not in partition.periods:
            partition.periods[label.expires] = Period(label, partition)
        return Prefix(partition.periods[label.expires], partition)

    def allocate(self, prefix: Prefix, wanted: int) -> list[int]:
        """Chooses the blocks that a request gets."""
        partition, blank, writers = prefix.partition, self._blank, self._writers
        partition.running += wanted
        self.shares.changed[partition] = None
        if prefix.idle:
            self._refresh(prefix)  # What has left a running request's window must last as long as the rest.
        if wanted > len(blank) + len(self._zeroed):
            self._make_room(partition, wanted)
        blocks = [blank.popitem()[0] if blank else self._zeroed.pop() for _ in range(wanted)]
        for block in blocks:
            writers[block] = prefix
        return blocks

    def on_hit(self, asker: Prefix | None, blocks: list[int]) -> None:
        """These free blocks are running again: for the request that is being scheduled, or for a connector."""
        for prefix, group in groupby(blocks, self._writers.__getitem__):
            run, partition = list(group), prefix.partition
            self._remove(prefix, idle := [block for block in run if block in prefix.idle])
            for block in set(run).difference(idle):
                if self._blank.pop(block, None) is None:
                    self._zeroed.remove(block)
            partition.running += len(run)
            self.shares.join(partition)
            if asker and asker.period is prefix.period:
                self._move(run, asker)
                longer = min(2 * (self._now - prefix.used_at), MOST_WARM_SECONDS)
                partition.warm_seconds = max(partition.warm_seconds, longer)

    def on_released(self, blocks: list[int], is_cached: bool) -> None:
        """No request uses these blocks any more. They come from the end of a prompt to its start."""
        last = None
        for prefix, group in groupby(blocks, self._writers.__getitem__):
            run = list(group)
            # A prompt's start, which several requests shared, must not be older than the last of them.
            if last and last.period is prefix.period:
                self._move(run, prefix := last)
            last, prefix.used_at = prefix, self._now
            prefix.partition.running -= len(run)
            self.shares.changed[prefix.partition] = None
            if is_cached and not prefix.period.is_over:
                self._keep(prefix, run)
            else:
                self._discard(prefix, run, is_cached)

    def is_free(self, block: int) -> bool:
        """Of a cached block."""
        return block in self._blank or block in self._writers[block].idle

    def on_pinned(self, blocks: list[int]) -> None:
        """These running blocks are public, and no part of any share. They are dropped when they are next released."""
        for block in blocks:
            partition = self._writers[block].partition
            partition.running -= 1
            self.shares.changed[partition] = None
        self._move(blocks, self._public)
        self._public.partition.running += len(blocks)
        self.shares.resize(-len(blocks))

    def on_reset(self) -> None:
        """Nothing is cached any more."""
        for partition in self.partitions.values():
            for period in partition.periods.values():
                self._evict_all(period)

    def trim(self) -> None:
        """Cuts hard partitions down to their size. A request's groups are released one by one, so this comes after."""
        while self._to_trim:
            partition, _ = self._to_trim.popitem()
            # A prompt that is too long goes first, as it may leave nothing, and would take the others with it.
            newest = next(reversed(partition.warm_prefixes), None)
            if newest and (excess := self._excess_of(partition, len(newest.idle), sum(newest.idle.values()))) > 0:
                self._cache.uncache(self._shorten(newest, excess))
            while (excess := self._excess_of(partition, partition.warm, partition.cached_tokens)) > 0:
                self._cache.uncache(self._shorten(next(iter(partition.warm_prefixes)), excess))

    def expire(self, now: float, in_use: Collection[Partition]) -> None:
        """Ends periods that have run out, and cools prefixes. `in_use` are the partitions of unfinished requests."""
        self._now, ended = now, []
        for name, partition in list(self.partitions.items()):
            ended += [period for expires, period in partition.periods.items() if expires <= now]
            if not partition.reserved:
                self._cool(partition)
            if not (partition.held or partition in in_use or (partition.reserved and partition.periods)):
                self.shares.leave(partition)
                if not partition.periods:
                    del self.partitions[name]
        self._end(ended)

    def erase(self, name: str) -> int:
        """Returns the tokens freed. The blocks of the tenant's unfinished requests are dropped as those end."""
        if (partition := self.partitions.get(name)) is None:
            return 0
        tokens = partition.cached_tokens
        self._end(list(partition.periods.values()))
        return tokens

    def take_expired(self, released_by: float) -> list[int]:
        """Returns, once, the blank blocks that hold what an expired or erased period wrote. They must be zeroed."""
        expired = self._expired_blanks() if self._has_expired_blanks else []
        due = [block for block in expired if self._writers[block].used_at <= released_by]
        self._has_expired_blanks = len(due) < len(expired)
        for block in due:
            del self._blank[block]
        self._zeroed += due
        return due

    def _partition_for(self, label: Label) -> Partition:
        partition = self.partitions.get(label.partition) or Partition(label.weight)
        tokens = math.ceil(label.reserved_tokens / self._layout.block_tokens) * self._layout.block_tokens
        if (partition.weight, partition.reserved_tokens) != (label.weight, tokens):
            self.shares.leave(partition)
            partition.weight, partition.reserved_tokens = label.weight, tokens
            partition.reserved = self._layout.blocks_to_keep(tokens)
            for period in partition.periods.values():
                for prefix in [one for one in period.prefixes if one.is_cold]:
                    self._evict(prefix, list(prefix.idle))
            self._to_trim[partition] = None
        self.partitions[label.partition] = partition
        self.shares.join(partition)
        return partition

    def _excess_of(self, partition: Partition, blocks: int, tokens: int) -> int:
        by_tokens = math.ceil((tokens - partition.reserved_tokens) / self._layout.block_tokens)
        return max(blocks - partition.reserved, by_tokens) if partition.reserved else 0

    def _make_room(self, asker: Partition, wanted: int) -> None:
        self.trim()
        while (missing := wanted - len(self._blank) - len(self._zeroed)) > 0:
            self._shorten(*self._next_victim(asker, missing))

    def _next_victim(self, asker: Partition, missing: int) -> tuple[Prefix, int]:
        """Returns the prefix to cut next, and by how many blocks before it is another's turn."""
        if self._cold:
            return next(iter(self._cold)), max(missing, self._batch)
        if (donor := self.shares.largest()) is None:
            # Only hard partitions are left, and this request could not run without their blocks.
            donor, count = asker if asker.warm else next(one for one in self.partitions.values() if one.warm), missing
        elif donor.held > donor.share:
            count = min(max(missing, self._batch), donor.held - donor.share)
        else:
            count = min(missing, max(donor.held - donor.share // 2, 1))
        return next(iter(donor.warm_prefixes)), count

    def _shorten(self, prefix: Prefix, count: int) -> list[int]:
        """Evicts a prefix's last blocks, and with them all that no hit could reach any more."""
        if count >= len(prefix.idle):
            return self._evict(prefix, list(prefix.idle))
        if not prefix.is_sorted:
            ordered = sorted(zip(self._cache.places_of(prefix.idle), prefix.idle, strict=True))
            prefix.idle, prefix.is_sorted = {block: prefix.idle[block] for _, block in ordered}, True
        blocks, kept = list(prefix.idle), len(prefix.idle) - count
        if self._layout.checkpointed:
            kept = self._layout.kept_of(self._cache.places_of(blocks), kept)
        return self._evict(prefix, blocks[kept:])

    def _evict(self, prefix: Prefix, blocks: list[int]) -> list[int]:
        self._remove(prefix, blocks)
        self._blank.update(dict.fromkeys(blocks, 0))
        return blocks

    def _evict_all(self, period: Period) -> None:
        for prefix in list(period.prefixes):
            self._evict(prefix, list(prefix.idle))

    def _keep(self, prefix: Prefix, blocks: list[int]) -> None:
        partition, tokens = prefix.partition, self._cache.tokens_of(blocks)
        self._refresh(prefix)
        prefix.idle.update(tokens)
        prefix.is_sorted, prefix.period.prefixes[prefix] = False, None
        partition.warm += len(blocks)
        partition.cached_tokens += sum(tokens.values())
        if partition.reserved:
            self._to_trim[partition] = None

    def _discard(self, prefix: Prefix, blocks: list[int], is_cached: bool) -> None:
        self._blank.update(dict.fromkeys(blocks, 0))
        self._has_expired_blanks |= prefix.period.is_over
        if is_cached:
            self._cache.uncache(blocks)

    def _remove(self, prefix: Prefix, blocks: list[int]) -> None:
        partition = prefix.partition
        partition.cached_tokens -= sum(map(prefix.idle.pop, blocks))
        if not prefix.is_cold:
            partition.warm -= len(blocks)
            self.shares.changed[partition] = None
        if blocks and not prefix.idle:
            del prefix.period.prefixes[prefix]
            del (self._cold if prefix.is_cold else partition.warm_prefixes)[prefix]
            prefix.is_cold = False

    def _move(self, blocks: list[int], prefix: Prefix) -> None:
        writers = self._writers
        for block in blocks:
            writers[block] = prefix

    def _refresh(self, prefix: Prefix) -> None:
        partition = prefix.partition
        if prefix.is_cold:
            del self._cold[prefix]
            partition.warm += len(prefix.idle)
        prefix.used_at, prefix.is_cold, partition.warm_prefixes[prefix] = self._now, False, None
        partition.warm_prefixes.move_to_end(prefix)

    def _cool(self, partition: Partition) -> None:
        prefixes = partition.warm_prefixes
        while prefixes and (oldest := next(iter(prefixes))).used_at + partition.warm_seconds <= self._now:
            del prefixes[oldest]
            oldest.is_cold, self._cold[oldest] = True, None
            partition.warm -= len(oldest.idle)
            self.shares.changed[partition] = None

    def _end(self, periods: list[Period]) -> None:
        for period in periods:
            del period.partition.periods[period.label.expires]
            period.is_over = True
            self._evict_all(period)
        if periods:
            self._cache.uncache(self._expired_blanks())
            self._has_expired_blanks = True

    def _expired_blanks(self) -> list[int]:
        writers = self._writers
        return [block for block in self._blank if writers[block].period.is_over]
