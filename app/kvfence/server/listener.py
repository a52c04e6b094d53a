"""Serves an ASGI app on a socket, inside an event loop that the caller owns."""

import asyncio
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import uvloop
from starlette.types import ASGIApp

from kvfence.errors import ConfigError
from kvfence.server.client_socket import NEW_CONNECTIONS, ClientSocket, SharedSocketState
from kvfence.server.connection_table import raise_open_file_limit
from kvfence.server.uvicorn_adapter import HttpServer
from kvfence.settings import Address, Settings
from kvfence.telemetry.logs import queued_stderr

# asyncio would take the whole backlog in one pass of the loop, past any limit on files, and uvloop only one.
_ACCEPTS_PER_PASS = 16
_RETRY_SECONDS = 0.1
_BACKLOG = 4096


class Acceptor:
    """Accepts connections at a pace that lets each be heard before newer ones can push it out."""

    def __init__(
        self, listener: socket.socket, new_socket: Callable[[], ClientSocket], shared: SharedSocketState
    ) -> None:
        self._listener = listener
        self._new_socket = new_socket
        self._scheduler = shared.scheduler
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        if self._opening:
            await asyncio.wait(self._opening)

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(0 if self._scheduler.is_backlogged(NEW_CONNECTIONS) else _ACCEPTS_PER_PASS):
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # The system is out of files or memory. The listener stays readable, and would spin the loop.
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_RETRY_SECONDS, self._watch)
                return
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_socket, client)
        except OSError:
            client.close()


@asynccontextmanager
async def listening(
    app: ASGIApp,
    where: Address | socket.socket,
    grace_seconds: int = 1,
    tls: ssl.SSLContext | None = None,
    connections: SharedSocketState | None = None,
) -> AsyncIterator[str]:
    """Yields the base URL. On leaving, requests in flight get a grace period to finish.

    Ports that are given the same `connections` share one set of limits.
    """
    listener = bind(where) if isinstance(where, Address) else where
    shared, server = connections or SharedSocketState(), HttpServer(app, grace_seconds)
    acceptor = Acceptor(listener, lambda: ClientSocket(server.new_protocol(), shared, tls), shared)
    try:
        yield f"{'https' if tls else 'http'}://{Address(*listener.getsockname()[:2])}"
    finally:
        await acceptor.close()
        await server.close()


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
