"""What every store does. Values are opaque, and nothing is reached except through a `Scope`.

A tenant's quota, TTL and eviction order come with each call, as `scope.policy`, and apply to what is already stored:

- An entry lives until its write time plus the lowest TTL seen since. A hit does not extend it.
- `lru` evicts the entry least recently written or hit, `fifo` the one written first, and `lfu` the one with the fewest
  hits, and among those the least recently used. Writing an id again makes a new entry.
- An entry's size is the length of its value, and of its note if it has one. The two live and die together.
- Where the quotas do not fit the store, a write also holds its tenant to a share (see `shares`), at the cost of that
  tenant's entries alone. A share is kept for each tenant that has written or been tidied.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvfence.store.claims import Admission, Claim, Settlement
from kvfence.tenancy.scope import Scope

Clock = Callable[[], float]
"""Seconds since the epoch."""


class Found(NamedTuple):
    generation: bytes
    values: Sequence[bytes | None]
    """One for each id that was asked for."""
    reachable: bool = True
    admission: Admission | None = None
    """The answer to the claim, if there was one."""
    withheld: int = 0
    """The total size of the values, if that was more than the caller would take. Every value is then None."""


class Written(NamedTuple):
    stored: int = 0
    evicted: int = 0


@dataclass(frozen=True, slots=True)
class Holdings:
    entries: int = 0
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class Note:
    """Kept beside an entry, and listed in a feed from which other processes learn of it."""

    feed: str
    value: bytes


@dataclass(frozen=True, slots=True)
class Page:
    position: int
    notes: Sequence[tuple[str, bytes]] = ()
    """Each with its entry's id, oldest first."""
    more: bool = False


@dataclass(frozen=True, slots=True)
class Health:
    is_down: bool = False
    errors: int = 0
    cause: str = ""
    """Why it is down."""


class Store(Protocol):
    @property
    def health(self) -> Health: ...

    async def run(self) -> None:
        """Keeps this process and the store agreed on every tenant's newest generation, until it is cancelled."""

    async def begin(
        self, scope: Scope, ids: Sequence[str], claim: Claim | None = None, max_bytes: int | None = None
    ) -> Found:
        """Looks the ids up, and rules on the claim, for which no ids count as a miss.

        Values that total more than `max_bytes` are withheld, and do not count as used. The ruling is the same.
        A store that cannot be reached answers with misses, the last generation it saw, and this process's own count.
        """

    async def renew(self, scope: Scope, claim: Claim) -> None:
        """Keeps the claim's slot and lease from lapsing."""

    async def finish(
        self,
        scope: Scope,
        generation: bytes,
        entries: Mapping[str, bytes],
        note: Note | None = None,
        settlement: Settlement | None = None,
    ) -> Written:
        """Writes the entries, if the generation is still this one. A store that cannot be reached stores nothing."""

    async def notes(self, scope: Scope, generation: bytes, feed: str, after: int) -> Page:
        """The next few notes of a feed, from position 0 on. A store that cannot be reached has none."""

    async def tidy(self, scope: Scope) -> Holdings:
        """Holds all of the tenant's entries to its present policy. Raises `StoreUnavailableError`."""

    async def erase(self, scope: Scope) -> Holdings:
        """Replaces the tenant's generation, and returns what it then deleted. Raises `StoreUnavailableError`."""

    async def replicate(self, scope: Scope) -> tuple[int, int]:
        """Waits briefly. Returns how many of the store's replicas have every write so far, and how many should."""

    async def tally(self, scope: Scope, amounts: Mapping[str, int]) -> dict[str, int]:
        """Adds to the tenant's counts, and returns them. They go once it has been idle for a TTL."""

    async def close(self) -> None: ...
