"""What is learnt from one walk over a request body: where its text and media are, and what was left out."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import orjson

Json = dict[str, Any]


class Voice(Enum):
    """Whose text a passage is, which decides how far it is trusted."""

    OWN = "own"
    """The tenant's own: system and assistant turns, and tool definitions."""
    USER = "user"
    TOOL = "tool"
    RAW = "raw"
    """Goes to the model with no chat template around it."""


class Spot:
    """A place in a body."""

    __slots__ = ("holder", "key", "parent")

    def __init__(self, holder: Any, key: str | int, parent: "Spot | None" = None) -> None:
        self.holder = holder
        self.key = key
        self.parent = parent

    @property
    def path(self) -> str:
        if self.parent is None:
            return ""
        step = f"[{self.key}]" if isinstance(self.key, int) else f".{self.key}"
        return (self.parent.path + step).removeprefix(".")

    def read(self) -> str:
        text: str = self.holder[self.key]
        return text

    def write(self, text: str) -> None:
        self.holder[self.key] = text


class JsonSpot(Spot):
    """A free-form value, such as a schema, read as its JSON text so that its keys are seen too."""

    __slots__ = ()

    def read(self) -> str:
        return orjson.dumps(self.holder[self.key]).decode()

    def write(self, text: str) -> None:
        self.holder[self.key] = orjson.loads(text)


@dataclass(slots=True)
class Passage:
    """Text that a template renders in one run, though the client may have sent it in several parts."""

    voice: Voice
    spots: list[Spot]
    escaped: bool = False
    """It is JSON, whose escapes the engine decodes before rendering it."""


@dataclass(slots=True)
class Media:
    part: Json
    source: Spot
    """A URL, or inline data."""
    fetched: bool
    """The engine would have to fetch it."""


@dataclass(slots=True)
class Reading:
    passages: list[Passage] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    token_ids: int = 0
