"""Checks that an answer has the types that the code which stores and replays it relies on."""

from typing import Any

Outline = Any
"""A type, a list that holds the outline of each item, or a dict of the outlines of the fields that matter."""


def conforms(value: object, outline: Outline) -> bool:
    """Whether the value has the outline's types. Any field may be absent or null."""
    if type(outline) is dict:
        return type(value) is dict and all(
            value.get(name) is None or conforms(value[name], inner) for name, inner in outline.items()
        )
    if type(outline) is list:
        return type(value) is list and all(conforms(item, outline[0]) for item in value)
    return type(value) is outline


def has_text(value: object) -> bool:
    return bool(value.strip() if type(value) is str else value)
