"""Converts between tokens of prompt and blocks, for a model whose layers are cached in several groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

_FAR = 2**40 - 1

Place = tuple[int, int]
"""Where in its prompt a cached block ends, and the number of its group."""


class Group(NamedTuple):
    block_tokens: int
    skipped: Callable[[int], int]
    """Of a prompt of so many tokens, how many the group no longer needs: none, or all before its window or state."""
    is_cached: bool = True

    @property
    def is_sparse(self) -> bool:
        return self.skipped(_FAR) > 0

    @property
    def reach(self) -> int:
        """How many of a prompt's last tokens it needs."""
        return _FAR - self.skipped(_FAR)


class Layout:
    def __init__(self, groups: Sequence[Group], step_tokens: int) -> None:
        """`step_tokens` is the most that a request computes before it frees what has left its window."""
        self.groups, self._step_tokens = groups, step_tokens
        cached = {number: group for number, group in enumerate(groups) if group.is_cached}
        self.checkpointed = {number: group for number, group in cached.items() if group.is_sparse}
        """The groups that keep a window or a state only at some positions. A hit can end only at one of those."""
        whole = {number: group for number, group in cached.items() if not group.is_sparse} or cached
        self.counted = min(whole)
        """The group whose blocks count as tokens of prompt."""
        self.block_tokens = groups[self.counted].block_tokens
        self._blocks_per_token = sum(1 / group.block_tokens for group in whole.values())
        self._most_blocks_per_token = sum(1 / group.block_tokens for group in cached.values())

    @property
    def partition_cost(self) -> float:
        """How many times the room of one long prompt the same tokens take in short ones, each with a checkpoint."""
        return self._most_blocks_per_token / self._blocks_per_token

    def tokens_in(self, blocks: int) -> int:
        return round(blocks / self._blocks_per_token)

    def blocks_to_keep(self, tokens: int) -> int:
        """Returns enough blocks for so many tokens, however short the prompts that they are in."""
        return sum(math.ceil(tokens / group.block_tokens) for group in self.groups if group.is_cached)

    def blocks_to_run(self, tokens: int, computed: int = 0) -> int:
        """Estimates the most blocks that a request holds, beside those of its `computed` tokens."""
        return sum(self._blocks_to_run(group, tokens, computed) for group in self.groups)

    def checkpoint_stride(self, alignment: int) -> int:
        """Returns how far apart checkpoints may be, if together they are to hold every block of every group."""
        reaches = (math.ceil(one.reach / one.block_tokens) * one.block_tokens for one in self.checkpointed.values())
        return max(min(reaches, default=_FAR) // alignment, 1) * alignment

    def kept_of(self, places: Sequence[Place], most: int) -> int:
        """Of one prompt's blocks in order, returns how many lead up to the last checkpoint that `most` can hold."""
        ends = defaultdict(set)
        for end, group in places:
            ends[group].add(end)
        for stop, group in reversed(places[:most]):
            if group in self.checkpointed and self._is_checkpoint(stop, ends):
                kept = sum(end <= self._block_end(stop, number) for end, number in places)
                if kept <= most:
                    return kept
        return 0

    def _block_end(self, position: int, group: int) -> int:
        size = self.groups[group].block_tokens
        return math.ceil(position / size) * size

    def _is_checkpoint(self, end: int, ends: dict[int, set[int]]) -> bool:
        for number, (size, skipped, _) in self.checkpointed.items():
            needed = range((skipped(end) // size + 1) * size, end, size)
            if end not in ends[number] or not all(one in ends[number] for one in needed):
                return False
        return True

    def _blocks_to_run(self, group: Group, tokens: int, computed: int) -> int:
        blocks = math.ceil(tokens / group.block_tokens) - math.ceil(computed / group.block_tokens)
        if not group.is_sparse:
            return blocks if group.is_cached else min(blocks, 1)
        reach = group.reach
        # A recurrent layer holds the state before a step and the one after it, and nothing in between.
        return min(blocks, 2 if reach == 1 else math.ceil((reach + self._step_tokens) / group.block_tokens) + 1)
