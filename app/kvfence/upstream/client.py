"""HTTP calls to upstreams. Every failure leaves here as an `UpstreamError`."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import httpx
import orjson

from kvfence.errors import UpstreamError
from kvfence.protocol.reading import Json
from kvfence.upstream.refusals import fault_in_reply, refusal
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import never_connected

MAX_REPLY_BYTES = 256 * 2**20
# A validation error may quote the whole request, more than once.
_MAX_ERROR_BYTES = 128 * 2**20
_DRAIN_SECONDS = 0.05


def invalid_reply() -> UpstreamError:
    return UpstreamError(502, "upstream_invalid", "The upstream's reply is not what this API returns. Check its URL.")


@contextmanager
def shape_checked() -> Iterator[None]:
    """A description reads replies as if they had its API's shape. One that has not is the upstream's fault."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise invalid_reply() from None


@contextmanager
def _failures_translated() -> Iterator[None]:
    try:
        yield
    except httpx.ConnectTimeout:
        raise UpstreamError(
            504, "upstream_timeout", "Connecting to the upstream timed out. Try again.", is_outage=True, never_sent=True
        ) from None
    except (TimeoutError, httpx.TimeoutException):
        raise UpstreamError(504, "upstream_timeout", "The upstream did not answer in time. Try again.") from None
    except (httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        message = "The upstream cannot be reached, or broke the connection. Try again shortly."
        if isinstance(error.__cause__, aiohttp.ClientSSLError):
            message = "TLS with the upstream failed. The operator should check its certificate, and its `tls` policy."
        raise UpstreamError(
            502, "upstream_unreachable", message, is_outage=True, never_sent=never_connected(error)
        ) from None


class Reply:
    def __init__(self, response: httpx.Response, deadline: float, idle_seconds: float, secrets: Sequence[str]) -> None:
        self.is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self.secrets = secrets
        self._chunks = response.aiter_bytes()
        self._deadline: float | None = deadline
        self._idle_seconds = idle_seconds

    async def next_chunk(self) -> bytes:
        """Empty at the end. Time spent between calls, waiting for a slow client, is not held against the upstream."""
        deadline, self._deadline = self._deadline, None
        with _failures_translated():
            async with asyncio.timeout(self._idle_seconds) if deadline is None else asyncio.timeout_at(deadline):
                return await anext(self._chunks, b"")

    async def drain(self) -> None:
        """Waits a moment for the body's end, after which the connection can be used again."""
        with suppress(TimeoutError, UpstreamError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self.next_chunk()

    async def read(self, limit: int = MAX_REPLY_BYTES) -> bytes:
        chunks, size = [], 0
        while chunk := await self.next_chunk():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise UpstreamError(502, "upstream_invalid", f"The upstream's reply is over {limit} bytes.")
        return b"".join(chunks)

    def decoded(self, raw: bytes) -> Json:
        try:
            reply = orjson.loads(raw)
        except orjson.JSONDecodeError:
            raise invalid_reply() from None
        if type(reply) is not dict:
            raise invalid_reply()
        if reply.get("error") or reply.get("object") == "error":
            raise fault_in_reply(reply, self.secrets)
        return reply

    async def json(self) -> Json:
        return self.decoded(await self.read())


class UpstreamClient:
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    @asynccontextmanager
    async def open(
        self,
        upstream: Upstream,
        url: str,
        payload: bytes | None = None,
        secrets: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Reply]:
        """Yields a successful reply. Leaving early closes the connection, which makes the engine stop."""
        timeouts = upstream.policy.timeouts
        secrets = [*secrets, upstream.api_key] if upstream.api_key else secrets
        deadline = asyncio.get_running_loop().time() + timeouts.first_byte_seconds
        with _failures_translated():
            async with asyncio.timeout_at(deadline):
                response = await self._transport.handle_async_request(_request(upstream, url, payload, headers or {}))
        try:
            reply = Reply(response, deadline, timeouts.idle_seconds, secrets)
            if response.status_code != 200:
                raise refusal(response.status_code, response.headers, await reply.read(_MAX_ERROR_BYTES), secrets)
            yield reply
        finally:
            await response.aclose()

    async def close(self) -> None:
        await self._transport.aclose()


def _request(upstream: Upstream, url: str, payload: bytes | None, extra: Mapping[str, str]) -> httpx.Request:
    headers = {**extra, "content-type": "application/json", "accept-encoding": "identity", "user-agent": "kvfence"}
    if upstream.api_key:
        headers["authorization"] = f"Bearer {upstream.api_key}"
    extensions = {"timeout": {"connect": upstream.policy.timeouts.connect_seconds}, "tls": upstream.tls}
    return httpx.Request("POST" if payload else "GET", url, headers=headers, content=payload, extensions=extensions)
