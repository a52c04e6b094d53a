"""Fences media. An engine's media caches ignore the salt, and go by a part's id or else by the file's bytes."""

import base64
import binascii
import os
import re
import struct
import zlib
from collections.abc import Sequence

from kvfence.errors import BadRequestError
from kvfence.protocol.reading import Media, MediaKind
from kvfence.tenancy.keys import mac

_IMAGE_ID_TAG, _MEANINGLESS_TAG = 0x800D, 0x800E
_EXIF = re.compile(rb"(?:\A|Exif\0\0|eXIf|EXIF....)(II\*\0|MM\0\*)", re.DOTALL)
_MAX_EXIF_BLOCKS, _MAX_EXIF_TAGS = 8, 1024


def name_media(media: Sequence[Media], salt: str) -> None:
    for item in media:
        if item.part is not None:
            # What is behind a URL can change, so it is never the same twice.
            content = os.urandom(16) if item.fetched else item.source.read().encode()
            item.part["uuid"] = mac(salt.encode(), b"media", content)[:16].hex()


def tag_images(media: Sequence[Media], salt: str) -> None:
    """Appends a secret to each inline image, past the point where decoders stop, since an id may be lost on the way."""
    for item in media:
        if item.kind is MediaKind.IMAGE and not item.fetched:
            head, comma, data = item.source.read().rpartition(",")
            try:
                image = bytearray(binascii.a2b_base64(data + "=="))
            except ValueError:
                image = bytearray()
            if not image or (comma and not head.endswith(";base64")):
                path = item.source.path
                raise BadRequestError("invalid_value", f"'{path}' must hold an image in Base64.", path)
            _hide_image_ids(image)
            # It is framed as a padding box, for AVIF and HEIF, whose decoders read on to the end.
            image += struct.pack(">I4s", 24, b"free") + mac(salt.encode(), b"image")[:16]
            item.source.write(head + comma + base64.b64encode(image).decode())


def needs_id(item: Media) -> bool:
    """Whether only its id can fence it. Audio and video are hashed once decoded, and a URL's bytes never pass here."""
    return item.kind is not MediaKind.FILE and (item.fetched or item.kind is not MediaKind.IMAGE)


def _hide_image_ids(image: bytearray) -> None:
    """vLLM may take EXIF's image id in place of the hash, so that tag gets a number that means nothing."""
    for _, block in zip(range(_MAX_EXIF_BLOCKS), _EXIF.finditer(bytes(image)), strict=False):
        start, order = block.start(1), "<" if block[1].startswith(b"II") else ">"
        try:
            directory = start + struct.unpack_from(order + "I", image, start + 4)[0]
            for number in range(min(struct.unpack_from(order + "H", image, directory)[0], _MAX_EXIF_TAGS)):
                if struct.unpack_from(order + "H", image, at := directory + 2 + 12 * number)[0] == _IMAGE_ID_TAG:
                    struct.pack_into(order + "H", image, at, _MEANINGLESS_TAG)
            if image.startswith(b"\x89PNG") and block[0].startswith(b"eXIf"):
                end = start + struct.unpack_from(">I", image, start - 8)[0]
                struct.pack_into(">I", image, end, zlib.crc32(image[start - 4 : end]))
        except struct.error:
            continue  # It only looked like EXIF.
