"""HTTP calls to upstreams. Every failure leaves here as an `UpstreamError`."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp

from kvfence.apis.content import Json
from kvfence.apis.jsontext import load_reply
from kvfence.errors import UpstreamError
from kvfence.resources.timeout import ReusableTimeout
from kvfence.upstream.refusals import fault_in_reply, refusal
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import FAILURES, Delivery, Request, Response, Transport

MAX_REPLY_BYTES = 64 * 2**20
"""The limit for replies to the gateway's own calls. A tenant's reply is bounded by the memory budget."""
# A validation error may quote the whole request, more than once, and only its start is passed on.
_MAX_ERROR_BYTES = 256 * 2**10
_DRAIN_SECONDS = 0.05


def invalid_reply() -> UpstreamError:
    return UpstreamError(502, "upstream_invalid", "The upstream's reply is not what this API returns. Check its URL.")


def reports_error(reply: Json) -> bool:
    return bool(reply.get("error")) or reply.get("object") == "error"


class ShapeChecked:
    """Turns the errors raised while reading a reply of the wrong shape into an `upstream_invalid` error."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and isinstance(error, AttributeError | LookupError | TypeError | ValueError | RecursionError):
            raise invalid_reply() from None


@contextmanager
def suppress_lasting_errors() -> Iterator[None]:
    """Suppresses upstream errors other than transient ones, around a call that not every engine supports."""
    try:
        yield
    except UpstreamError as error:
        if error.is_transient:
            raise


def _drop_tracebacks(error: BaseException | None) -> None:
    """aiohttp's frames refer to their own errors, and on Python 3.12 that cycle keeps the whole request in memory."""
    while error and error.__traceback__:
        error.__traceback__, error = None, error.__cause__


def _translated(error: Exception) -> UpstreamError:
    _drop_tracebacks(error)
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        message = "Connecting to the upstream timed out. Try again."
        return UpstreamError(504, "upstream_timeout", message, is_outage=True, never_sent=True)
    if isinstance(error, TimeoutError):
        return UpstreamError(504, "upstream_timeout", "The upstream did not answer in time. Try again.")
    message = "The upstream cannot be reached, or broke the connection. Try again shortly."
    if isinstance(error, aiohttp.ClientSSLError):
        message = "TLS with the upstream failed. The operator should check its certificate, and its `tls` policy."
    return UpstreamError(
        502, "upstream_unreachable", message, is_outage=True, never_sent=isinstance(error, aiohttp.ClientConnectorError)
    )


class UpstreamReply:
    def __init__(
        self,
        response: Response,
        timeout: ReusableTimeout,
        first_seconds: float,
        idle_seconds: float,
        secrets: Sequence[str],
    ) -> None:
        self.is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self.declared_bytes = int(response.headers.get("content-length", 0))
        self.secrets = secrets
        self._read = response.read
        self._timeout = timeout
        self._next_seconds, self._idle_seconds = first_seconds, idle_seconds

    async def next_chunk(self) -> bytes:
        """Returns b"" at the end. Time between calls, spent waiting for a slow client, is not part of the timeout."""
        seconds, self._next_seconds = self._next_seconds, self._idle_seconds
        try:
            with self._timeout.within(seconds):
                return await self._read()
        except FAILURES as error:
            raise _translated(error) from None

    async def drain(self) -> None:
        """Waits a moment for the body's end, after which the connection can be used again."""
        self._next_seconds = _DRAIN_SECONDS
        with suppress(UpstreamError):
            await self.next_chunk()

    async def read(self, limit: int) -> bytes:
        """Stops early, once it has more than `limit` bytes."""
        body = bytearray()
        while len(body) <= limit and (chunk := await self.next_chunk()):
            body += chunk
        return bytes(body)

    def decoded(self, raw: bytes) -> Json:
        with ShapeChecked():
            return self.checked(load_reply(raw))

    def checked(self, reply: object) -> Json:
        if type(reply) is not dict:
            raise invalid_reply()
        if reports_error(reply):
            raise fault_in_reply(reply, self.secrets)
        return reply

    async def json(self) -> Json:
        return self.decoded(await self.read(MAX_REPLY_BYTES))


class UpstreamClient:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @asynccontextmanager
    async def open(
        self,
        upstream: Upstream,
        url: str,
        payload: bytes | None = None,
        secrets: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        only_once: bool = False,
        delivery: Delivery | None = None,
    ) -> AsyncIterator[UpstreamReply]:
        """Yields a successful reply. Leaving early closes the connection, which makes the engine stop.

        `only_once` is for a request that may have been sent before.
        """
        timeouts, headers = upstream.policy.timeouts, headers or {}
        if upstream.api_key:
            secrets, headers = [*secrets, upstream.api_key], {**headers, "authorization": f"Bearer {upstream.api_key}"}
        deadline, timeout, response = time.monotonic() + timeouts.first_byte_seconds, ReusableTimeout(), None
        request = Request(url, payload, headers, upstream.tls, timeouts.connect_seconds, only_once, delivery)
        try:
            response = await self._send(request, timeout.within(timeouts.first_byte_seconds))
            del payload, request  # A stream may last for minutes, and nothing needs these again.
            reply = UpstreamReply(response, timeout, deadline - time.monotonic(), timeouts.idle_seconds, secrets)
            if response.status != 200:
                raise refusal(response.status, response.headers, await reply.read(_MAX_ERROR_BYTES), secrets)
            yield reply
        finally:
            timeout.close()
            if response:
                response.close()

    async def _send(self, request: Request, timer: ReusableTimeout) -> Response:
        try:
            with timer:
                return await self._transport.send(request)
        except FAILURES as error:
            raise _translated(error) from None

    async def close(self) -> None:
        await self._transport.close()
