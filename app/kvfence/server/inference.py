"""The inference routes: admits a request, reads its body within limits, and hands it to the pipeline."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfence.apis.base import Api
from kvfence.apis.bodies import BODY_COPIES
from kvfence.apis.registry import APIS
from kvfence.errors import RequestError
from kvfence.limits.quota import QuotaLease
from kvfence.pipeline.context import Admitted, RequestBody, RequestContext
from kvfence.pipeline.steps import Pipeline
from kvfence.resources.memory import MemoryBudget, MemoryLease
from kvfence.resources.timeout import ReusableTimeout
from kvfence.server.compression import CompressedBody
from kvfence.server.connection import ClientLeftError, connection_of
from kvfence.server.middleware import context_of
from kvfence.store.contract import Store

PAUSE_SECONDS = 10
MIN_BYTES_PER_SECOND = 16 * 2**10
_SMALL_CHUNK_BYTES = 4 * 2**10
_CHUNKED_READ_SECONDS = 0.002
"""What the server may take to parse one read of a chunked body, if its chunks are tiny."""
_ADMITTED = "kvfence.admitted"


class AsgiBody:
    def __init__(self, scope: Scope, receive: Receive, limit: int) -> None:
        """Raises for a body that its head alone rules out."""
        context = context_of(scope)
        headers = context.headers
        declared = float(headers.get("content-length", 0))
        if declared > limit:
            raise _too_large(limit)
        self.size = None if "transfer-encoding" in headers else int(declared)
        self._receive = receive
        self._limit = limit
        self._cpu = context.tenant.cpu
        self._connection = connection_of(scope)

    async def read(self, memory: MemoryLease) -> bytes:
        # Most bodies come with their head, and need no timer.
        if self.size and self._connection and self._connection.has_whole_body:
            return self._chunk_in(await self._receive())
        timer = ReusableTimeout()
        try:
            return b"".join(await self._read_chunks(memory, timer))
        except TimeoutError:
            raise _too_slow() from None
        finally:
            timer.close()

    async def _read_chunks(self, memory: MemoryLease, timer: ReusableTimeout) -> list[bytes]:
        chunks: list[bytes] = []
        size, waited = 0, 0.0
        while True:
            asked = time.monotonic()
            with timer.within(PAUSE_SECONDS - max(waited - size / MIN_BYTES_PER_SECOND, 0)):
                message = await self._receive()
            size += len(chunk := self._chunk_in(message))
            if size > self._limit:
                raise _too_large(self._limit)
            _gather(chunks, chunk)
            waited += time.monotonic() - asked
            if self.size is None:
                await memory.hold("body", BODY_COPIES * size)
                await self._cpu.spend(_CHUNKED_READ_SECONDS)
            if not message.get("more_body"):
                return chunks

    def _chunk_in(self, message: Message) -> bytes:
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        chunk: bytes = message["body"]
        return chunk


def _gather(chunks: list[bytes], chunk: bytes) -> None:
    """Small chunks are merged, since each takes more memory than its bytes."""
    if chunks and len(chunks[-1]) < _SMALL_CHUNK_BYTES:
        chunks[-1] += chunk
    else:
        chunks.append(chunk)


def _too_large(limit: int) -> RequestError:
    return RequestError(413, "body_too_large", f"The body is larger than the limit of {limit} bytes. Send less.")


def _too_slow() -> RequestError:
    pace = f"{MIN_BYTES_PER_SECOND} bytes a second, with no pause over {PAUSE_SECONDS} s"
    message = f"The body arrived too slowly. Send at least {pace}."
    return RequestError(408, "body_too_slow", message, headers={"connection": "close"})


class AdmissionMiddleware:
    """Lets an inference request in once its tenant has the rate and the memory for it, before its body is read."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget, store: Store, max_body_bytes: int) -> None:
        self._app = app
        self._budget = budget
        self._store = store
        self._max_body_bytes = max_body_bytes
        self._at_limit: set[tuple[str, str]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in APIS:
            return await self._app(scope, receive, send)
        context = context_of(scope)
        body, tenant = self._body_of(scope, context, receive), context.tenant
        whole = context.snapshot.plans_of(tenant).scope
        quota = QuotaLease(self._store, whole, context.identity.accounts, context.request_id, self._at_limit)
        with self._budget.lease(tenant.id) as memory:
            async with quota:
                await quota.count_before_read(body.size)
                with context.client:
                    await memory.hold("body", BODY_COPIES * (body.size or 0))
                await self._app({**scope, _ADMITTED: Admitted(body, memory, quota)}, receive, send)

    def _body_of(self, scope: Scope, context: RequestContext, receive: Receive) -> RequestBody:
        body = AsgiBody(scope, receive, self._max_body_bytes)
        encoding = context.headers.get("content-encoding", "").strip().lower()
        if encoding in ("", "identity"):
            return body
        return CompressedBody(body, encoding, self._max_body_bytes, context.tenant.cpu)


class InferenceEndpoint:
    """The pipeline checks the body, so this takes the place of a function with FastAPI's validation and injection."""

    def __init__(self, api: Api, pipeline: Pipeline) -> None:
        self._api = api
        self._pipeline = pipeline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._pipeline.serve(context_of(scope), self._api, scope[_ADMITTED])
