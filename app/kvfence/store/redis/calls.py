"""A call of a script, and the queue in which the tenants' calls take turns."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvfence.store.redis.pipeline import Argument
from kvfence.store.redis.scripts import Script

BULK_BYTES = 256 * 2**10
"""A call whose values are larger than this takes a connection apart from the ordinary calls."""

TURNS_PER_PIPELINE = 16
"""The size of a lookup's reply is not known beforehand, so only this bounds what one tenant's calls bring back."""

PIPELINE_BYTES = 2 * 2**20
ARGUMENT_BYTES = 4 * 2**10
"""An id costs Redis about as much time as this many bytes do, so each argument weighs at least that."""


class Call(NamedTuple):
    script: Script
    key: str
    """The generation's key, which also stands for the tenant."""
    arguments: Sequence[Argument]
    insist: bool = False
    """It is tried even while the breaker is open."""
    receives: int = 0
    """The size of the values in its reply, where that is known."""

    @property
    def size(self) -> int:
        return self.receives + sum(len(argument) for argument in self.arguments if isinstance(argument, bytes))


class Pending(NamedTuple):
    call: Call
    reply: asyncio.Future[Any]


class CallQueue:
    def __init__(self) -> None:
        self._by_tenant: dict[str, deque[Pending]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_tenant)

    def length_for(self, key: str) -> int:
        return len(self._by_tenant.get(key, ()))

    def add(self, pending: Pending) -> None:
        self._by_tenant.setdefault(pending.call.key, deque()).append(pending)

    def take_pipeline(self) -> list[Pending]:
        """Takes one call from each tenant in turn, so that a tenant with many delays no other by more than this."""
        taken: list[Pending] = []
        weight = 0
        while weight < PIPELINE_BYTES and len(taken) < TURNS_PER_PIPELINE * len(self._by_tenant):
            key = next(iter(self._by_tenant))
            waiting = self._by_tenant.pop(key)
            taken.append(pending := waiting.popleft())
            weight += max(pending.call.size, len(pending.call.arguments) * ARGUMENT_BYTES)
            if waiting:
                self._by_tenant[key] = waiting
        return taken

    def take_all(self) -> list[Pending]:
        taken = [pending for waiting in self._by_tenant.values() for pending in waiting]
        self._by_tenant.clear()
        return taken
