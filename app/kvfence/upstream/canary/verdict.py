"""The channels that a canary checks, and its verdicts."""

from dataclasses import dataclass
from enum import StrEnum

LEAK_FIX = "Upgrade the engine, turn off its KV connector, correct `engine:`, or use dedicated_to for each tenant."


class Channel(StrEnum):
    PREFIX = "prefix"
    """The prefix cache, with the engine's own fence applied."""
    UNMARKED = "unmarked"
    """The prefix cache, for prompts that cannot take a marker. It is checked by timing."""
    MEDIA = "media"
    GRAMMAR = "grammar"


class State(StrEnum):
    ISOLATED = "isolated"
    UNVERIFIED = "unverified"
    LEAKING = "leaking"


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str
    is_transient: bool = False
    """Whether the cause may soon be gone, so that it is worth checking again early."""
    unknown_model: bool = False
    pods: int = 0
    """How many ranks or pods stand behind the URL, each with caches of its own. Zero if they were not counted."""
    seconds: float = 0
    """How long the engine took over a new request of this kind."""
