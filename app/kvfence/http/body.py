"""Reads a request's body within its limits of size and time, and notices a client that leaves."""

import asyncio
from collections.abc import Mapping
from types import TracebackType

from starlette.types import Receive

from kvfence.errors import KvfenceError, RequestError

PAUSE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16 * 2**10
_WATCH_AFTER_SECONDS = 0.05


class ClientLeftError(KvfenceError):
    """There is nobody to answer."""


async def read_body(receive: Receive, headers: Mapping[str, str], limit: int) -> bytes:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise RequestError(415, "unsupported_encoding", "A compressed body is not accepted. Send it uncompressed.")
    if float(headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    loop = asyncio.get_running_loop()
    started, chunks, size = loop.time(), [], 0
    while True:
        deadline = min(loop.time(), started + size / MIN_BYTES_PER_SECOND) + PAUSE_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise _too_slow() from None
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


class WhileConnected:
    """Cancels the block, and raises `ClientLeftError`, when the client hangs up."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._watcher: asyncio.Task[None] | None = None
        self._left = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        # Most hits are over before this, and so never pay for a second task.
        self._timer = task.get_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self._timer.cancel()
        if self._watcher:
            self._watcher.cancel()
        if self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise ClientLeftError

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._task.cancel()
