"""Decodes a JSON request body, and estimates beforehand the memory that this takes."""

import codecs
from typing import Self

from kvfence.apis.content import Json
from kvfence.apis.json_pieces import PIECE_BYTES, MalformedError, load_json, marks_if_sparse, nests_deeper
from kvfence.errors import BadRequestError

_WINDOW_BYTES = 64 * 2**10
# Measured on CPython, including the field references that point to each text of a request.
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES = 40, 120, 240
MAX_DEPTH = 64
MAX_VALUES = 2_500_000
"""Room for the longest prompt that the default policy takes, given as token ids."""
MAX_STRINGS_AND_CONTAINERS = 600_000
BODY_COPIES = 6
"""Peak memory as a multiple of the body's size: one emoji makes a string take four bytes a character."""


class JsonSize:
    """Counts the values in JSON that may arrive in chunks. Keys count as strings."""

    def __init__(self) -> None:
        self.commas = self.containers = self._quotes = 0
        self._escaping = b""

    @property
    def strings(self) -> int:
        return self._quotes // 2

    @property
    def parsed_bytes(self) -> int:
        """The memory of the parsed objects, not counting the characters of their strings."""
        return _parsed_bytes(self.commas, self.strings, self.containers)

    def feed(self, raw: bytes | bytearray) -> Self:
        for start in range(0, len(raw), _WINDOW_BYTES):
            self._count(self._escaping + raw[start : start + _WINDOW_BYTES])
        return self

    def _count(self, window: bytes) -> None:
        if b"\\" in window:
            window = window.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping = b"\\" if window.endswith(b"\\") else b""
        stretches = window.split(b'"')
        outside_strings = b"".join(stretches[self._quotes % 2 :: 2])
        self._quotes += len(stretches) - 1
        self.commas += outside_strings.count(b",")
        self.containers += outside_strings.count(b"[") + outside_strings.count(b"{")


def _parsed_bytes(commas: int, strings: int, containers: int) -> int:
    return _VALUE_BYTES * commas + _STRING_BYTES * strings + _CONTAINER_BYTES * containers


def body_cost(raw: bytes | bytearray) -> int:
    """The bytes that it takes to parse, check and forward this body. Raises if it has too many values."""
    if (marks := marks_if_sparse(raw)) is not None:
        # Counting the marks inside strings too is far quicker, and costs little where there are few.
        at_most = _parsed_bytes(marks.count(b","), marks.count(b'"') // 2, marks.count(b"[") + marks.count(b"{"))
        if at_most <= BODY_COPIES * len(raw):
            return BODY_COPIES * len(raw) + at_most
    size = JsonSize().feed(raw)
    if size.commas > MAX_VALUES or size.strings + size.containers > MAX_STRINGS_AND_CONTAINERS:
        limits = f"{MAX_VALUES} values, or over {MAX_STRINGS_AND_CONTAINERS} keys, strings, arrays and objects"
        raise BadRequestError("too_many_values", f"The body has over {limits}. Send less.")
    return BODY_COPIES * len(raw) + size.parsed_bytes


def decode_body(raw: bytes | bytearray) -> Json:
    if raw.startswith(codecs.BOM_UTF8):
        raw = raw[len(codecs.BOM_UTF8) :]
    try:
        body = load_json(raw)
    except MalformedError as error:
        raise _explain(raw, error) from None
    if type(body) is not dict:
        raise BadRequestError("invalid_json", "The body must be a JSON object.")
    may_be_deep = len(raw) > PIECE_BYTES or raw.count(b"{") + raw.count(b"[") > MAX_DEPTH
    if may_be_deep and nests_deeper(body, MAX_DEPTH):
        raise _too_deep()
    return body


def _explain(raw: bytes | bytearray, error: MalformedError) -> BadRequestError:
    if not raw or raw.isspace():
        return BadRequestError("invalid_json", "The body is empty. Send a JSON object.")
    if "recursion" in error.cause or "depth" in error.cause:
        return _too_deep()
    if "UTF-8" in error.cause:
        return BadRequestError("invalid_json", "The body is not valid UTF-8. Send JSON encoded as UTF-8.")
    at = error.position
    not_a_number = raw[max(at - 1, 0) : at + 10].lstrip(b":-[, ").startswith((b"NaN", b"Infinity"))
    cause = "JSON has no NaN or Infinity" if not_a_number else error.cause
    line, column = raw.count(b"\n", 0, at) + 1, at - raw.rfind(b"\n", 0, at)
    return BadRequestError("invalid_json", f"The body is not valid JSON: {cause} (line {line}, column {column}).")


def _too_deep() -> BadRequestError:
    return BadRequestError("too_deep", f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
