"""Writes one reply to an ASGI connection."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable

import orjson
from starlette.types import Message, Send

from kvfence.apis.base import Api, openai_error
from kvfence.errors import RequestError
from kvfence.pipeline.results import StepResults
from kvfence.server.connection import ClientConnection
from kvfence.telemetry.audit import CLIENT_LEFT

SILENCE_SECONDS = 15
COMMENT = b": keep-alive\n\n"
_SLICE_BYTES = 64 * 2**10
_JSON = (b"content-type", b"application/json")
_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no"))


class KeepAlive:
    """Fills each stretch of silence with a comment, so that no proxy in front times out. It has only one timer."""

    def __init__(self, send_comment: Callable[[], Coroutine[None, None, None]]) -> None:
        self._send_comment = send_comment
        self._loop = asyncio.get_running_loop()
        self._last_write = self._loop.time()
        self._sending: asyncio.Task[None] | None = None
        self._timer = self._loop.call_at(self._last_write + SILENCE_SECONDS, self._ring)

    def before_write(self, last: bool) -> asyncio.Task[None] | None:
        """Returns any comment that is on its way. It has to go first, since it may carry the reply's head."""
        self._last_write = self._loop.time()
        if last:
            self.stop()
        sending, self._sending = self._sending, None
        return sending

    def stop(self) -> None:
        self._timer.cancel()

    def _ring(self) -> None:
        now = self._loop.time()
        if now - self._last_write >= SILENCE_SECONDS * 0.99:  # A timer may ring a little early.
            self._last_write = now
            if self._sending is None or self._sending.done():
                self._sending = self._loop.create_task(self._send_comment())
        self._timer = self._loop.call_at(self._last_write + SILENCE_SECONDS, self._ring)


class AsgiResponder:
    def __init__(self, send: Send, request_id: str, results: StepResults, connection: ClientConnection | None) -> None:
        """With a `connection`, the head is held back to go out with the start of the body."""
        self.status = CLIENT_LEFT
        self.error_code: str | None = None
        # No cache between the gateway and the client knows which tenant a reply is for.
        self._headers = {"x-request-id": request_id, "cache-control": "no-store"}
        self._send = send
        self._results = results
        self._connection = connection
        self._started = self._is_stream = self._is_between_slices = False
        self._keep_alive: KeepAlive | None = None

    def keep_alive(self) -> None:
        self._keep_alive = KeepAlive(self._send_comment)

    def close(self) -> None:
        if self._keep_alive:
            self._keep_alive.stop()
            self._keep_alive = None

    async def send(self, message: Message) -> None:
        """FastAPI's own routes write their ASGI messages through this."""
        if message["type"] == "http.response.start":
            message = self._head(message["status"], message["headers"])
        await self._send(message)

    async def send_json(self, body: bytes, status: int = 200) -> None:
        await self._send(self._head(status, (_JSON, (b"content-length", b"%d" % len(body)))))
        await self._write(body, last=True)

    async def send_json_part(self, part: bytes, last: bool = False) -> None:
        if not self._started:
            await self._send(self._head(200, (_JSON,)))
        await self._write(part, last)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        if self._keep_alive and (comment := self._keep_alive.before_write(last)):
            await comment
        if self._started and len(events) <= _SLICE_BYTES:
            await self._send({"type": "http.response.body", "body": events, "more_body": not last})
        else:
            await self._write_events(events, last)

    async def send_error(self, error: RequestError, api: Api | None) -> None:
        self.error_code = error.code
        if self._keep_alive and (comment := self._keep_alive.before_write(last=True)):
            await comment
        if not self._started:
            self._headers.update(error.headers)
            await self.send_json(orjson.dumps(api.error_body(error) if api else openai_error(error)), error.status)
        elif api:
            self.status = error.status
            # A JSON reply cannot report an error half-way, so it is left unfinished, which closes the connection.
            if self._is_stream:
                await self.send_events(api.error_event(error), last=True)

    async def _send_comment(self) -> None:
        if not self._is_between_slices:  # A comment would land inside an event.
            await self._write_events(COMMENT, last=False)

    async def _write_events(self, events: bytes, last: bool) -> None:
        if not self._started:
            self._is_stream = True
            # Compression lets the size of a padded event depend on its text again, if only a little.
            self._headers["cache-control"] += ", no-transform"
            await self._send(self._head(200, _STREAM_HEADERS))
        await self._write(events, last)

    async def _write(self, body: bytes, last: bool) -> None:
        """Each slice waits until the client has taken the one before, so no large body lies in a buffer, uncounted."""
        end = _SLICE_BYTES
        while end < len(body):
            self._is_between_slices = True
            await self._send({"type": "http.response.body", "body": body[end - _SLICE_BYTES : end], "more_body": True})
            await asyncio.sleep(0)
            end += _SLICE_BYTES
        await self._send({"type": "http.response.body", "body": body[end - _SLICE_BYTES :], "more_body": not last})
        self._is_between_slices = False

    def _head(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> Message:
        self._started, self.status = True, status
        if self._connection:
            self._connection.hold_head()
        ours = [(name.encode(), value.encode()) for name, value in (self._results.headers() | self._headers).items()]
        return {"type": "http.response.start", "status": status, "headers": [*headers, *ours]}
