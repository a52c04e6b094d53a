"""What vLLM's media and grammar caches know a request by, on each API. The salt is no part of it."""

import base64
from collections.abc import Iterator
from typing import Any

import orjson

_FILE_FIELDS = ("image_url", "video_url", "audio_url", "input_audio")


def media_keys(content: Any) -> Iterator[bytes]:
    """One for each file in these messages or parts, with those inside a tool's result."""
    for part in _items(content):
        if _field(part, "type") == "image":
            # This is the Messages form, from which vLLM takes no `uuid`.
            yield _file_key(_field(part, "source"))
        elif file := _field(part, *_FILE_FIELDS):
            yield b"uuid:" + orjson.dumps(part["uuid"]) if part.get("uuid") else _file_key(file)
        else:
            yield from media_keys(_field(part, "content", "output"))


def grammar_keys(body: dict[str, Any]) -> list[bytes]:
    """One for the grammar that the request needs, if it needs any."""
    grammar = _forced_tools(body) or _output_schema(body) or _structured_output(body)
    return [orjson.dumps(grammar)] if grammar else []


def _file_key(file: Any) -> bytes:
    text = str(_field(file, "url", "data") or file)
    try:
        return b"file:" + base64.b64decode(text.rpartition(";base64,")[2], validate=True)
    except ValueError:
        # Nothing is fetched, so a URL stands for its file.
        return b"url:" + text.encode()


def _output_schema(body: dict[str, Any]) -> Any:
    form = _field(body, "response_format", "output_format") or _field(_field(body, "text", "output_config"), "format")
    if _field(form, "type") == "json_object":
        return {"type": "object"}
    return _field(_field(form, "json_schema") or form, "schema")


def _structured_output(body: dict[str, Any]) -> Any:
    return _field(body.get("structured_outputs"), "json", "regex", "choice", "grammar", "structural_tag")


def _forced_tools(body: dict[str, Any]) -> list[Any]:
    """The schemas of the tools, where a call is forced or strict."""
    functions = [_field(tool, "function") or tool for tool in _items(body.get("tools"))]
    choice = _field(body.get("tool_choice"), "type") or body.get("tool_choice") or "auto"
    if choice == "none" or (choice == "auto" and not any(_field(function, "strict") for function in functions)):
        return []
    return [_field(function, "parameters", "input_schema") for function in functions]


def _field(value: Any, *names: str) -> Any:
    """The first of these that is set. A value that is no object has none."""
    return next(filter(None, map(value.get, names)), None) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
