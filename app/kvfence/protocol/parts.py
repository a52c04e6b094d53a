"""Content parts that both of OpenAI's conversational APIs take."""

from collections.abc import Mapping
from typing import Any

from kvfence.protocol.choices import OWN_TEXT
from kvfence.protocol.omissions import GATEWAYS_MEDIA_ID, STORED, refused
from kvfence.protocol.reading import MediaKind
from kvfence.protocol.shapes import INT64, Label, MediaPart, Record, Shape, typed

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
