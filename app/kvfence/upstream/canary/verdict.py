"""The channels that a canary checks, and its verdicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from kvfence.errors import UpstreamError

LEAK_FIX = (
    "Upgrade the engine, turn off its KV connector, remove a router that drops cache_salt, or correct `engine:`. "
    "Otherwise each tenant needs an engine of its own, named with dedicated_to."
)
ANY_LENGTH = 2**53


class Channel(StrEnum):
    PREFIX = "prefix"
    """The prefix cache, with the engine's own fence applied."""
    UNMARKED = "unmarked"
    """The prefix cache of an engine whose only fence is a marker, for prompts that cannot take one."""
    PUBLIC = "public"
    """The text after a public prefix, in requests that may read that prefix."""
    MEDIA = "media"
    GRAMMAR = "grammar"


class State(StrEnum):
    """The worst comes first."""

    LEAKING = "leaking"
    UNVERIFIED = "unverified"
    UNCACHED = "uncached"
    """Nothing was reused, even for its owner. That speaks only for prompts up to the length tried."""
    ISOLATED = "isolated"

    @property
    def strength(self) -> int:
        return list(State).index(self)


class Instrument(StrEnum):
    """How reuse was seen."""

    COUNT = "count"
    CLOCK = "clock"
    OTHER_ROUTE = "other route"
    """By the cached tokens that another route reports for this route's prompt."""


@dataclass(frozen=True, slots=True, repr=False)
class Watch:
    """A prompt that the engine holds for its owner, by which any process can see that a proof still stands."""

    seed: str
    owner: str
    """The owner's salt."""
    header_tokens: int
    hit_seconds: float
    miss_seconds: float

    def is_hit(self, seconds: float) -> bool:
        return seconds < (self.hit_seconds + self.miss_seconds) / 2


@dataclass(frozen=True, slots=True)
class CompileTimes:
    call_seconds: float
    """A call for one token, with no grammar."""
    compile_seconds: float
    """What the canary's own new pattern adds to that."""


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str
    is_weak: bool = False
    """Whether load may explain it, so that it must be repeated before it replaces a proof."""
    is_contained: bool = False
    """Whether the salt is lost, but plugins keep that from leaking."""
    words: int = 0
    """The length of the prompt that showed reuse."""
    pods: int = 0
    """How many ranks or pods stand behind the URL, each with caches of its own. Zero if they were not counted."""
    instrument: Instrument | None = None
    covers: int = 0
    """No prompt of up to this many tokens was reused for anyone."""
    grown_at: float = 0
    """When the check's costly part was last made: long prompts tried in vain, or a router's pods warmed."""
    watch: Watch | None = None
    times: CompileTimes | None = None

    @property
    def is_proof(self) -> bool:
        return self.state in (State.ISOLATED, State.UNCACHED)

    @property
    def is_unsettled(self) -> bool:
        """Whether the cause may soon be gone, so that it is worth checking again early."""
        return self.is_weak and not (self.grown_at or self.times or self.covers == ANY_LENGTH)

    def clears(self, tokens: int) -> bool:
        """Whether a prompt of this length cannot be reused for another caller."""
        return self.state is State.ISOLATED or 0 < tokens <= self.covers

    def overruled(self, reason: str | None) -> "Verdict":
        """Given a reason to distrust what was measured, only a leak still counts, and no prompt is cleared."""
        if reason is None or self.state is State.LEAKING:
            return self
        pods = pods_counted_by([self])
        return Verdict(State.UNVERIFIED, reason, words=self.words, pods=pods, grown_at=self.grown_at, times=self.times)


def pods_counted_by(verdicts: Iterable[Verdict]) -> int:
    """The clock counts too many under load."""
    return max((one.pods for one in verdicts if one.instrument is not Instrument.CLOCK), default=0)


def failed_verdict(error: UpstreamError) -> Verdict:
    reason = f"its call failed with {error.upstream_status or error.status}: {error.message[:300]}"
    return Verdict(State.UNVERIFIED, reason, is_weak=error.is_transient or error.status >= 500)
