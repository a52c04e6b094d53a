"""HTTP calls to upstreams. Every failure leaves here as an `UpstreamError`."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import lru_cache

import httpx

from kvfence.apis.content import Json
from kvfence.apis.json_pieces import load_reply
from kvfence.errors import UpstreamError
from kvfence.resources.timeout import ReusableTimeout
from kvfence.upstream.refusals import fault_in_reply, refusal
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import TlsError

MAX_REPLY_BYTES = 64 * 2**20
"""The limit for replies to the gateway's own calls. A tenant's reply is bounded by the memory budget."""
# A validation error may quote the whole request, more than once, and only its start is passed on.
_MAX_ERROR_BYTES = 256 * 2**10
_DRAIN_SECONDS = 0.05
_KNOWN_URLS = 1024
_FAILURES = (TimeoutError, httpx.HTTPError)


def invalid_reply() -> UpstreamError:
    return UpstreamError(502, "upstream_invalid", "The upstream's reply is not what this API returns. Check its URL.")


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


def _translated(error: Exception) -> UpstreamError:
    if isinstance(error, httpx.ConnectTimeout):
        message = "Connecting to the upstream timed out. Try again."
        return UpstreamError(504, "upstream_timeout", message, is_outage=True, never_sent=True)
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return UpstreamError(504, "upstream_timeout", "The upstream did not answer in time. Try again.")
    message = "The upstream cannot be reached, or broke the connection. Try again shortly."
    if isinstance(error, TlsError):
        message = "TLS with the upstream failed. The operator should check its certificate, and its `tls` policy."
    return UpstreamError(
        502, "upstream_unreachable", message, is_outage=True, never_sent=isinstance(error, httpx.ConnectError)
    )


class UpstreamReply:
    def __init__(
        self,
        response: httpx.Response,
        timeout: ReusableTimeout,
        first_seconds: float,
        idle_seconds: float,
        secrets: Sequence[str],
    ) -> None:
        self.is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self.declared_bytes = int(response.headers.get("content-length", 0))
        self.secrets = secrets
        # Compression is not requested, so httpx's decoders, which cost two generators a chunk, are usually skipped.
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._chunks = response.aiter_bytes() if "content-encoding" in response.headers else aiter(response.stream)
        self._timeout = timeout
        self._next_seconds, self._idle_seconds = first_seconds, idle_seconds

    async def next_chunk(self) -> bytes:
        """Returns b"" at the end. Time between calls, spent waiting for a slow client, is not part of the timeout."""
        seconds, self._next_seconds = self._next_seconds, self._idle_seconds
        try:
            with self._timeout.within(seconds):
                return await anext(self._chunks, b"")
        except _FAILURES as error:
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
        if reply.get("error") or reply.get("object") == "error":
            raise fault_in_reply(reply, self.secrets)
        return reply

    async def json(self) -> Json:
        return self.decoded(await self.read(MAX_REPLY_BYTES))


class UpstreamClient:
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport
        self._parsed = lru_cache(_KNOWN_URLS)(httpx.URL)

    @asynccontextmanager
    async def open(
        self,
        upstream: Upstream,
        url: str,
        payload: bytes | None = None,
        secrets: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        only_once: bool = False,
    ) -> AsyncIterator[UpstreamReply]:
        """Yields a successful reply. Leaving early closes the connection, which makes the engine stop.

        `only_once` is for a request that may have been sent before.
        """
        timeouts = upstream.policy.timeouts
        secrets = [*secrets, upstream.api_key] if upstream.api_key else secrets
        deadline = time.monotonic() + timeouts.first_byte_seconds
        request = _request(upstream, self._parsed(url), payload, headers or {})
        request.extensions["only_once"] = only_once
        with closing(ReusableTimeout()) as timeout:
            try:
                with timeout.within(timeouts.first_byte_seconds):
                    response = await self._transport.handle_async_request(request)
            except _FAILURES as error:
                raise _translated(error) from None
            del payload, request  # A stream may last for minutes, and nothing needs these again.
            try:
                reply = UpstreamReply(response, timeout, deadline - time.monotonic(), timeouts.idle_seconds, secrets)
                if response.status_code != 200:
                    raise refusal(response.status_code, response.headers, await reply.read(_MAX_ERROR_BYTES), secrets)
                yield reply
            finally:
                await response.aclose()

    async def close(self) -> None:
        await self._transport.aclose()


def _request(upstream: Upstream, url: httpx.URL, payload: bytes | None, extra: Mapping[str, str]) -> httpx.Request:
    headers = {**extra, "authorization": f"Bearer {upstream.api_key}"} if upstream.api_key else extra
    extensions = {"timeout": {"connect": upstream.policy.timeouts.connect_seconds}, "tls": upstream.tls}
    # Given a stream, httpx leaves the host and length to the transport, which would work them out again anyway.
    stream = httpx.ByteStream(payload or b"")
    return httpx.Request("POST" if payload else "GET", url, headers=headers, stream=stream, extensions=extensions)
