"""Serves an ASGI app on a socket, inside an event loop that the caller owns."""

import asyncio
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
import uvloop
from starlette.types import ASGIApp

from kvfence.errors import ConfigError
from kvfence.http.acceptor import Acceptor
from kvfence.http.client_socket import ClientSocket, Connections
from kvfence.http.connection import BoundedProtocol
from kvfence.http.connection_table import raise_open_file_limit
from kvfence.settings import Address, Settings
from kvfence.telemetry.logs import queued_stderr

# Longer than the 60 s for which load balancers commonly keep an idle connection.
KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """One process may run several servers, so signals are its own to handle."""
        return nullcontext()


@asynccontextmanager
async def listening(
    app: ASGIApp,
    where: Address | socket.socket,
    grace_seconds: int = 1,
    tls: ssl.SSLContext | None = None,
    connections: Connections | None = None,
) -> AsyncIterator[str]:
    """Yields the base URL. On leaving, requests in flight get a grace period to finish.

    Ports that are given the same `connections` share one set of limits.
    """
    listener = bind(where) if isinstance(where, Address) else where
    shared, config = connections or Connections(), _config(app, grace_seconds)
    config.load()
    server = _Server(config)
    state = server.server_state
    # uvicorn gets no socket. It keeps the Date header current, and winds the connections down at the end.
    serving = asyncio.create_task(server.serve([]))
    acceptor = Acceptor(listener, lambda: ClientSocket(BoundedProtocol(config, state, {}), shared, tls), shared)
    try:
        yield f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"
    finally:
        server.should_exit = True
        await acceptor.close()
        await serving
        if cancelled := state.tasks:
            await asyncio.wait(cancelled, timeout=1)
        for connection in list(state.connections):
            connection.transport.abort()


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


def _config(app: ASGIApp, grace_seconds: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=BoundedProtocol,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=grace_seconds,
    )
