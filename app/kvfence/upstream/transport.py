"""The pool of connections to upstreams."""

import asyncio
import time
from typing import Any
from weakref import WeakSet

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from kvfence.upstream.tls import Tls

# Below the 5 s after which vLLM closes an idle connection.
KEEP_ALIVE_SECONDS = 4
_CLOSING_RACE_SECONDS = 1
_MAX_STALE_CONNECTIONS = 8


class _Connector(aiohttp.TCPConnector):
    def __init__(self, tls: Tls | None) -> None:
        super().__init__(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls.context if tls else True)
        self.reusing: WeakSet[Any] = WeakSet()
        """The tasks whose latest connection had been used before."""
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        self.reusing.discard(asyncio.current_task())
        connection = await super().connect(*args, **options)
        if connection.protocol in self._used:
            self.reusing.add(asyncio.current_task())
        self._used.add(connection.protocol)
        return connection


class _Pool:
    def __init__(self, tls: Tls | None) -> None:
        self._connector = _Connector(tls)
        session = aiohttp.ClientSession(connector=self._connector, cookie_jar=aiohttp.DummyCookieJar())
        # The session has its own TLS settings, so the transport need not load the system's certificates.
        self._transport = AiohttpTransport(client=session, verify=False)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        for _ in range(_MAX_STALE_CONNECTIONS):
            sent = time.monotonic()
            try:
                return await self._transport.handle_async_request(request)
            except httpx.NetworkError:
                # An idle connection that breaks at once was closed by the engine as the request set out.
                is_stale = asyncio.current_task() in self._connector.reusing
                if not is_stale or time.monotonic() - sent > _CLOSING_RACE_SECONDS:
                    raise
        return await self._transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._transport.aclose()


class PooledTransport(httpx.AsyncBaseTransport):
    """With no cap on connections, and no cookie jar. A request's `tls` extension picks its pool."""

    def __init__(self) -> None:
        self._pools: dict[Tls | None, _Pool] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        tls = request.extensions.get("tls")
        if tls not in self._pools:
            self._pools[tls] = _Pool(tls)
        return await self._pools[tls].handle_async_request(request)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()


def never_connected(error: Exception) -> bool:
    return isinstance(error, httpx.ConnectTimeout) or isinstance(error.__cause__, aiohttp.ClientConnectorError)
