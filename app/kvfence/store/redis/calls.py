"""Script calls, and the queue that sends them round-robin by tenant."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kvfence.store.redis.scripts import Script

BULK_BYTES = 256 * 2**10
"""A call whose values are larger than this uses a separate connection from ordinary calls."""

TURNS_PER_PIPELINE = 16
"""Calls per waiting tenant. A lookup's reply size is unknown in advance, so only this bounds a pipeline's replies."""

PIPELINE_BYTES = 2 * 2**20
ARGUMENT_BYTES = 4 * 2**10
"""Each argument counts as at least this many bytes, which take Redis about as long to handle as one id."""
IDS_PER_CALL = 128
BYTES_PER_CALL = 2**20
UPKEEP_SECONDS = 60

Argument = bytes | str | int


class ScriptCall(NamedTuple):
    script: Script
    key: str
    """The Redis key of the tenant's generation, which also identifies the tenant."""
    arguments: Sequence[Argument]
    bypass_breaker: bool = False
    """Whether to try the call even while the circuit breaker is open."""
    receives: int = 0
    """The size of the values in its reply, where that is known."""

    @property
    def size(self) -> int:
        return self.receives + sum(len(argument) for argument in self.arguments if isinstance(argument, bytes))


class PendingCall(NamedTuple):
    call: ScriptCall
    reply: asyncio.Future[Any]


class CallQueue:
    def __init__(self) -> None:
        self._by_tenant: dict[str, deque[PendingCall]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_tenant)

    def length_for(self, key: str) -> int:
        return len(self._by_tenant.get(key, ()))

    def add(self, pending: PendingCall) -> None:
        self._by_tenant.setdefault(pending.call.key, deque()).append(pending)

    def take_pipeline(self) -> list[PendingCall]:
        """Takes one call from each tenant in turn, so that one tenant's backlog does not starve the others."""
        taken: list[PendingCall] = []
        weight = 0
        while weight < PIPELINE_BYTES and len(taken) < TURNS_PER_PIPELINE * len(self._by_tenant):
            key = next(iter(self._by_tenant))
            waiting = self._by_tenant.pop(key)
            taken.append(pending := waiting.popleft())
            weight += max(pending.call.size, len(pending.call.arguments) * ARGUMENT_BYTES)
            if waiting:
                self._by_tenant[key] = waiting
        return taken

    def take_all(self) -> list[PendingCall]:
        taken = [pending for waiting in self._by_tenant.values() for pending in waiting]
        self._by_tenant.clear()
        return taken


def batch_length(sizes: Iterable[int]) -> int:
    """Returns how many of the values with these sizes fit in the next call. The first always fits, however large."""
    count = total = 0
    for size in sizes:
        total += size
        if count == IDS_PER_CALL or (count and total > BYTES_PER_CALL):
            break
        count += 1
    return count


def until_deadline(seconds: float) -> Iterator[None]:
    """Yields until a deadline, which every loop over stored data needs because other writers can keep adding work."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
