"""Writes one reply to an ASGI connection."""

import orjson
from starlette.types import Message, Send

from kvfence.errors import RequestError
from kvfence.protocol.api import Api, openai_error
from kvfence.telemetry.audit import AuditRecord

_STREAM_HEADERS = (("content-type", "text/event-stream; charset=utf-8"), ("x-accel-buffering", "no"))


class AsgiResponder:
    def __init__(self, send: Send, record: AuditRecord) -> None:
        # No cache between the gateway and the client knows which tenant a reply is for.
        self.headers = {"x-request-id": record.request_id, "cache-control": "no-store"}
        self._send = send
        self._record = record
        self._started = False

    async def send(self, message: Message) -> None:
        """For routes that write their own ASGI messages."""
        if message["type"] == "http.response.start":
            self._started = True
            self._record.status = message["status"]
            ours = [(name.encode(), value.encode()) for name, value in self.headers.items()]
            message["headers"] = [*message["headers"], *ours]
        await self._send(message)

    async def send_json(self, body: bytes, status: int = 200) -> None:
        self.headers.update({"content-type": "application/json", "content-length": str(len(body))})
        await self.send({"type": "http.response.start", "status": status, "headers": ()})
        await self._send({"type": "http.response.body", "body": body})

    async def send_events(self, events: bytes, last: bool = False) -> None:
        if not self._started:
            self.headers.update(_STREAM_HEADERS)
            await self.send({"type": "http.response.start", "status": 200, "headers": ()})
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def send_error(self, error: RequestError, api: Api | None) -> None:
        self._record.error = error.code
        if not self._started:
            self.headers.update(error.headers)
            await self.send_json(orjson.dumps(api.error_body(error) if api else openai_error(error)), error.status)
        elif api:
            self._record.status = error.status
            await self.send_events(api.error_event(error), last=True)
