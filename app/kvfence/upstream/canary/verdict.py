"""What a canary asks, and what it finds."""

from dataclasses import dataclass
from enum import StrEnum


class Channel(StrEnum):
    PREFIX = "prefix"
    """Prompts behind the engine's own fence."""
    UNMARKED = "unmarked"
    """Prompts that no marker fits, by the clock."""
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
    passing: bool = False
    """Its cause may soon be gone, so it is worth checking again early."""
    unknown_model: bool = False
    pods: int = 0
    """How many ranks or pods stand behind the URL, each with caches of its own. Zero if they were not counted."""
    seconds: float = 0
    """How long the engine took over a new request of this kind."""
