"""The result of one walk over a request body: where its text and media are, and what was left out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from itertools import filterfalse
from typing import Any, NamedTuple

from msgspec import Raw, Struct, field

from kvfence.apis.jsontext import dump, load

Json = dict[str, Any]
MAX_DROPPED_NAMES = 16


class TextSource(Enum):
    """Whose text a passage is, which decides how far it is trusted."""

    OWN = "own"
    """The tenant's own: system and assistant turns, and tool definitions."""
    USER = "user"
    TOOL = "tool"
    RAW = "raw"
    """Goes to the model with no chat template around it."""


class FieldRef:
    """A reference to one field or array item of a request body."""

    __slots__ = ("holder", "key", "parent")

    def __init__(self, holder: Any, key: str | int, parent: "FieldRef | None" = None) -> None:
        self.holder = holder
        self.key = key
        self.parent = parent

    @property
    def path(self) -> str:
        if self.parent is None:
            return ""
        step = f"[{self.key}]" if isinstance(self.key, int) else f".{self.key}"
        return (self.parent.path + step).removeprefix(".")

    @property
    def pattern(self) -> str:
        """The path without its indexes, as `X-Kvfence-Dropped` and `extra_fields` write it."""
        if self.parent is None:
            return ""
        return (self.parent.pattern + ("[]" if isinstance(self.key, int) else f".{self.key}")).removeprefix(".")

    def read(self) -> str:
        text: str = self.holder[self.key]
        return text

    def write(self, text: str) -> None:
        self.holder[self.key] = text


class JsonFieldRef(FieldRef):
    """A free-form value, such as a schema, read as its JSON text so that its keys are seen too."""

    __slots__ = ()

    def read(self) -> str:
        return dump(self.holder[self.key]).decode()

    def write(self, text: str) -> None:
        self.holder[self.key] = load(text)


class Passage(Struct):
    """Text that a template renders in one run, though the client may have sent it in several parts."""

    text_source: TextSource
    refs: list[FieldRef]
    escaped: bool = False
    """True if the text is JSON, whose escapes the engine decodes before rendering it."""
    is_clean: bool = False
    """The sanitizer has neither found nor edited anything in it, in this request or in an earlier one."""


class SliceFacts(Struct, frozen=True, gc=False):
    """All that a request needs to know of a plain slice."""

    key: bytes
    """Stands for the slice in a cache key. It is the same however the client has spaced and ordered the JSON."""
    chars: int
    weight: int
    role: str | None
    type: str | None
    has_tool_text: bool


class Slice(Mapping[str, Any]):
    """A turn or tool in the client's own bytes (see `slices`). It is parsed only to read more than its role or type."""

    __slots__ = ("facts", "raw")

    def __init__(self, raw: Raw, facts: SliceFacts) -> None:
        self.raw = raw
        self.facts = facts

    def get(self, name: str, default: Any = None) -> Any:
        if name == "role":
            return self.facts.role or default
        if name == "type":
            return self.facts.type or default
        return parsed(self).get(name, default)

    def __getitem__(self, name: str) -> Any:
        return self.facts.role if name == "role" and self.facts.role else parsed(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(parsed(self))

    def __len__(self) -> int:
        return len(parsed(self))


def parsed(item: Json | Slice) -> Json:
    value: Json = load(item.raw) if isinstance(item, Slice) else item
    return value


def weight_of(texts: Sequence[str]) -> int:
    """In eighths of a token: two for an ASCII character, rising with the UTF-8 length to eight for CJK."""
    extra_bytes = sum([len(text.encode()) - len(text) for text in filterfalse(str.isascii, texts)])
    return 2 * sum(map(len, texts)) + 3 * extra_bytes


class MediaKind(Enum):
    IMAGE = "image"
    RECORDING = "recording"
    """Audio or video."""
    FILE = "file"


class Media(Struct):
    kind: MediaKind
    part: Json | None
    """The content part that receives the gateway's media id, if the API has a field for one."""
    source: FieldRef
    """A URL, or inline data."""
    fetched: bool
    """True if the source is a URL that the engine would have to fetch."""


class UnknownField(NamedTuple):
    ref: FieldRef
    kind: object
    """The `type` of the object that held the field."""
    value: object


class RequestContent(Struct):
    passages: list[Passage] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    """The turns and tools that are not parsed, and so have no passages."""
    system: list[Passage] = field(default_factory=list)
    """The passages that an engine may merge into one system turn."""
    stops: list[FieldRef] = field(default_factory=list)
    media: list[Media] = field(default_factory=list)
    unknown: list[UnknownField] = field(default_factory=list)
    dropped: dict[str, None] = field(default_factory=dict)
    """The ordered set of dropped field names that is reported to the client."""
    hosted_tools: list[Json] = field(default_factory=list)
    token_ids: int = 0
    verbatim: bool = False
    """The text is measured or scored, and not obeyed, so it is never edited."""
    has_system_text: bool = False
    """The client has sent instructions that a user's text could override."""
    extra_fields: Collection[str] = ()

    @property
    def has_tool_text(self) -> bool:
        in_passages = any(passage.text_source is TextSource.TOOL for passage in self.passages)
        return in_passages or any(one.facts.has_tool_text for one in self.slices)

    def add_dropped(self, name: str) -> None:
        if len(self.dropped) < MAX_DROPPED_NAMES:
            self.dropped[name] = None
