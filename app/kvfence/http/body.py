"""Reads a request's body within its limits of size and time."""

import time
from collections.abc import Mapping
from contextlib import closing

from starlette.types import Receive

from kvfence.errors import RequestError
from kvfence.http.line import ClientLeftError
from kvfence.patience import Patience

PAUSE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16 * 2**10


async def read_body(receive: Receive, headers: Mapping[str, str], limit: int) -> bytes:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError(415, "unsupported_encoding", "A compressed body is not accepted. Send it uncompressed.")
    if float(headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    try:
        with closing(Patience()) as patience:
            return await _read_chunks(receive, limit, patience)
    except TimeoutError:
        raise _too_slow() from None


async def _read_chunks(receive: Receive, limit: int, patience: Patience) -> bytes:
    started, chunks, size = time.monotonic(), [], 0
    while True:
        behind = max(time.monotonic() - started - size / MIN_BYTES_PER_SECOND, 0)
        with patience.within(PAUSE_SECONDS - behind):
            message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        chunks.append(message["body"])
        size += len(chunks[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(chunks)


def _too_large(limit: int) -> RequestError:
    return RequestError(413, "body_too_large", f"The body is larger than the limit of {limit} bytes. Send less.")


def _too_slow() -> RequestError:
    pace = f"{MIN_BYTES_PER_SECOND} bytes a second, with no pause over {PAUSE_SECONDS} s"
    message = f"The body arrived too slowly. Send at least {pace}."
    return RequestError(408, "body_too_slow", message, headers={"connection": "close"})
