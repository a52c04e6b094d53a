"""The inference routes, which hand a request to the pipeline, and read its body within limits."""

import time
from collections.abc import Awaitable, Mapping
from contextlib import closing, nullcontext

from starlette.types import ASGIApp, Receive, Scope, Send

from kvfence.apis.base import Api
from kvfence.apis.bodies import BODY_COPIES
from kvfence.errors import RequestError
from kvfence.pipeline.context import RequestBody
from kvfence.pipeline.steps import Pipeline
from kvfence.resources.memory import MemoryLease
from kvfence.resources.timeout import ReusableTimeout
from kvfence.server.compression import CompressedBody
from kvfence.server.connection import ClientLeftError, connection_of
from kvfence.server.middleware import context_of

PAUSE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16 * 2**10


class AsgiBody:
    def __init__(self, receive: Receive, headers: Mapping[str, str], limit: int) -> None:
        """Raises for a body that its head alone rules out."""
        declared = float(headers.get("content-length", 0))
        if declared > limit:
            raise _too_large(limit)
        self.size = None if "transfer-encoding" in headers else int(declared)
        self._receive = receive
        self._limit = limit

    async def read(self, memory: MemoryLease) -> bytearray:
        await memory.hold("body", BODY_COPIES * (self.size or 0))
        try:
            with closing(ReusableTimeout()) as timer:
                return await self._read_chunks(memory, timer)
        except TimeoutError:
            raise _too_slow() from None

    async def _read_chunks(self, memory: MemoryLease, timer: ReusableTimeout) -> bytearray:
        body, waited = bytearray(), 0.0
        while True:
            asked = time.monotonic()
            with timer.within(PAUSE_SECONDS - max(waited - len(body) / MIN_BYTES_PER_SECOND, 0)):
                message = await self._receive()
            waited += time.monotonic() - asked
            if message["type"] == "http.disconnect":
                raise ClientLeftError
            body += message["body"]
            if len(body) > self._limit:
                raise _too_large(self._limit)
            if not message.get("more_body"):
                return body
            if self.size is None:
                await memory.hold("body", BODY_COPIES * len(body))


def _too_large(limit: int) -> RequestError:
    return RequestError(413, "body_too_large", f"The body is larger than the limit of {limit} bytes. Send less.")


def _too_slow() -> RequestError:
    pace = f"{MIN_BYTES_PER_SECOND} bytes a second, with no pause over {PAUSE_SECONDS} s"
    message = f"The body arrived too slowly. Send at least {pace}."
    return RequestError(408, "body_too_slow", message, headers={"connection": "close"})


class InferenceEndpoint:
    """A plain ASGI endpoint. The pipeline checks the body, so FastAPI's validation and injection are left out."""

    def __init__(self, api: Api, pipeline: Pipeline, max_body_bytes: int) -> None:
        self._api = api
        self._pipeline = pipeline
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        body: RequestBody = AsgiBody(receive, context.headers, self._max_body_bytes)
        if (encoding := context.headers.get("content-encoding", "").strip().lower()) not in ("", "identity"):
            body = CompressedBody(body, encoding, self._max_body_bytes, context.tenant.offloader)
        with connection_of(scope) or nullcontext():
            await self._pipeline.serve(context, self._api, body)


class InferenceShortcut:
    """Takes a POST straight to its endpoint. The router would find the same one, after trying each route in turn."""

    def __init__(self, app: ASGIApp, endpoints: Mapping[str, InferenceEndpoint]) -> None:
        self._app = app
        self._endpoints = endpoints

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        endpoint = self._endpoints.get(scope["path"]) if scope.get("method") == "POST" else None
        return (endpoint or self._app)(scope, receive, send)
