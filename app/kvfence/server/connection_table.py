"""Counts the open files and the memory that connections hold, by owner, and sheds connections when either runs out."""

import asyncio
import resource
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

MAX_CONNECTION_MEMORY = 80 * 2**20
MIN_RESERVED_FILES, MAX_RESERVED_FILES = 128, 512
# Every connection starts without a key, so some room has to stay open to those, however much the tenants hold.
_KEYLESS_SHARE = 1 / 8
# The lower limit is the most that macOS is sure to grant.
_WANTED_FILES = (65_536, 10_240)
_POLL_SECONDS = 0.05


class Sheddable(Protocol):
    @property
    def is_busy(self) -> bool: ...
    def shed(self) -> None: ...
    def shutdown(self) -> None: ...


@dataclass(slots=True)
class _OpenConnections:
    memory: int = 0
    connections: OrderedDict[Sheddable, int] = field(default_factory=OrderedDict)
    """The memory of each, from the least recently used."""


class ConnectionTable:
    """Keyless connections are shed first, oldest first. After those, the owner that holds the most loses one."""

    def __init__(self) -> None:
        self.memory = 0
        self._max_files = _files_for_connections()
        self._owners: dict[Sheddable, str | None] = {}
        self._shares: defaultdict[str | None, _OpenConnections] = defaultdict(_OpenConnections)

    def update(self, connection: Sheddable, owner: str | None, memory: int) -> None:
        """Records what a connection holds now, which may shed any, including this one. A keyless one has no owner."""
        if self._owners.get(connection, owner) != owner:
            self.remove(connection)
        self._owners[connection] = owner
        share = self._shares[owner]
        growth = memory - share.connections.get(connection, 0)
        share.connections[connection] = memory
        share.memory += growth
        self.memory += growth
        # A connection with an owner counts twice, since its request may need a file for the call to the upstream.
        while 2 * len(self._owners) - len(self._shares[None].connections) > self._max_files:
            self._shed_one(lambda share: len(share.connections), self._max_files)
        while self.memory > MAX_CONNECTION_MEMORY:
            self._shed_one(lambda share: share.memory, MAX_CONNECTION_MEMORY)

    def mark_used(self, connection: Sheddable) -> None:
        if connection in self._owners:
            self._shares[self._owners[connection]].connections.move_to_end(connection)

    def remove(self, connection: Sheddable) -> None:
        if connection not in self._owners:
            return
        owner = self._owners.pop(connection)
        share = self._shares[owner]
        memory = share.connections.pop(connection)
        share.memory -= memory
        self.memory -= memory
        if not share.connections:
            del self._shares[owner]

    def end_keep_alive(self) -> None:
        """Closes the idle connections now, and each of the others after its reply."""
        for connection in list(self._owners):
            connection.shutdown()

    async def until_sent(self) -> None:
        """Waits for the replies' last bytes, which a slow reader leaves behind after its request has ended."""
        while any(owner is not None and connection.is_busy for connection, owner in self._owners.items()):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def _shed_one(self, held_by: Callable[[_OpenConnections], int], limit: int) -> None:
        keyless = self._shares[None]
        if held_by(keyless) > limit * _KEYLESS_SHARE:
            # These go by age alone, or those that look busy would push out every new one.
            connection = next(iter(keyless.connections))
        else:
            held = max((share for share in self._shares.values() if share is not keyless), key=held_by).connections
            connection = next((one for one in held if not one.is_busy), next(reversed(held)))
        self.remove(connection)
        connection.shed()


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def _files_for_connections() -> int:
    """Some are kept back for the policy, the logs, Redis, idle upstream connections, and shed ones that still close."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _WANTED_FILES[0] if soft == resource.RLIM_INFINITY else soft
    return limit - min(max(limit // 4, MIN_RESERVED_FILES), MAX_RESERVED_FILES, limit // 2)
