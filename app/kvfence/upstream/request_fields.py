"""The request fields that an engine knows, as its `/openapi.json` lists them."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvfence.protocol.apis import APIS
from kvfence.protocol.reading import Json

_MAX_DEPTH = 8

RequestFields = Mapping[tuple[str, str, str | None], object]
"""Each field's default, by its route, its path, and the `type` of the object that holds it."""


def request_fields(document: Json) -> RequestFields:
    fields = {}
    for route in APIS.keys() & document["paths"].keys():
        content = document["paths"][route].get("post", {}).get("requestBody", {}).get("content", {})
        for path, kind, default in _fields(content.get("application/json", {}).get("schema", {}), "", document, set()):
            fields[route, path, kind] = default
    return fields


def _fields(schema: Any, path: str, document: Json, seen: set[tuple[str, str]]) -> Iterator[tuple[str, Any, object]]:
    if type(schema) is not dict or path.count(".") > _MAX_DEPTH:
        return
    if (reference := schema.get("$ref")) and (reference, path) not in seen:
        seen.add((reference, path))
        yield from _fields(document["components"]["schemas"][reference.rpartition("/")[2]], path, document, seen)
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _fields(option, path, document, seen)
    if "items" in schema:
        yield from _fields(schema["items"], path + "[]", document, seen)
    properties = schema.get("properties", {})
    # Where one class serves many types, most of its fields mean nothing to any one of them, so none is matched.
    kind = properties.get("type", {}).get("const")
    for name, inner in properties.items():
        inner_path = f"{path}.{name}".removeprefix(".")
        yield inner_path, kind, inner.get("default") if type(inner) is dict else None
        yield from _fields(inner, inner_path, document, seen)
