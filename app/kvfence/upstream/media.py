"""Fences media. An engine's media caches ignore the salt, and go by a part's id or else by the file's bytes."""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import pybase64

from kvfence.apis.content import Media, MediaKind
from kvfence.auth.keys import mac
from kvfence.errors import BadRequestError
from kvfence.policy.values import matches_any

_IMAGE_ID_TAG, _UNUSED_TAG = 0x800D, 0x800E
_EXIF = re.compile(rb"(?:\A|Exif\0\0|eXIf|EXIF....)(II\*\0|MM\0\*)", re.DOTALL)
_TIFF_HEADERS = (b"II*\0", b"MM\0*")
_MAX_EXIF_BLOCKS, _MAX_EXIF_TAGS = 8, 1024
# An image is searched a window at a time, since each call holds the GIL.
_WINDOW, _LONGEST_EXIF_MARK = 3 * 2**15, 12
# Stricter than any URL parser, so that the engine's cannot read another host out of it.
_PLAIN_URL = re.compile(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?(?:[/?]|\Z)", re.IGNORECASE | re.ASCII)


def name_media(media: Sequence[Media], salt: str) -> None:
    for item in media:
        if item.part is not None:
            # The content at a URL can change, so fetched media gets a random id.
            content = os.urandom(16) if item.fetched else hashlib.sha256(item.source.read().encode()).digest()
            item.part["uuid"] = mac(salt.encode(), b"media", content)[:16].hex()


def tag_images(media: Sequence[Media], salt: str) -> None:
    """Appends a secret to each inline image, past the point where decoders stop, since an id may be lost on the way."""
    # The secret is framed as a padding box, since AVIF and HEIF decoders read on to the end.
    tag = struct.pack(">I4s", 24, b"free") + mac(salt.encode(), b"image")[:16]
    for item in media:
        if item.kind is MediaKind.IMAGE and not item.fetched:
            head, image = _decoded(item.source.read())
            if not image or (head and not head.endswith(";base64,")):
                path = item.source.path
                raise BadRequestError("invalid_value", f"'{path}' must hold an image in Base64.", path)
            _hide_image_ids(image)
            # A request that is tried on a second replica has its tag already.
            image += b"" if image.endswith(tag) else tag
            item.source.write(head + pybase64.b64encode_as_string(image))


def _decoded(source: str) -> tuple[str, bytearray]:
    """Returns the text before the Base64, and the image, which is empty if it cannot be decoded."""
    start = source.rfind(",") + 1
    digits = source[start:]
    with suppress(ValueError):
        return source[:start], pybase64.b64decode_as_bytearray(digits, validate=True)
    # Some clients break the lines or leave the padding out, which takes four times as long to read.
    with suppress(ValueError):
        return source[:start], pybase64.b64decode_as_bytearray(digits + "==")
    return source[:start], bytearray()


def needs_id(item: Media) -> bool:
    """Whether only an id can fence the item. Audio and video are hashed once decoded, and the engine fetches URLs."""
    return item.kind is not MediaKind.FILE and (item.fetched or item.kind is not MediaKind.IMAGE)


def _exif_blocks(image: bytearray) -> Iterator[re.Match[bytes]]:
    for at in range(0, len(image), _WINDOW):
        end = at + _WINDOW + _LONGEST_EXIF_MARK
        # The pattern is far slower than a plain search, and few windows hold a header.
        if any(image.find(header, at, end) >= 0 for header in _TIFF_HEADERS):
            yield from (block for block in _EXIF.finditer(image, at, end) if block.start() < at + _WINDOW)


def _hide_image_ids(image: bytearray) -> None:
    """Renumbers EXIF's ImageID tag to an unused one, since vLLM may use that id in place of the image's hash."""
    for block in list(islice(_exif_blocks(image), _MAX_EXIF_BLOCKS)):
        start, order = block.start(1), "<" if block[1].startswith(b"II") else ">"
        try:
            directory = start + struct.unpack_from(order + "I", image, start + 4)[0]
            for number in range(min(struct.unpack_from(order + "H", image, directory)[0], _MAX_EXIF_TAGS)):
                if struct.unpack_from(order + "H", image, at := directory + 2 + 12 * number)[0] == _IMAGE_ID_TAG:
                    struct.pack_into(order + "H", image, at, _UNUSED_TAG)
            if image.startswith(b"\x89PNG") and block[0].startswith(b"eXIf"):
                end = start + struct.unpack_from(">I", image, start - 8)[0]
                struct.pack_into(">I", image, end, zlib.crc32(image[start - 4 : end]))
        except struct.error:
            continue  # It only looked like EXIF.


def require_allowed_hosts(media: Sequence[Media], hosts: Sequence[str]) -> None:
    for item in media:
        if not item.fetched:
            continue
        url = _PLAIN_URL.match(item.source.read())
        if not (url and matches_any(url[1].lower().strip("[]"), hosts)):
            path = item.source.path
            message = f"'{path}' is not on a host in this tenant's media_hosts. Send the media as a data: URL."
            raise BadRequestError("media_host_refused", message, path)
