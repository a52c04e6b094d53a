"""Writes one reply to an ASGI connection."""

import asyncio
from collections.abc import Iterable

import orjson
from starlette.types import Message, Send

from kvfence.errors import RequestError
from kvfence.http.keep_alive import COMMENT, KeepAlive
from kvfence.http.line import Line
from kvfence.protocol.api import Api, openai_error
from kvfence.telemetry.audit import AuditRecord

_SLICE_BYTES = 64 * 2**10
_JSON = (b"content-type", b"application/json")
_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no"))


class AsgiResponder:
    def __init__(self, send: Send, record: AuditRecord, line: Line | None) -> None:
        """`line` is None where no body follows the head."""
        # No cache between the gateway and the client knows which tenant a reply is for.
        self.headers = {"x-request-id": record.request_id, "cache-control": "no-store"}
        self._send = send
        self._record = record
        self._line = line
        self._started = self._is_stream = self._is_between_slices = False
        self._keep_alive: KeepAlive | None = None

    def keep_alive(self) -> None:
        self._keep_alive = KeepAlive(self._send_comment)

    def close(self) -> None:
        if self._keep_alive:
            self._keep_alive.stop()
            self._keep_alive = None

    async def send(self, message: Message) -> None:
        """For routes that write their own ASGI messages."""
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
        if self._keep_alive:
            await self._keep_alive.before_write(last)
        await self._write_events(events, last)

    async def send_error(self, error: RequestError, api: Api | None) -> None:
        self._record.error = error.code
        if self._keep_alive:
            await self._keep_alive.before_write(last=True)
        if not self._started:
            self.headers.update(error.headers)
            await self.send_json(orjson.dumps(api.error_body(error) if api else openai_error(error)), error.status)
        elif api:
            self._record.status = error.status
            # JSON has no way to say so half-way, so it is left unfinished, which closes the connection.
            if self._is_stream:
                await self.send_events(api.error_event(error), last=True)

    async def _send_comment(self) -> None:
        if not self._is_between_slices:  # It would land inside an event.
            await self._write_events(COMMENT, last=False)

    async def _write_events(self, events: bytes, last: bool) -> None:
        if not self._started:
            self._is_stream = True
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
        self._started, self._record.status = True, status
        if self._line:
            self._line.hold_head()
        ours = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        return {"type": "http.response.start", "status": status, "headers": [*headers, *ours]}
