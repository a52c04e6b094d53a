"""Random images and schemas, which no cache can have met."""

import random
import string
import struct
import zlib
from typing import Any

IMAGE_PIXELS = 512
_TILE_PIXELS = 32
_PATTERN_RUNS = 16
_EXTRA_CHARACTERS = 18


def random_png(draws: random.Random) -> bytes:
    """Tiles of flat colour. They cost an encoder as much as a photograph of this size, in a file of a few kB."""
    tiles = range(IMAGE_PIXELS // _TILE_PIXELS)
    # A scanline opens with its filter type, and 0 is none.
    scanlines = (b"\0" + b"".join(draws.randbytes(3) * _TILE_PIXELS for _ in tiles) for _ in tiles)
    pixels = zlib.compress(b"".join(scanline * _TILE_PIXELS for scanline in scanlines))
    header = struct.pack(">2I5B", IMAGE_PIXELS, IMAGE_PIXELS, 8, 2, 0, 0, 0)  # It is 8-bit RGB, not interlaced.
    return b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")


def random_schema(draws: random.Random) -> dict[str, Any]:
    """One string, whose pattern is costly to compile.

    xgrammar tries the vocabulary at each state of a pattern, and a run of letters and spaces lets most tokens go far.
    It also caches single rules, so the randomness is in the character classes and not in a name beside them.
    """
    pattern = "-".join(f"[a-z {_extra_characters(draws)}]+" for _ in range(_PATTERN_RUNS))
    return {
        "type": "object",
        "properties": {"code": {"type": "string", "pattern": f"^{pattern}$"}},
        "required": ["code"],
        "additionalProperties": False,
    }


def _extra_characters(draws: random.Random) -> str:
    return "".join(draws.sample(string.ascii_uppercase + string.digits, _EXTRA_CHARACTERS))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
