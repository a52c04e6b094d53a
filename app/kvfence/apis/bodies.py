"""Splits a request body into its fields and parses them, within limits on what that may cost."""

import codecs
import re
from typing import Any

import msgspec
from msgspec import Raw

from kvfence.apis.jsontext import items_of, levels_of, load, may_nest_deeper, members_of
from kvfence.apis.shapes import MAX_FIELDS, too_many_fields
from kvfence.errors import BadRequestError

MAX_DEPTH = 64
MAX_KEY_CHARS = 2**16 - 1
MAX_VALUES = 2_500_000
"""Room for the longest prompt that the default policy takes, given as token ids."""
MAX_STRINGS_AND_CONTAINERS = 600_000
BODY_COPIES = 6
"""Peak memory as a multiple of the body's size: one emoji makes a string take four bytes a character."""
SHORT_BODY_BYTES = 512 * 2**10
"""A body of up to this size cannot have too many values, and is quick to split whatever it holds."""

# Measured on CPython, including the field references that point to each text of a request.
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES = 40, 120, 240
_WINDOW_BYTES = 64 * 2**10
_SLACK_BYTES = 4 * 2**10
# Converting an integer takes time by the square of its length, so each 100 digits in a row count as many values.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_RUN, _VALUES_PER_LONG_RUN = b"0" * 100, 1000
_MALFORMED = re.compile(r"JSON is malformed: (?P<cause>.*) \(byte (?P<position>[0-9]+)\)")
_HALF_A_PAIR = re.compile(rb"\\u[dD][89abAB]..[^\\]")

RawFields = dict[str, Raw]


def body_cost(raw: bytes | Raw) -> int:
    """The bytes that it takes to parse, check and forward this JSON. Raises if it has too many values."""
    copies = BODY_COPIES * len(raw)
    # Counting the marks inside strings too is far quicker, and costs little where there are few.
    if len(raw) <= SHORT_BODY_BYTES and (at_most := _parsed_bytes(*_marks_in(bytes(raw)))) <= copies + _SLACK_BYTES:
        return copies + at_most
    commas, quotes, containers = _marks_outside_strings(memoryview(raw))
    if commas > MAX_VALUES or quotes // 2 + containers > MAX_STRINGS_AND_CONTAINERS:
        limits = f"{MAX_VALUES} values, or over {MAX_STRINGS_AND_CONTAINERS} keys, strings, arrays and objects"
        raise BadRequestError("too_many_values", f"The body has over {limits}. Send less.")
    return copies + _parsed_bytes(commas, quotes, containers)


def _parsed_bytes(commas: int, quotes: int, containers: int) -> int:
    return _VALUE_BYTES * commas + _STRING_BYTES * (quotes // 2) + _CONTAINER_BYTES * containers


def _marks_in(raw: bytes) -> tuple[int, int, int]:
    return raw.count(b","), raw.count(b'"'), raw.count(b"[") + raw.count(b"{")


def _marks_outside_strings(raw: memoryview) -> tuple[int, int, int]:
    """Goes a window at a time, since each call holds the interpreter."""
    commas = quotes = containers = 0
    escaping = b""
    for start in range(0, len(raw), _WINDOW_BYTES):
        window = escaping + raw[start : start + _WINDOW_BYTES]
        if b"\\" in window:
            window = window.replace(b"\\\\", b"").replace(b'\\"', b"")
        escaping = b"\\" if window.endswith(b"\\") else b""
        stretches = window.split(b'"') if b'"' in window else [window]
        outside = b"".join(stretches[quotes % 2 :: 2])
        more_commas, _, more_containers = _marks_in(outside)
        commas += more_commas + _VALUES_PER_LONG_RUN * outside.translate(_DIGITS_AS_ZEROS).count(_LONG_RUN)
        containers += more_containers
        quotes += len(stretches) - 1
    return commas, quotes, containers


def split_body(raw: bytes) -> RawFields:
    """Checks the syntax of the whole body, and parses none of its values. They are views of `raw`."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        fields = members_of(raw)
    except msgspec.ValidationError:
        raise BadRequestError("invalid_json", "The body must be a JSON object.") from None
    except (ValueError, RecursionError) as error:
        raise _explain(raw, error) from None
    if len(fields) > MAX_FIELDS:
        too_many_fields(None)
    return fields


def split_array(raw: Raw) -> list[Raw]:
    try:
        return items_of(raw)
    except RecursionError:
        raise _too_deep() from None


def load_part(raw: bytes | Raw, depth: int) -> Any:
    """Parses a value that has `depth` arrays and objects of the body around it."""
    try:
        value = load(raw)
    except (ValueError, RecursionError) as error:
        raise _explain(bytes(raw), error) from None
    if may_nest_deeper(raw, MAX_DEPTH - depth):
        for inner_depth, level in enumerate(levels_of(value), depth + 1):
            if inner_depth > MAX_DEPTH:
                raise _too_deep()
            if len(raw) > MAX_KEY_CHARS:
                _require_short_keys(level)
    return value


def _require_short_keys(level: list[Any]) -> None:
    if any(max(map(len, holder)) > MAX_KEY_CHARS for holder in level if holder and type(holder) is dict):
        raise _invalid(f"a key is longer than {MAX_KEY_CHARS} characters")


def _explain(raw: bytes, error: Exception) -> BadRequestError:
    if not raw or raw.isspace():
        return BadRequestError("invalid_json", "The body is empty. Send a JSON object.")
    if isinstance(error, RecursionError):
        return _too_deep()
    if isinstance(error, UnicodeError) or "UTF-8" in str(error) or b"\0" in raw[:4]:
        return BadRequestError("invalid_json", "The body is not valid UTF-8. Send JSON encoded as UTF-8.")
    if isinstance(error, msgspec.ValidationError):
        return _invalid("a number is too large")
    fault = _MALFORMED.fullmatch(str(error))
    at = int(fault["position"]) if fault else len(raw)
    if _HALF_A_PAIR.search(raw, max(at - 12, 0), at + 2):
        return _invalid("a string holds half of a surrogate pair")
    is_not_a_number = raw[max(at - 1, 0) : at + 10].lstrip(b":-[, ").startswith((b"NaN", b"Infinity"))
    cause = "JSON has no NaN or Infinity" if is_not_a_number else fault["cause"] if fault else "unexpected end of data"
    line = raw.count(b"\n", 0, at) + 1
    column = at - raw.rfind(b"\n", 0, at)
    return _invalid(f"{cause} (line {line}, column {column})")


def _invalid(cause: str) -> BadRequestError:
    return BadRequestError("invalid_json", f"The body is not valid JSON: {cause}.")


def _too_deep() -> BadRequestError:
    return BadRequestError("too_deep", f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
