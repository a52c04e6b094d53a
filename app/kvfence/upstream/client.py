"""HTTP calls to upstreams. Every failure leaves here as an `UpstreamError`."""

import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import lru_cache, partial
from typing import Protocol

import httpx

from kvfence.apis.content import Json
from kvfence.apis.jsontext import load_reply
from kvfence.errors import UpstreamError
from kvfence.policy.models import Timeouts
from kvfence.resources.timeout import ReusableTimeout
from kvfence.upstream.refusals import fault_in_reply, refusal
from kvfence.upstream.routing import Upstream
from kvfence.upstream.tls import Tls
from kvfence.upstream.transport import FAILURES, Delivery

MAX_REPLY_BYTES = 64 * 2**20
"""The limit for replies to the gateway's own calls. A tenant's reply is bounded by the memory budget."""
# A validation error may quote the whole request, more than once, and only its start is passed on.
_MAX_ERROR_BYTES = 256 * 2**10
_DRAIN_SECONDS = 0.05
_KNOWN_URLS = 8192
_FORGOTTEN_REQUEST = httpx.Request("GET", "")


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
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def _translated(error: Exception) -> UpstreamError:
    _drop_tracebacks(error)
    if isinstance(error, httpx.ConnectTimeout):
        message = "Connecting to the upstream timed out. Try again."
        return UpstreamError(504, "upstream_timeout", message, is_outage=True, never_sent=True)
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return UpstreamError(504, "upstream_timeout", "The upstream did not answer in time. Try again.")
    message = "The upstream cannot be reached, or broke the connection. Try again shortly."
    never_sent = isinstance(error, httpx.ConnectError)
    if isinstance(error, httpx.ProxyError):
        never_sent, message = True, f"The upstream's proxy {error}. The operator should check its `proxy` setting."
    elif never_sent and isinstance(error.__cause__, ssl.SSLError):
        message = "TLS with the upstream failed. The operator should check its certificate, and its `tls` policy."
    unreachable = UpstreamError(502, "upstream_unreachable", message, is_outage=True, never_sent=never_sent)
    unreachable.was_refused = isinstance(getattr(error.__cause__, "os_error", None), ConnectionRefusedError)
    return unreachable


def _chunk_reader(response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
    """Prefers the transport's own reader: with httpx's, every token would pass through several generators."""
    return response.extensions.get("read_chunk") or partial(anext, response.aiter_bytes(), b"")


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
        self._read = _chunk_reader(response)
        self._timeout = timeout
        self._next_seconds = first_seconds
        self._idle_seconds = idle_seconds

    async def next_chunk(self) -> bytes:
        """Returns b"" at the end. Time between calls, spent waiting for a slow client, is not part of the timeout."""
        seconds = self._next_seconds
        self._next_seconds = self._idle_seconds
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


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        pass


class _CookielessClient(httpx.AsyncClient):
    """One client serves every tenant, so it keeps nothing from a reply."""

    cookies = _NoCookies()  # type: ignore[override]


class _OpenCall:
    """Sends a request when it is entered, and closes the reply when it is left."""

    def __init__(
        self, http: httpx.AsyncClient, request: httpx.Request, timeouts: Timeouts, secrets: Sequence[str]
    ) -> None:
        self._http = http
        self._request = request
        self._timeouts = timeouts
        self._secrets = secrets
        self._response: httpx.Response | None = None

    async def __aenter__(self) -> UpstreamReply:
        self._timer = ReusableTimeout()
        deadline = time.monotonic() + self._timeouts.first_byte_seconds
        try:
            response = self._response = await self._send()
            seconds_left = deadline - time.monotonic()
            reply = UpstreamReply(response, self._timer, seconds_left, self._timeouts.idle_seconds, self._secrets)
            if response.status_code != 200:
                raise refusal(response.status_code, response.headers, await reply.read(_MAX_ERROR_BYTES), self._secrets)
        except BaseException:
            await self.__aexit__()
            raise
        return reply

    async def __aexit__(self, *error: object) -> None:
        self._timer.close()
        if response := self._response:
            await response.aclose()
            # httpx's stream refers back to its response, and only the collector would free the two.
            response.stream = httpx.ByteStream(b"")

    async def _send(self) -> httpx.Response:
        try:
            with self._timer.within(self._timeouts.first_byte_seconds):
                response = await self._http.send(self._request, stream=True)
        except FAILURES as error:
            raise _translated(error) from None
        # A stream may last for minutes, and nothing needs the payload again.
        response.request = self._request = _FORGOTTEN_REQUEST
        response.headers.encoding = "latin-1"  # Otherwise httpx decodes every header to find one that fits.
        return response


def _destination(url: str, tls: Tls | None) -> tuple[httpx.URL, ssl.SSLContext | None]:
    """Memoised, this also gives equal TLS files one context, and so the same connections, across reloads."""
    return httpx.URL(url), tls.context if tls else None


class JsonSource(Protocol):
    async def fetch(self, upstream: Upstream, url: str, payload: bytes | None = None) -> Json: ...


class UpstreamClient:
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        # At INFO, httpx logs every URL, and the path of an operator's may hold a secret.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._http = _CookielessClient(transport=transport, auth=httpx.Auth(), trust_env=False)
        self._destination = lru_cache(_KNOWN_URLS)(_destination)

    def open(
        self,
        upstream: Upstream,
        url: str,
        payload: bytes | None = None,
        secrets: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        only_once: bool = False,
        delivery: Delivery | None = None,
    ) -> AbstractAsyncContextManager[UpstreamReply]:
        """Yields a successful reply. Leaving early closes the connection, which makes the engine stop.

        The payload is JSON. Without one, the request is a GET. `only_once` is for a request that may have been sent
        before.
        """
        timeouts = upstream.policy.timeouts
        if upstream.api_key:
            secrets = [*secrets, upstream.api_key]
            headers = {**(headers or {}), "authorization": f"Bearer {upstream.api_key}"}
        parsed_url, ssl_context = self._destination(url, upstream.tls)
        extensions = {
            "timeout": {"connect": timeouts.connect_seconds},
            "ssl_context": ssl_context,
            "proxy": upstream.proxy,
            "only_once": only_once,
            "delivery": delivery,
        }
        # Given a stream, httpx leaves `Host` and `Content-Length` to aiohttp, which works them out in any case.
        body = httpx.ByteStream(payload or b"")
        request = httpx.Request("POST" if payload else "GET", parsed_url, stream=body, extensions=extensions)
        request.read()
        if headers:
            request.headers = httpx.Headers(headers, encoding="utf-8")
        return _OpenCall(self._http, request, timeouts, secrets)

    async def fetch(self, upstream: Upstream, url: str, payload: bytes | None = None) -> Json:
        async with self.open(upstream, url, payload) as reply:
            return await reply.json()

    async def close(self) -> None:
        await self._http.aclose()
