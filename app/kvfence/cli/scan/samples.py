"""Reads what `kvfence scan` is given: plain text, a request body, or JSON Lines of either."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvfence.apis.base import Api
from kvfence.apis.call import parse_call
from kvfence.apis.content import FieldRef, Passage, RequestContent, TextSource
from kvfence.apis.jsontext import dump, load
from kvfence.apis.registry import APIS
from kvfence.errors import BadRequestError, ConfigError

MAX_INPUT_BYTES = 2**30
_TEXT_FIELDS = frozenset({"messages", "prompt", "input", "documents", "queries", "text_1", "data_1"})


@dataclass(frozen=True)
class SampleLine:
    number: int
    content: RequestContent | None = None
    fault: str | None = None


def decoded(raw: bytes) -> str:
    if len(raw) > MAX_INPUT_BYTES:
        raise ConfigError("The input is over 1 GiB. Scan it in parts.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ConfigError(f"The input is not UTF-8 or UTF-16 (at byte {error.start}). Save it as UTF-8.") from None


def is_json_lines(text: str) -> bool:
    opening = re.split("[\r\n]\\s*", text.strip(), maxsplit=2)[:2]
    return len(opening) == 2 and all(isinstance(_parsed(line), dict | str) for line in opening)


def one_sample(text: str) -> RequestContent:
    value = _parsed(text)
    is_request = isinstance(value, dict) and any(_fits(api, value) for api in APIS.values())
    return _as_request(value) if is_request else _as_user_text(text)


def lines_of(text: str) -> Iterator[SampleLine]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        try:
            yield SampleLine(number, _sample_in(_parsed(line)))
        except BadRequestError as error:
            yield SampleLine(number, fault=error.message)


def _sample_in(value: Any) -> RequestContent:
    if isinstance(value, dict):
        value = value.get("body", value)  # as in OpenAI's batch files
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        value = value["text"]
    if isinstance(value, str):
        return _as_user_text(value)
    return _as_request(value if isinstance(value, dict) else {})


def _as_request(body: dict[str, Any]) -> RequestContent:
    """Parses the body with the API that knows most of its fields, of those that accept it."""
    refusals = []
    for api in sorted(APIS.values(), key=lambda api: _misfit(api, body)):
        if _fits(api, body):
            try:
                return parse_call(api, dump({"model": "", "max_tokens": 1, **body})).content
            except BadRequestError as error:
                refusals.append(error)
    expected = 'It is not a JSON string, a request body, or an object with a "text" field.'
    raise refusals[0] if refusals else BadRequestError("invalid_json", expected)


def _misfit(api: Api, body: dict[str, Any]) -> tuple[int, bool]:
    """Embeddings take a conversation as `input` too, but one is far more often sent for a response."""
    has_turns = isinstance(items := body.get("input"), list) and any(isinstance(item, dict) for item in items)
    return len(body.keys() - api.body.fields.keys()), api.verbatim and has_turns


def _fits(api: Api, body: dict[str, Any]) -> bool:
    holds_text = not _TEXT_FIELDS.isdisjoint(body.keys() & api.body.fields.keys())
    return holds_text and set(api.body.required) <= {"model", "max_tokens", *body}


def _as_user_text(text: str) -> RequestContent:
    """Takes the text to follow a system prompt, which shows the most that the sanitizer would do to it."""
    ref = FieldRef({"text": text}, "text", FieldRef([], 0))
    return RequestContent([Passage(TextSource.USER, [ref])], has_system_text=True)


def _parsed(text: str) -> Any:
    try:
        return load(text)
    except (ValueError, RecursionError):
        return None
