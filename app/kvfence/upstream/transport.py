"""An httpx transport over aiohttp's pool of connections, which is many times faster than httpx's own."""

import asyncio
import time
from typing import Any, Self
from weakref import WeakSet

import aiohttp
import httpx
from yarl import URL

from kvfence.upstream.tls import Tls

# Below the 5 s after which vLLM closes an idle connection.
KEEP_ALIVE_SECONDS = 4
CLOSING_RACE_SECONDS = 1
_READ_BUFFER_BYTES = 16 * 2**10
_SENT_HEADERS = (("content-type", "application/json"), ("accept-encoding", "identity"), ("user-agent", "kvfence"))
_READ_HEADERS = ("content-type", "content-length", "content-encoding", "retry-after")
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError)


class TlsError(httpx.ConnectError):
    """The TLS handshake failed."""


class PooledTransport(httpx.AsyncBaseTransport):
    """Sends JSON, with no cap on connections and no cookie jar, and keeps only the reply headers that are read.

    A request's `tls` extension picks its pool. If an idle connection breaks as it is reused, the request is sent once
    more, on a new one; with the `only_once` extension it takes a new one from the start. `httpx.ConnectError` and
    `ConnectTimeout` mean that the engine took nothing.
    """

    def __init__(self) -> None:
        self._pools: dict[Tls | None, _Pool] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        tls = request.extensions.get("tls")
        if tls not in self._pools:
            self._pools[tls] = _Pool(tls)
        try:
            response = await self._pools[tls].send(request)
        except _FAILURES as error:
            raise _as_httpx(error) from error
        headers = [
            (name, value) for name in _READ_HEADERS if (value := response.headers.get(name, "")).isascii() and value
        ]
        return httpx.Response(response.status, headers=headers, stream=_ResponseStream(response))

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.close()


class _Connector(aiohttp.TCPConnector):
    def __init__(self, tls: Tls | None) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls.context if tls else True)
        self.reusing: set[object] = set()
        """The tasks whose connection had been used before."""
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **options)
        if connection.protocol in self._used:
            self.reusing.add(asyncio.current_task())
        else:
            self._used.add(connection.protocol)
        return connection


class _Pool:
    def __init__(self, tls: Tls | None) -> None:
        self._connector = _Connector(tls)
        self._reusing = _session(self._connector)
        # Retries use new connections: when one idle connection has been closed, the others probably have been too.
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls.context if tls else True))

    async def send(self, request: httpx.Request) -> aiohttp.ClientResponse:
        if not request.extensions.get("only_once"):
            sent, task = time.monotonic(), asyncio.current_task()
            try:
                return await _send(self._reusing, request)
            except aiohttp.ClientConnectionError:
                # An idle connection that breaks at once was closed by the engine as the request set out.
                if task not in self._connector.reusing or time.monotonic() - sent > CLOSING_RACE_SECONDS:
                    raise
            finally:
                self._connector.reusing.discard(task)
        return await _send(self._fresh, request)

    async def close(self) -> None:
        await self._reusing.close()
        await self._fresh.close()


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        headers=_SENT_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=_READ_BUFFER_BYTES,
    )


async def _send(session: aiohttp.ClientSession, request: httpx.Request) -> aiohttp.ClientResponse:
    return await session.request(
        request.method,
        URL(str(request.url), encoded=True),
        headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
        data=request.read() or None,
        allow_redirects=False,
        timeout=aiohttp.ClientTimeout(connect=request.extensions.get("timeout", {}).get("connect")),
    )


class _ResponseStream(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._response.content.readany()
        except _FAILURES as error:
            raise _as_httpx(error) from error
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        """Closes the connection if the body has not all come, and otherwise keeps it."""
        self._response.release()


def _as_httpx(error: Exception) -> httpx.TransportError:
    kinds = (
        (aiohttp.ConnectionTimeoutError, httpx.ConnectTimeout),
        (aiohttp.ClientSSLError, TlsError),
        (aiohttp.ClientConnectorError, httpx.ConnectError),
    )
    return next((ours for theirs, ours in kinds if isinstance(error, theirs)), httpx.ReadError)(type(error).__name__)
