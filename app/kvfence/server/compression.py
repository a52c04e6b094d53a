"""Expands a gzip or zstd request body step by step, within the limit on bodies and the memory budget."""

import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Protocol

from kvfence.errors import BadRequestError, RequestError
from kvfence.pipeline.context import RequestBody
from kvfence.resources.cpu import CpuShare
from kvfence.resources.memory import MemoryLease

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_FRAMES = 1024
"""Each gzip member or zstd frame needs a decoder of its own, even if it is empty."""
_ZSTD_WINDOW_LOG = 23  # 8 MiB, the most that HTTP allows.
_PIECE_BYTES = 64 * 2**10
_FIRST_STEP_PIECES, _MOST_STEP_PIECES = 4, 64
_EXPANDED_COPIES = 3
"""The body itself, the copy that is made as it grows, and the decoder's window."""


class _Decoder(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


def _gzip() -> _Decoder:
    return zlib.decompressobj(16 + zlib.MAX_WBITS)


def _zstd() -> _Decoder:
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})


_DECODERS = MappingProxyType({"gzip": _gzip, "x-gzip": _gzip, "zstd": _zstd})


class CompressedBody:
    size: int | None = None
    """What it expands to is not known before it is read."""

    def __init__(self, sent: RequestBody, encoding: str, limit: int, cpu: CpuShare) -> None:
        """Raises for an unknown encoding, so that such a body is never read."""
        _require_known(encoding)
        self._sent = sent
        self._encoding = encoding
        self._limit = limit
        self._cpu = cpu

    async def read(self, memory: MemoryLease) -> bytes:
        await memory.hold("body", _EXPANDED_COPIES * (self._sent.size or 0))
        raw = await self._sent.read(memory)
        body, pieces = bytearray(), _pieces(raw, _DECODERS[self._encoding])
        count, has_more = _FIRST_STEP_PIECES, True
        while has_more:
            await memory.hold("body", len(raw) + _EXPANDED_COPIES * (len(body) + count * _PIECE_BYTES))
            has_more = await self._cpu.in_thread(partial(_expand, self._encoding, self._limit, body, pieces, count))
            count = min(2 * count, _MOST_STEP_PIECES)
        return bytes(body)


def expanded(raw: bytes, encoding: str, limit: int) -> bytes:
    """Expands a body in one go, for a caller that serves no tenants."""
    _require_known(encoding)
    body = bytearray()
    _expand(encoding, limit, body, _pieces(raw, _DECODERS[encoding]), sys.maxsize)
    return bytes(body)


def _require_known(encoding: str) -> None:
    if encoding not in _DECODERS:
        message = "This Content-Encoding is not accepted. Send the body as gzip, as zstd, or uncompressed."
        raise RequestError(415, "unsupported_encoding", message, headers={"accept-encoding": "gzip, zstd"})


def _expand(encoding: str, limit: int, body: bytearray, pieces: Iterator[bytes], count: int) -> bool:
    """Adds up to `count` pieces to the body, and returns whether there may be more."""
    taken = 0
    try:
        for piece in islice(pieces, count):
            body += piece
            taken += 1
            if len(body) > limit:
                message = f"The body expands to more than the limit of {limit} bytes. Send less."
                raise RequestError(413, "body_too_large", message)
    except (zlib.error, zstd.ZstdError):
        window = ", or needs a window of over 8 MiB" if encoding == "zstd" else ""
        raise _broken(f"is not valid {encoding}{window}") from None
    return taken == count


def _pieces(raw: bytes, new_decoder: Callable[[], _Decoder]) -> Iterator[bytes]:
    """Each piece, which may be empty, takes at most `_PIECE_BYTES` of input and holds at most as much."""
    position = 0
    for _ in range(MAX_FRAMES):
        decoder, unread, piece = new_decoder(), b"", b""
        while not decoder.eof:
            if not (piece or unread):
                if position == len(raw):
                    raise _broken("ends before its compressed data does")
                unread = raw[position : position + _PIECE_BYTES]
                position += len(unread)
            yield (piece := decoder.decompress(unread, _PIECE_BYTES))
            # zlib hands back the input that it had no room for, while zstd keeps it.
            unread = getattr(decoder, "unconsumed_tail", b"")
        position -= len(decoder.unused_data)
        if position == len(raw):
            return
    raise _broken(f"has over {MAX_FRAMES} compressed frames")


def _broken(fault: str) -> BadRequestError:
    return BadRequestError("invalid_encoding", f"The body {fault}. Compress it anew, or send it uncompressed.")
