"""Compares an API's description with somebody else's JSON Schema for the same route."""

import re
import types
import typing
from typing import get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from kvfence.apis import shapes
from kvfence.apis.tools import ClientTool

HOSTED = re.compile(
    r"(web_search|web_fetch|file_search|code_interpreter|image_generation|clock|mcp|program|advisor|server_tool_use"
    r"|(bash_|text_editor_)?code_execution|tool_search_tool|container|configuration_update|fallback"
    r"|video_read|video_metadata|input_video_reference|item_reference|file)(_\w+|matic_tool_calling)?"
)
"""The kinds of tool, item and part that docs/fields.md gives as the provider's own."""


def schema_of(kind, within=()):
    """As much of an SDK's type as matters here: its fields, its options and its fixed words."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind) and kind not in within:
        return {"properties": {name: schema_of(one, (*within, kind)) for name, one in get_type_hints(kind).items()}}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [schema_of(one, within) for one in arguments]}
    return {"items": schema_of(arguments[0], within)} if len(arguments) == 1 else {}


def _options(schema, components):
    if "$ref" in schema:
        return _options(components[schema["$ref"].rpartition("/")[2]], components)
    inner = schema.get("anyOf") or schema.get("oneOf")
    return [one for option in inner for one in _options(option, components)] if inner else [schema]


def _words(schema, components):
    return [word for one in _options(schema, components) for word in one.get("enum", [one.get("const")]) if word]


class Comparison:
    """`unknown` are the fields and words that the description says nothing of. `left_out` are kinds of object."""

    def __init__(self, shape, schema, components=None):
        self.unknown, self.left_out, self._components = set(), set(), components
        self._compare(shape, schema, "")

    def _compare(self, shape, schema, path):
        for option in _options(schema, self._components):
            if isinstance(shape, shapes.OneOf):
                self.unknown |= {
                    f"{path}={word}" for word in _words(option, self._components) if word not in shape.words
                }
            elif isinstance(shape, shapes.Either):
                self._either(shape, option, path)
            elif isinstance(shape, shapes.ListOf) and "items" in option:
                self._compare(shape.item, option["items"], path + "[]")
            elif "properties" in option:
                self._object(shape, option, path)

    def _either(self, shape, option, path):
        kind = list if "items" in option else dict if "properties" in option else str
        if kind in shape.by_type:
            self._compare(shape.by_type[kind], option, path)
        elif kind is not str:
            self.unknown.add(f"{path} as {kind.__name__}")

    def _tool(self, shape, option, path):
        kinds = _words(option["properties"].get("type", {}), self._components)
        hosted = [kind for kind in kinds if shape.is_hosted({"type": kind, "execution": "client"})]
        self.left_out.update(hosted)
        if not hosted:
            self._object(shape.shape, option, path)

    def _object(self, shape, option, path):
        if isinstance(shape, shapes.MediaPart):
            self._object(shape.record, option, path)
        elif isinstance(shape, ClientTool):
            self._tool(shape, option, path)
        elif isinstance(shape, shapes.Tagged):
            self._tagged(shape, option, path)
        elif isinstance(shape, shapes.Record):
            for name, inner in option["properties"].items():
                if name in shape.fields:
                    self._compare(shape.fields[name], inner, f"{path}.{name}")
                elif not shape.omission_of(name):
                    self.unknown.add(f"{path}.{name}")

    def _tagged(self, shape, option, path):
        """An object that does not fix its tag is compared with every kind, of which one has to know each field."""
        words = _words(option["properties"].get(shape.tag, {}), self._components)
        self.left_out.update(word for word in words if word not in shape.kinds)
        kinds = [shape.kinds[word] for word in words or shape.kinds if word in shape.kinds]
        untagged = {"properties": {name: one for name, one in option["properties"].items() if name != shape.tag}}
        comparisons = [Comparison(kind, untagged, self._components) for kind in kinds]
        self.left_out.update(*(one.left_out for one in comparisons))
        if comparisons:
            label = f"({'|'.join(words)})" if words else ""
            self.unknown |= {path + label + name for name in set.intersection(*(one.unknown for one in comparisons))}
