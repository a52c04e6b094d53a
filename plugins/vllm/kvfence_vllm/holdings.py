"""Who holds what: a tenant's partition has periods, and a period has one prefix for each of its requests."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvfence_vllm.label import Label

LEAST_WARM_SECONDS, MOST_WARM_SECONDS = 300, 1800


@dataclass(eq=False, slots=True)
class Partition:
    weight: int
    reserved_tokens: int = 0
    reserved: int = 0
    """In blocks, as are the other counts."""
    running: int = 0
    warm: int = 0
    warm_prefixes: OrderedDict["Prefix", None] = field(default_factory=OrderedDict)
    """The least recently used is first."""
    warm_seconds: float = LEAST_WARM_SECONDS
    """How long an unused prefix stays warm. It grows for a tenant that is seen to come back after longer."""
    cached_tokens: int = 0
    """Of its idle blocks, warm or cold."""
    periods: dict[float, "Period"] = field(default_factory=dict)
    """Those that are not over, by their expiry."""
    share: int = 0
    withheld: int = 0
    heap_entry: int = -1

    @property
    def held(self) -> int:
        return self.running + self.warm


@dataclass(eq=False, slots=True)
class Period:
    """A tenant's requests and blocks that expire together."""

    label: Label
    partition: Partition
    is_over: bool = False
    prefixes: dict["Prefix", None] = field(default_factory=dict)
    """Those that have idle blocks."""


@dataclass(eq=False, slots=True)
class Prefix:
    """The blocks, of every group of layers, that one request was the last to use. They grow old together."""

    period: Period
    partition: Partition
    idle: dict[int, int] = field(default_factory=dict)
    """The tokens of prompt that each idle block counts for."""
    used_at: float = 0
    is_cold: bool = False
    is_sorted: bool = False
    """Whether `idle` is in the order of the prompt."""
