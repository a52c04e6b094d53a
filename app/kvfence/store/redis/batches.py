"""Cuts a lookup or a write into calls that each hold Redis only briefly."""

from collections.abc import Iterable

IDS_PER_CALL = 128
BYTES_PER_CALL = 2**20


def batch_length(sizes: Iterable[int]) -> int:
    """How many of the values with these sizes go into the next call. The first does, however large it is."""
    count = total = 0
    for size in sizes:
        total += size
        if count == IDS_PER_CALL or (count and total > BYTES_PER_CALL):
            break
        count += 1
    return count
