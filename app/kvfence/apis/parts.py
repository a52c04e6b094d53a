"""Content parts that both of OpenAI's conversational APIs take."""

from collections.abc import Mapping
from typing import Any

from kvfence.apis.choices import OWN_TEXT
from kvfence.apis.content import Json, MediaKind, parsed
from kvfence.apis.omissions import GATEWAYS_MEDIA_ID, STORED, refused
from kvfence.apis.shapes import INT64, Label, MediaPart, Record, Shape, typed

DATA = Label(INT64)
NO_FILE_ID = refused(STORED, "file_id")
_BREAKPOINT = Record({"mode": Label(32), "ttl": Label(32)})


def openai_part(kind: str, fields: Mapping[str, Shape], **options: Any) -> Record:
    return typed(kind, {**fields, "prompt_cache_breakpoint": _BREAKPOINT}, **options)


INLINE_FILE = Record({"filename": OWN_TEXT, "file_data": DATA}, omitted=NO_FILE_ID)
INPUT_IMAGE = MediaPart(
    MediaKind.IMAGE,
    openai_part(
        "input_image",
        {"image_url": DATA, "detail": Label(16)},
        required=["image_url"],
        omitted=GATEWAYS_MEDIA_ID | NO_FILE_ID,
    ),
    "image_url",
)


def final_question(body: Json, field: str) -> tuple[str, Json] | None:
    """Returns the last turn's text and the body without that text, if the turn is the user's and has only one text."""
    # A slice has its keys in the client's order, which must not tell two requests apart.
    earlier, last = body[field][:-1], dict(sorted(parsed(body[field][-1]).items()))
    text = last.get("content")
    if isinstance(text, list) and len(text) == 1:
        text = text[0].get("text")
    if last.get("role") != "user" or not isinstance(text, str):
        return None
    return text, {**body, field: [*earlier, {**last, "content": None}]}
