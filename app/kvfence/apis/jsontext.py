"""Reads and writes the JSON of requests and replies.

It uses msgspec, which keeps integers beyond 64 bits exact, and can leave a value unparsed as `Raw`.
"""

from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import Raw, json

MAX_REPLY_DEPTH = 128
_SMALL_BYTES = 512
_WALKED_BYTES = 64 * 2**10
"""In a longer text, counting the brackets would take longer than walking what was parsed."""
_CONTAINERS = frozenset({dict, list})
_PARENTS_OF_BULK = frozenset({"", "choices", "output", "content", "data"})

load = json.Decoder().decode
members_of = json.Decoder(dict[str, Raw]).decode
items_of = json.Decoder(list[Raw]).decode
dump = json.Encoder(enc_hook=attrgetter("raw")).encode
"""Writes a `Raw`, or the `raw` of a `Slice`, as it is."""


def is_array(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def load_reply(raw: bytes, bulk_fields: Collection[str] = ()) -> Any:
    """Parses an upstream's reply or event. Raises `ValueError` or `RecursionError` if it is invalid or too deep.

    The values of `bulk_fields`, such as log probabilities, are only ever copied, so they stay unparsed.
    """
    reply = _load_around(bulk_fields, Raw(raw.lstrip()), "") if bulk_fields else load(raw)
    if may_nest_deeper(raw, MAX_REPLY_DEPTH):
        for depth, _ in enumerate(levels_of(reply), 1):
            if depth > MAX_REPLY_DEPTH:
                raise ValueError("nested too deep")
    return reply


def _load_around(bulk_fields: Collection[str], raw: Raw, name: str) -> Any:
    if len(raw) <= _SMALL_BYTES:
        return load(raw)
    if name in bulk_fields:
        return raw
    if name in _PARENTS_OF_BULK and is_array(raw):
        return [_load_around(bulk_fields, item, name) for item in items_of(raw)]
    if name in _PARENTS_OF_BULK and memoryview(raw)[0] == ord("{"):
        return {key: _load_around(bulk_fields, value, key) for key, value in members_of(raw).items()}
    return load(raw)


def may_nest_deeper(raw: bytes | Raw, levels: int) -> bool:
    if len(raw) <= 2 * levels:  # Each level takes two brackets.
        return False
    return len(raw) > _WALKED_BYTES or (text := bytes(raw)).count(b"{") + text.count(b"[") > levels


def levels_of(value: Any) -> Iterator[list[Any]]:
    """Yields the arrays and objects at each depth, outermost first."""
    level = [value] if type(value) in _CONTAINERS else []
    while level:
        yield level
        children = [*chain.from_iterable([one.values() if type(one) is dict else one for one in level])]
        # This test runs in C, which counts for an array of a million token ids.
        level = (
            [] if _CONTAINERS.isdisjoint(map(type, children)) else [one for one in children if type(one) in _CONTAINERS]
        )
