"""The vocabulary in which an API says what a request may hold.

One walk over a body checks each value, leaves out what is not named, notes where the text and media are, and puts the
keys in the description's order. So nothing is forwarded unseen, and equal requests serialise to equal bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from kvfence.apis.content import (
    FieldRef,
    Json,
    JsonFieldRef,
    Media,
    MediaKind,
    Passage,
    RequestContent,
    Slice,
    TextSource,
    UnknownField,
)
from kvfence.apis.omissions import Omission, Treatment, is_default
from kvfence.errors import BadRequestError

MAX_ITEMS = 100_000
MAX_FIELDS = 1000
MAX_NAME_CHARS = 64
INT64 = 2**63 - 1
_TYPE_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false", int: "an integer"}


def invalid(ref: FieldRef, expected: str) -> NoReturn:
    raise BadRequestError("invalid_value", f"'{ref.path}' must be {expected}.", ref.path)


def missing(path: str) -> NoReturn:
    raise BadRequestError("missing_field", f"'{path}' is required.", path)


def too_many_fields(path: str | None) -> NoReturn:
    raise BadRequestError("too_many_fields", f"An object has over {MAX_FIELDS} fields.", path)


def refuse(path: str, reason: str, lifted_by: str | None = None) -> NoReturn:
    remedy = f", or ask the operator to list '{lifted_by}' in extra_fields" if lifted_by else ""
    raise BadRequestError("field_refused", f"'{path}' is refused: {reason}. Send the request without it{remedy}.", path)


def _expect(kind: type, ref: FieldRef) -> Any:
    value = ref.holder[ref.key]
    if type(value) is not kind:
        invalid(ref, _TYPE_NAMES[kind])
    return value


class Shape(ABC):
    @abstractmethod
    def visit(self, ref: FieldRef, content: RequestContent) -> None: ...

    @abstractmethod
    def schema(self) -> Json:
        """Returns this shape as JSON Schema."""


class Flag(Shape):
    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        _expect(bool, ref)

    def schema(self) -> Json:
        return {"type": "boolean"}


class Integer(Shape):
    def __init__(self, low: int = -INT64 - 1, high: int = INT64) -> None:
        self.low, self.high = low, high

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        value = ref.holder[ref.key]
        if type(value) is float and value.is_integer():
            value = ref.holder[ref.key] = int(value)
        if type(value) is not int or not self.low <= value <= self.high:
            invalid(ref, f"an integer from {self.low} to {self.high}")

    def schema(self) -> Json:
        return {"type": "integer", "minimum": self.low, "maximum": self.high}


class Number(Shape):
    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        value = ref.holder[ref.key]
        if type(value) not in (int, float) or not self.low <= value <= self.high:
            invalid(ref, f"a number from {self.low} to {self.high}")
        ref.holder[ref.key] = float(value)  # so that 0 and 0.0 are one request

    def schema(self) -> Json:
        return {"type": "number", "minimum": self.low, "maximum": self.high}


class Label(Shape):
    """A string that no template renders."""

    def __init__(self, longest: int = 4096) -> None:
        self.longest = longest

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        if len(_expect(str, ref)) > self.longest:
            invalid(ref, f"at most {self.longest} characters long")

    def schema(self) -> Json:
        return {"type": "string", "maxLength": self.longest}


class OneOf(Shape):
    def __init__(self, *words: str) -> None:
        self.words = words

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        if ref.holder[ref.key] not in self.words:
            invalid(ref, "one of: " + ", ".join(self.words))

    def schema(self) -> Json:
        return {"enum": list(self.words)}


class Text(Shape):
    """A string that the model may read."""

    def __init__(self, text_source: TextSource, escaped: bool = False) -> None:
        self.text_source, self.escaped = text_source, escaped

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        _expect(str, ref)
        content.passages.append(Passage(self.text_source, [ref], self.escaped))

    def schema(self) -> Json:
        return {"type": "string"}


class FreeForm(Shape):
    """Any JSON, with its keys in the client's order. Give a `text_source` if the model may read the value."""

    def __init__(self, text_source: TextSource | None = None) -> None:
        self.text_source = text_source

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        if self.text_source:
            content.passages.append(
                Passage(self.text_source, [JsonFieldRef(ref.holder, ref.key, ref.parent)], escaped=True)
            )

    def schema(self) -> Json:
        return {}


class ListOf(Shape):
    def __init__(self, item: Shape, fewest: int = 0, most: int = MAX_ITEMS) -> None:
        self.item, self.fewest, self.most = item, fewest, most

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        items = _expect(list, ref)
        if not self.fewest <= len(items) <= self.most:
            invalid(ref, f"an array of {self.fewest} to {self.most} items")
        self.visit_items(items, ref, content)

    def visit_items(self, items: list[Any], ref: FieldRef, content: RequestContent) -> None:
        for index, item in enumerate(items):
            if type(item) is Slice:
                content.slices.append(item)
            else:
                self.item.visit(FieldRef(items, index, ref), content)

    def schema(self) -> Json:
        return {"type": "array", "items": self.item.schema(), "minItems": self.fewest, "maxItems": self.most}


class Parts(ListOf):
    """Parts whose texts a template may join with nothing in between."""

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        first = len(content.passages)
        super().visit(ref, content)
        runs: dict[TextSource, Passage] = {}
        apart = []
        for passage in content.passages[first:]:
            if passage.escaped:
                apart.append(passage)
            else:
                runs.setdefault(passage.text_source, Passage(passage.text_source, [])).refs.extend(passage.refs)
        content.passages[first:] = [*runs.values(), *apart]


class Either(Shape):
    """A choice of shapes, made by the value's type, such as a string or an array."""

    def __init__(self, by_type: Mapping[type, Shape]) -> None:
        self.by_type = by_type

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        shape = self.by_type.get(type(ref.holder[ref.key]))
        if shape is None:
            invalid(ref, " or ".join(_TYPE_NAMES[kind] for kind in self.by_type))
        shape.visit(ref, content)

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
        self._rank = {name: rank for rank, name in enumerate(fields)}.__getitem__

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        given = _expect(dict, ref)
        kept: Json = {}
        ref.holder[ref.key] = kept
        extras = () if self._names.issuperset(given) else self._filter_unknown(given, ref, content)
        for name in sorted(self._names.intersection(given), key=self._rank):
            if given[name] is not None:
                kept[name] = given[name]
                self.fields[name].visit(FieldRef(kept, name, ref), content)
            elif name in self.nullable:
                kept[name] = None
        for name in extras:
            kept[name] = given[name]
            # A template could do anything with an extra field, so it is trusted no more than a tool's result.
            FreeForm(TextSource.TOOL).visit(FieldRef(kept, name, ref), content)
        for name in self.required:
            if name not in kept:
                missing(FieldRef(kept, name, ref).path)

    def omission_of(self, name: str) -> Omission | None:
        return self.omitted.get(name)

    def _filter_unknown(self, given: Json, ref: FieldRef, content: RequestContent) -> list[str]:
        """Deals with the fields that have no shape, and returns those that `extra_fields` admits."""
        if len(given) > MAX_FIELDS:
            too_many_fields(ref.path or None)
        extras = []
        for name, value in given.items():
            if value is None or name in self._names:
                continue
            place, omission = FieldRef(given, name[:MAX_NAME_CHARS], ref), self.omission_of(name)
            if (
                content.extra_fields
                and place.pattern in content.extra_fields
                and (not omission or omission.overridable)
            ):
                extras.append(name)
            elif not is_default(name, value):
                _leave_out(UnknownField(place, given.get("type"), value), omission, content)
        return sorted(extras)

    def schema(self) -> Json:
        properties = {name: shape.schema() for name, shape in self.fields.items()}
        return {"type": "object", "properties": properties, "required": list(self.required)}


def _leave_out(field: UnknownField, omission: Omission | None, content: RequestContent) -> None:
    if omission is None:
        if len(content.unknown) < MAX_FIELDS:
            content.unknown.append(field)
            content.add_dropped(field.ref.pattern)
    elif omission.treatment is Treatment.REFUSED:
        refuse(field.ref.path, omission.reason, field.ref.pattern if omission.overridable else None)
    elif omission.treatment is Treatment.NAMED:
        content.add_dropped(field.ref.pattern)


class Tagged(Shape):
    """Objects that are told apart by one field, such as `role` or `type`."""

    def __init__(self, tag: str, kinds: Mapping[str, Shape], default: str | None = None, otherwise: str = "") -> None:
        """`otherwise` is the reason with which any other kind is refused by name."""
        self.tag, self.kinds, self.default, self.otherwise = tag, kinds, default, otherwise

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        given = _expect(dict, ref)
        kind = given.get(self.tag) or self.default
        if type(kind) is str and kind not in self.kinds and self.otherwise and kind[:64].isidentifier():
            refuse(f"{ref.path}.{self.tag}={kind[:64]}", self.otherwise)
        if type(kind) is not str or kind not in self.kinds:
            invalid(FieldRef(given, self.tag, ref), "one of: " + ", ".join(self.kinds))
        self.kinds[kind].visit(ref, content)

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

    def visit(self, ref: FieldRef, content: RequestContent) -> None:
        self.record.visit(ref, content)
        part = ref.holder[ref.key]
        for steps in self._sources:
            source = ref
            for name in steps:
                source = FieldRef(source.holder[source.key], name, source)
            if source.key in source.holder:
                content.media.append(
                    Media(self.kind, part if self.takes_id else None, source, self._is_fetched(source))
                )

    def _is_fetched(self, source: FieldRef) -> bool:
        is_bare_data = source.key == "file_data" and ":" not in source.read()
        return not (self.inline or is_bare_data or source.read().startswith("data:"))

    def schema(self) -> Json:
        return self.record.schema()


def tagged(tag: str, *kinds: Record | MediaPart, **options: Any) -> Tagged:
    """Builds a `Tagged` from records, each of which lists its tag values in a `OneOf` field."""
    by_word = {}
    for kind in kinds:
        words = (kind.record if isinstance(kind, MediaPart) else kind).fields[tag]
        assert isinstance(words, OneOf)
        by_word.update(dict.fromkeys(words.words, kind))
    return Tagged(tag, by_word, **options)


def typed(kind: str, fields: Mapping[str, Shape], **options: Any) -> Record:
    return Record({"type": OneOf(kind), **fields}, **options)
