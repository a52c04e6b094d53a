"""The vocabulary in which an API says what a request may hold.

One walk over a body checks each value, leaves out what is not named, notes where the text and media are, and puts the
keys in the description's order. So nothing is forwarded unseen, and equal requests serialise to equal bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from kvfence.errors import BadRequestError
from kvfence.protocol.omissions import Omission, Treatment
from kvfence.protocol.reading import Json, JsonSpot, Media, MediaKind, Passage, Reading, Spot, UnknownField, Voice
from kvfence.protocol.unsafe import is_default

MAX_ITEMS = 100_000
MAX_FIELDS = 1000
MAX_NAME_CHARS = 64
INT64 = 2**63 - 1
_TYPE_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false", int: "an integer"}


def invalid(spot: Spot, expected: str) -> NoReturn:
    raise BadRequestError("invalid_value", f"'{spot.path}' must be {expected}.", spot.path)


def missing(path: str) -> NoReturn:
    raise BadRequestError("missing_field", f"'{path}' is required.", path)


def refuse(path: str, reason: str, lifted_by: str | None = None) -> NoReturn:
    remedy = f", or ask the operator to list '{lifted_by}' in extra_fields" if lifted_by else ""
    raise BadRequestError("field_refused", f"'{path}' is refused: {reason}. Send the request without it{remedy}.", path)


def _expect(kind: type, spot: Spot) -> Any:
    value = spot.holder[spot.key]
    if type(value) is not kind:
        invalid(spot, _TYPE_NAMES[kind])
    return value


class Shape(ABC):
    @abstractmethod
    def visit(self, spot: Spot, reading: Reading) -> None: ...

    @abstractmethod
    def schema(self) -> Json:
        """As JSON Schema."""


class Flag(Shape):
    def visit(self, spot: Spot, reading: Reading) -> None:
        _expect(bool, spot)

    def schema(self) -> Json:
        return {"type": "boolean"}


class Integer(Shape):
    def __init__(self, low: int = -INT64 - 1, high: int = INT64) -> None:
        self.low, self.high = low, high

    def visit(self, spot: Spot, reading: Reading) -> None:
        value = spot.holder[spot.key]
        if type(value) is float and value.is_integer():
            value = spot.holder[spot.key] = int(value)
        if type(value) is not int or not self.low <= value <= self.high:
            invalid(spot, f"an integer from {self.low} to {self.high}")

    def schema(self) -> Json:
        return {"type": "integer", "minimum": self.low, "maximum": self.high}


class Number(Shape):
    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def visit(self, spot: Spot, reading: Reading) -> None:
        value = spot.holder[spot.key]
        if type(value) not in (int, float) or not self.low <= value <= self.high:
            invalid(spot, f"a number from {self.low} to {self.high}")
        spot.holder[spot.key] = float(value)  # so that 0 and 0.0 are one request

    def schema(self) -> Json:
        return {"type": "number", "minimum": self.low, "maximum": self.high}


class Label(Shape):
    """A string that no template renders."""

    def __init__(self, longest: int = 4096) -> None:
        self.longest = longest

    def visit(self, spot: Spot, reading: Reading) -> None:
        if len(_expect(str, spot)) > self.longest:
            invalid(spot, f"at most {self.longest} characters long")

    def schema(self) -> Json:
        return {"type": "string", "maxLength": self.longest}


class OneOf(Shape):
    def __init__(self, *words: str) -> None:
        self.words = words

    def visit(self, spot: Spot, reading: Reading) -> None:
        if spot.holder[spot.key] not in self.words:
            invalid(spot, "one of: " + ", ".join(self.words))

    def schema(self) -> Json:
        return {"enum": list(self.words)}


class Text(Shape):
    """A string that the model may read."""

    def __init__(self, voice: Voice, escaped: bool = False) -> None:
        self.voice, self.escaped = voice, escaped

    def visit(self, spot: Spot, reading: Reading) -> None:
        _expect(str, spot)
        reading.passages.append(Passage(self.voice, [spot], self.escaped))

    def schema(self) -> Json:
        return {"type": "string"}


class FreeForm(Shape):
    """Any JSON, with its keys in the client's order. It has a voice if the model may read it."""

    def __init__(self, voice: Voice | None = None) -> None:
        self.voice = voice

    def visit(self, spot: Spot, reading: Reading) -> None:
        if self.voice:
            reading.passages.append(Passage(self.voice, [JsonSpot(spot.holder, spot.key, spot.parent)], escaped=True))

    def schema(self) -> Json:
        return {}


class ListOf(Shape):
    def __init__(self, item: Shape, fewest: int = 0, most: int = MAX_ITEMS) -> None:
        self.item, self.fewest, self.most = item, fewest, most

    def visit(self, spot: Spot, reading: Reading) -> None:
        items = _expect(list, spot)
        if not self.fewest <= len(items) <= self.most:
            invalid(spot, f"an array of {self.fewest} to {self.most} items")
        self.visit_items(items, spot, reading)

    def visit_items(self, items: list[Any], spot: Spot, reading: Reading) -> None:
        for index in range(len(items)):
            self.item.visit(Spot(items, index, spot), reading)

    def schema(self) -> Json:
        return {"type": "array", "items": self.item.schema(), "minItems": self.fewest, "maxItems": self.most}


class Parts(ListOf):
    """Parts whose texts a template may join with nothing in between."""

    def visit(self, spot: Spot, reading: Reading) -> None:
        first = len(reading.passages)
        super().visit(spot, reading)
        runs: dict[Voice, Passage] = {}
        apart = []
        for passage in reading.passages[first:]:
            if passage.escaped:
                apart.append(passage)
            else:
                runs.setdefault(passage.voice, Passage(passage.voice, [])).spots.extend(passage.spots)
        reading.passages[first:] = [*runs.values(), *apart]


class Either(Shape):
    """A string or an array, say: the shape is chosen by the value's type."""

    def __init__(self, by_type: Mapping[type, Shape]) -> None:
        self.by_type = by_type

    def visit(self, spot: Spot, reading: Reading) -> None:
        shape = self.by_type.get(type(spot.holder[spot.key]))
        if shape is None:
            invalid(spot, " or ".join(_TYPE_NAMES[kind] for kind in self.by_type))
        shape.visit(spot, reading)

    def schema(self) -> Json:
        return {"anyOf": [shape.schema() for shape in self.by_type.values()]}


class Record(Shape):
    """An object. A null field counts as absent unless it is `nullable`."""

    def __init__(
        self,
        fields: Mapping[str, Shape],
        required: Iterable[str] = (),
        nullable: Iterable[str] = (),
        omitted: Mapping[str, Omission] | None = None,
    ) -> None:
        self.fields = fields
        self.required = tuple(required)
        self.nullable = frozenset(nullable)
        self.omitted = omitted or {}
        self._names = frozenset(fields)

    def visit(self, spot: Spot, reading: Reading) -> None:
        given = _expect(dict, spot)
        kept: Json = {}
        spot.holder[spot.key] = kept
        extras = () if self._names.issuperset(given) else self._sort_out(given, spot, reading)
        for name in filter(given.__contains__, self.fields):
            if given[name] is not None:
                kept[name] = given[name]
                self.fields[name].visit(Spot(kept, name, spot), reading)
            elif name in self.nullable:
                kept[name] = None
        for name in extras:
            kept[name] = given[name]
            # Nothing says what a template does with it, so it is trusted no more than a tool's result.
            FreeForm(Voice.TOOL).visit(Spot(kept, name, spot), reading)
        for name in self.required:
            if name not in kept:
                missing(Spot(kept, name, spot).path)

    def omission_of(self, name: str) -> Omission | None:
        return self.omitted.get(name)

    def _sort_out(self, given: Json, spot: Spot, reading: Reading) -> list[str]:
        """Deals with the fields that have no shape, and returns those that `extra_fields` admits."""
        if len(given) > MAX_FIELDS:
            raise BadRequestError("too_many_fields", f"An object has over {MAX_FIELDS} fields.", spot.path or None)
        extras = []
        for name, value in given.items():
            if value is None or name in self._names:
                continue
            place, omission = Spot(given, name[:MAX_NAME_CHARS], spot), self.omission_of(name)
            if reading.extra_fields and place.pattern in reading.extra_fields and (not omission or omission.liftable):
                extras.append(name)
            elif not is_default(name, value):
                _leave_out(UnknownField(place, given.get("type"), value), omission, reading)
        return sorted(extras)

    def schema(self) -> Json:
        properties = {name: shape.schema() for name, shape in self.fields.items()}
        return {"type": "object", "properties": properties, "required": list(self.required)}


def _leave_out(field: UnknownField, omission: Omission | None, reading: Reading) -> None:
    if omission is None:
        if len(reading.unknown) < MAX_FIELDS:
            reading.unknown.append(field)
            reading.note_dropped(field.spot.pattern)
    elif omission.treatment is Treatment.REFUSED:
        refuse(field.spot.path, omission.reason, field.spot.pattern if omission.liftable else None)
    elif omission.treatment is Treatment.NAMED:
        reading.note_dropped(field.spot.pattern)


class Tagged(Shape):
    """Objects that are told apart by one field, such as `role` or `type`."""

    def __init__(self, tag: str, kinds: Mapping[str, Shape], default: str | None = None, otherwise: str = "") -> None:
        """`otherwise` is the reason with which any other kind is refused by name."""
        self.tag, self.kinds, self.default, self.otherwise = tag, kinds, default, otherwise

    def visit(self, spot: Spot, reading: Reading) -> None:
        given = _expect(dict, spot)
        kind = given.get(self.tag) or self.default
        if type(kind) is str and kind not in self.kinds and self.otherwise and kind[:64].isidentifier():
            refuse(f"{spot.path}.{self.tag}={kind[:64]}", self.otherwise)
        if type(kind) is not str or kind not in self.kinds:
            invalid(Spot(given, self.tag, spot), "one of: " + ", ".join(self.kinds))
        self.kinds[kind].visit(spot, reading)

    def schema(self) -> Json:
        default, needs_tag = self.kinds.get(self.default or ""), {"allOf": [{"required": [self.tag]}]}
        kinds = dict.fromkeys(self.kinds.values())
        return {"anyOf": [kind.schema() if kind is default else kind.schema() | needs_tag for kind in kinds]}


class MediaPart(Shape):
    """A part that holds an image or the like at one of the dotted paths in `sources`.

    Unless it is `inline`, a source is a URL. `file_data` may also be bare Base64, which has no colon.
    """

    def __init__(
        self, kind: MediaKind, record: Record, *sources: str, inline: bool = False, takes_id: bool = True
    ) -> None:
        self.kind, self.record, self.inline = kind, record, inline
        self.takes_id = takes_id and kind is not MediaKind.FILE
        self._sources = [source.split(".") for source in sources]

    def visit(self, spot: Spot, reading: Reading) -> None:
        self.record.visit(spot, reading)
        part = spot.holder[spot.key]
        for steps in self._sources:
            source = spot
            for name in steps:
                source = Spot(source.holder[source.key], name, source)
            if source.key in source.holder:
                reading.media.append(
                    Media(self.kind, part if self.takes_id else None, source, self._is_fetched(source))
                )

    def _is_fetched(self, source: Spot) -> bool:
        is_bare_data = source.key == "file_data" and ":" not in source.read()
        return not (self.inline or is_bare_data or source.read().startswith("data:"))

    def schema(self) -> Json:
        return self.record.schema()


def tagged(tag: str, *kinds: Record | MediaPart, **options: Any) -> Tagged:
    """Each kind says which values of the tag are its own."""
    by_word = {}
    for kind in kinds:
        words = (kind.record if isinstance(kind, MediaPart) else kind).fields[tag]
        assert isinstance(words, OneOf)
        by_word.update(dict.fromkeys(words.words, kind))
    return Tagged(tag, by_word, **options)


def typed(kind: str, fields: Mapping[str, Shape], **options: Any) -> Record:
    """A record whose `type` field is `kind`."""
    return Record({"type": OneOf(kind), **fields}, **options)
