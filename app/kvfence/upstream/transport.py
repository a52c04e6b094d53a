"""httpx's transport to the engines: httpx-aiohttp, with rules for when a connection is reused or a request resent."""

import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakSet

import aiohttp
import httpx
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

# Below the 5 s after which vLLM closes an idle connection.
KEEP_ALIVE_SECONDS = 4
CLOSING_RACE_SECONDS = 1
FAILURES = (httpx.RequestError, aiohttp.ClientError, HttpProcessingError, OSError)
"""What a call or a read raises. `TimeoutError` is among them."""
_READ_BUFFER_BYTES = 16 * 2**10
_SMALL_BODY_BYTES = 16 * 2**10
_SENT_HEADERS = (("content-type", "application/json"), ("accept-encoding", "identity"), ("user-agent", "kvfence"))
# httpx would expand a body a second time, and it fails on a redirect's bad target even when it does not follow it.
_HIDDEN_HEADERS = ("content-encoding", "location")


@dataclass(slots=True)
class Delivery:
    """Tells a caller whether the engine can have its request, even if the call is cancelled and so returns nothing."""

    is_sent: bool = False


class PooledTransport(httpx.AsyncBaseTransport):
    """Has no cap on connections. If an idle one breaks as it is reused, the request is sent once more, on a new one.

    httpx's `ConnectError`, `ConnectTimeout` and `ProxyError` mean that the engine took nothing. A request's extensions
    may hold an `ssl_context`, a `proxy`, a `delivery`, and `only_once`, for one that takes a new connection and is not
    sent again. A response has the extension `read_chunk`, which returns what has come of the body, and b"" at its end.
    """

    def __init__(self) -> None:
        self._pool = _Pool()
        self._session = aiohttp.ClientSession(
            connector=self._pool,
            headers=_SENT_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_READ_BUFFER_BYTES,
            request_class=_EngineRequest,
        )
        # httpx-aiohttp does not use this with a given session, but without it would load a CA bundle.
        self._unused_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        trip = _RoundTrip(self._session, request)
        # httpx-aiohttp passes no extensions on to its session, so each request gets a stand-in that adds them.
        adapter = AiohttpTransport(self._unused_context, client=lambda: cast(aiohttp.ClientSession, trip))
        response = await adapter.handle_async_request(request)
        response.stream = trip
        response.extensions["read_chunk"] = trip.reply.content.readany
        for name in _HIDDEN_HEADERS:
            if name in trip.reply.headers:
                del response.headers[name]
        return response

    async def aclose(self) -> None:
        await self._session.close()
        await self._pool.fresh.close()


class _RoundTrip(httpx.AsyncByteStream):
    """One request and its reply. It is the session that httpx-aiohttp calls, and the body that httpx reads."""

    connection: "_HeldConnection"
    reply: aiohttp.ClientResponse

    def __init__(self, session: aiohttp.ClientSession, request: httpx.Request) -> None:
        self.delivery: Delivery = request.extensions.get("delivery") or Delivery()
        self.needs_new_connection: bool = request.extensions.get("only_once", False)
        self.reused_at: float | None = None
        self._session = session
        self._ssl_context: ssl.SSLContext | None = request.extensions.get("ssl_context")
        self._proxy: str | None = request.extensions.get("proxy")
        self._is_small = len(request.content) <= _SMALL_BODY_BYTES

    def request(
        self, method: str, url: Any, headers: httpx.Headers, data: bytes | None, timeout: Any, **unused: object
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaves a compressed reply to aiohttp, which unlike httpx expands it in steps of a bounded size."""
        return self._session.request(
            method,
            url,
            headers=headers.multi_items(),
            data=data and _BytesPayload(data),
            timeout=timeout,
            ssl=self._ssl_context or True,
            proxy=self._proxy,
            allow_redirects=False,
            middlewares=(self._send,),
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.reply.content.readany():
            yield chunk

    async def aclose(self) -> None:
        """The connection is used again only if all of the request has left, and all of the reply has come."""
        # An engine may refuse a body without reading it, and TLS does not tell how much of it is still queued.
        was_taken = self.reply.status == 200 or (self.reply.status > 200 and self._is_small)
        if was_taken and self.reply.content.is_eof():
            self.connection.give_back()
        else:
            self.connection.close()
            self.reply.close()

    async def _send(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        """Raises httpx's errors: after its own aiohttp repeats a GET, and httpx-aiohttp says `ConnectError` of most."""
        cast(_EngineRequest, request).trip = self
        try:
            self.reply = await self._send_at_most_twice(request, send)
        except aiohttp.ConnectionTimeoutError as error:
            raise httpx.ConnectTimeout("Connecting timed out.") from error
        except aiohttp.ClientProxyConnectionError as error:
            raise httpx.ProxyError("cannot be reached") from error
        except aiohttp.ClientHttpProxyError as error:
            raise httpx.ProxyError(f"refused the connection with status {error.status}") from error
        except aiohttp.ClientConnectorError as error:
            raise httpx.ConnectError("Connecting failed.") from error
        except (aiohttp.ClientError, OSError) as error:
            raise httpx.ReadError("No reply came.") from error
        self.reply.reason = None  # httpx-aiohttp fails on one that is not UTF-8.
        return self.reply

    async def _send_at_most_twice(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        try:
            return await send(request)
        except aiohttp.ClientConnectionError:
            # An idle connection that breaks at once was closed by the engine as the request set out.
            if self.reused_at is None or time.monotonic() - self.reused_at > CLOSING_RACE_SECONDS:
                raise
        self.delivery.is_sent = False
        self.needs_new_connection = True
        return await send(request)


class _EngineRequest(aiohttp.ClientRequest):
    DEFAULT_HEADERS = {}  # noqa: RUF012
    trip: _RoundTrip


class _BytesPayload(aiohttp.Payload):
    """Given plain bytes, aiohttp warns of each large body, and the warning refers to the body."""

    def __init__(self, content: bytes) -> None:
        super().__init__(None, content_type="application/json")
        self._content = content

    @property
    def size(self) -> int:
        return len(self._content)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._content.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        await writer.write(self._content)


class _Pool(aiohttp.TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        # Retries use new connections: when one idle connection has been closed, the others probably have been too.
        self.fresh = aiohttp.TCPConnector(limit=0, force_close=True)
        self._used: WeakSet[object] = WeakSet()

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Connection:
        trip = cast(_EngineRequest, req).trip
        connect = self.fresh.connect if trip.needs_new_connection else super().connect
        connection = await connect(req, *args, **options)
        trip.connection = _HeldConnection(connection, trip.delivery)
        protocol = connection.protocol
        if protocol in self._used:
            trip.reused_at = time.monotonic()
        else:
            self._used.add(protocol)
        if protocol is None or protocol.should_close:
            # It has received something while it was idle, which must not pass for the reply to this request.
            trip.connection.close()
            raise aiohttp.ServerDisconnectedError
        trip.delivery.is_sent = True
        return cast(Connection, trip.connection)


class _HeldConnection:
    """Stands in for a connection that aiohttp would give back to the pool as soon as a reply has ended."""

    def __init__(self, connection: Connection, delivery: Delivery) -> None:
        self._connection = connection
        self._delivery = delivery
        self.protocol = connection.protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def release(self) -> None:
        pass

    def give_back(self) -> None:
        """Closes the connection instead, if some of the request has not left."""
        if self._has_unsent_bytes():
            return self.close()
        self._connection.release()

    def close(self) -> None:
        if self._has_unsent_bytes():
            self._delivery.is_sent = False
        if transport := self._connection.transport:
            transport.abort()  # Closing would first wait to send what is queued.
        self._connection.close()

    def _has_unsent_bytes(self) -> bool:
        transport = self._connection.transport
        return bool(transport and transport.get_write_buffer_size())
