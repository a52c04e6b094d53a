"""Decodes a JSON request body."""

import codecs
from typing import Any

import orjson

from kvfence.errors import BadRequestError
from kvfence.protocol.reading import Json

MAX_DEPTH = 64


def decode_body(raw: bytes) -> Json:
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise _explain(raw, error) from None
    if type(body) is not dict:
        raise BadRequestError("invalid_json", "The body must be a JSON object.")
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH and _nests_too_deep(body):
        raise _too_deep()
    return body


def _explain(raw: bytes, error: orjson.JSONDecodeError) -> BadRequestError:
    if not raw.strip():
        return BadRequestError("invalid_json", "The body is empty. Send a JSON object.")
    if "recursion" in error.msg or "depth" in error.msg:
        return _too_deep()
    if "UTF-8" in error.msg:
        return BadRequestError("invalid_json", "The body is not valid UTF-8. Send JSON encoded as UTF-8.")
    not_a_number = error.doc[max(error.pos - 1, 0) :][:10].lstrip(":-[, ").startswith(("NaN", "Infinity"))
    cause = "JSON has no NaN or Infinity" if not_a_number else error.msg
    where = f"line {error.lineno}, column {error.colno}"
    return BadRequestError("invalid_json", f"The body is not valid JSON: {cause} ({where}).")


def _too_deep() -> BadRequestError:
    return BadRequestError("too_deep", f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _nests_too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for holder in level
            for child in (holder.values() if type(holder) is dict else holder)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True
