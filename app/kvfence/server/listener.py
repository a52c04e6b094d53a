"""Serves an ASGI app with uvicorn, inside an event loop that the caller owns."""

import asyncio
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial

import uvicorn
import uvloop
from starlette.types import ASGIApp

from kvfence.errors import ConfigError
from kvfence.server.connection_table import ConnectionTable, raise_open_file_limit
from kvfence.server.protocol import BODY_READ_BYTES, BoundedProtocol
from kvfence.settings import Address, Settings
from kvfence.telemetry.logs import queued_stderr

TICKS_PER_SWEEP = 10
"""uvicorn ticks ten times a second."""

# uvloop accepts one connection from a socket in each pass of the loop. When passes are long, a new client would wait
# for seconds behind another's burst, so uvicorn is given this many copies of the socket.
_ACCEPTS_PER_PASS = 16
_BACKLOG = 4096


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """One process may run several servers, so it handles signals itself."""
        return nullcontext()

    async def on_tick(self, counter: int) -> bool:
        """Sweeps for connections whose time is up, which spares each request a timer."""
        if counter % TICKS_PER_SWEEP == 0:
            now = asyncio.get_running_loop().time()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, BoundedProtocol)
                connection.close_if_late(now)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Gives the requests that uvicorn cancels a moment to say so, and then closes what is left."""
        await super().shutdown(sockets)
        if cancelled := self.server_state.tasks:
            await asyncio.wait(cancelled, timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@asynccontextmanager
async def listening(
    app: ASGIApp,
    where: Address | socket.socket,
    grace_seconds: int = 1,
    tls: ssl.SSLContext | None = None,
    connections: ConnectionTable | None = None,
) -> AsyncIterator[str]:
    """Yields the base URL. On leaving, requests in flight get a grace period to finish.

    Ports that are given the same `connections` share one set of limits.
    """
    listener = bind(where) if isinstance(where, Address) else where
    # Workers share this flag, and `dup` would clear it, which leaves another worker stuck in `accept`.
    listener.setblocking(False)
    sockets = [listener, *(listener.dup() for _ in range(_ACCEPTS_PER_PASS - 1))]
    server = _Server(_config(app, grace_seconds, tls, connections or ConnectionTable()))
    serving = asyncio.ensure_future(server.serve(sockets))
    try:
        yield f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"
    finally:
        server.should_exit = True
        await serving


def _config(app: ASGIApp, grace_seconds: int, tls: ssl.SSLContext | None, table: ConnectionTable) -> uvicorn.Config:
    read_buffer = memoryview(bytearray(BODY_READ_BYTES))
    return uvicorn.Config(
        app,
        http=partial(BoundedProtocol, table, read_buffer, tls),  # type: ignore[arg-type]
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=grace_seconds,
    )


def run_until_signal(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main`, and sets its event on SIGINT or SIGTERM. A second signal ends the process at once."""

    async def run() -> None:
        stop = asyncio.Event()
        loop = asyncio.get_running_loop()

        def on_signal(number: signal.Signals) -> None:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
            stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
        await main(stop)

    raise_open_file_limit()
    with queued_stderr():
        uvloop.run(run())


def server_tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        fix = "Give readable PEM files, with a key that fits the certificate and has no password."
        raise ConfigError(f"KVFENCE_TLS_CERT and KVFENCE_TLS_KEY cannot be loaded ({error.strerror}). {fix}") from None
    return context


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(tuple(address), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ConfigError(f"Cannot listen on {address.host}:{address.port}: {cause}. Choose another address.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
