"""All use of uvicorn's internals: its server, and its HTTP/1.1 protocol, held to limits that uvicorn does not set.

`tests/server/test_uvicorn_adapter.py` lists what is relied on, and fails when a new uvicorn changes any of it.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kvfence.server.client_socket import BULK_READ_BYTES, READ_BYTES, ClientSocket
from kvfence.server.connection import SCOPE_KEY, ClientConnection

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 128
MAX_CHUNK_FRAMING_BYTES = 16 * 2**10
MAX_PIPELINED_REQUESTS = 128
MAX_DISCARDED_BYTES = 256 * 2**20
HEAD_SECONDS = 30
# Load balancers commonly keep an idle connection for 60 s.
KEEP_ALIVE_SECONDS = 75

# Each time that a refused upload sends this much, it gets `HEAD_SECONDS` more to finish and read its refusal.
_DISCARD_PROGRESS_BYTES = 256 * 2**10
# The parser cannot be interrupted, and this many bytes of one-byte chunks take it under a millisecond.
_SLICE_BYTES = 4 * 2**10
_CHUNKED_WINDOW_BYTES = 64 * 2**10
# The parser, the scope and the app each hold a copy of a head.
_HEAD_COPIES = 3
_MEMORY_PER_HEADER = 256


class HttpServer(uvicorn.Server):
    """A server with no socket of its own, which keeps the Date header current and winds connections down."""

    def __init__(self, app: ASGIApp, grace_seconds: int) -> None:
        config = uvicorn.Config(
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
        config.load()
        super().__init__(config)
        self._serving = asyncio.create_task(self.serve([]))

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """One process may run several servers, so it handles signals itself."""
        return nullcontext()

    def new_protocol(self) -> "BoundedProtocol":
        return BoundedProtocol(self.config, self.server_state, {})

    async def close(self) -> None:
        self.should_exit = True
        await self._serving
        if cancelled := self.server_state.tasks:
            await asyncio.wait(cancelled, timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _FlowControl(FlowControl):
    """The socket decides when to read. uvicorn only tells it that the app is asking for the body."""

    def __init__(self, transport: asyncio.Transport, on_receive: Callable[[], None]) -> None:
        super().__init__(transport)
        self._on_receive = on_receive

    def pause_reading(self) -> None:
        pass

    def resume_reading(self) -> None:
        self._on_receive()


class BoundedProtocol(HttpToolsProtocol):
    """A request is not parsed until the reply to the one before it has left the process."""

    _socket: ClientSocket
    _connection: ClientConnection | None = None
    _timer: asyncio.TimerHandle | None = None
    _in_head = _in_body = _is_body_wanted = _keeps_alive_after_continue = False
    _declared_length = b"0"
    _declared_left = 0
    """What is still to come of a body that has a Content-Length."""
    _framing_bytes = 0
    """The bytes of the head so far, or those since the last byte of a chunked body."""
    _head_memory = _discarded = _pipelined = 0
    _fault = "The request is not valid HTTP/1.1."

    def connection_made(self, transport: ClientSocket) -> None:  # type: ignore[override]
        self._socket = transport
        super().connection_made(transport)  # type: ignore[arg-type]
        self.flow = _FlowControl(self.transport, self._on_receive)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        if self._connection:
            self._connection.hang_up()
        # Each of these leads back here, and a cycle would stay in memory until the next collection.
        self.flow = self.cycle = None  # type: ignore[assignment]

    def shutdown(self) -> None:
        self._keeps_alive_after_continue = False
        if self.is_busy:
            self.cycle.keep_alive = False
        else:
            self._socket.close_now()

    @property
    def is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_receiving(self) -> bool:
        return self._in_head or self._in_body

    @property
    def is_ready(self) -> bool:
        return self.read_size > 0 if self._in_body else not (self.is_busy or self.flow.write_paused)

    @property
    def read_size(self) -> int:
        """The size is small until the app asks for the body, and 0 while the app has yet to take what has come."""
        if not self._in_body:
            return READ_BYTES
        if self.cycle.response_complete:
            return min(self._declared_left, BULK_READ_BYTES) or READ_BYTES
        if not self._is_body_wanted:
            return READ_BYTES if len(self.cycle.body) < _SLICE_BYTES else 0
        if len(self.cycle.body) >= (BULK_READ_BYTES if self._declared_left else _CHUNKED_WINDOW_BYTES):
            return 0
        return min(self._declared_left, BULK_READ_BYTES) or READ_BYTES

    @property
    def memory(self) -> int:
        """A body that the app has asked for is paid for from the memory budget, and is left out."""
        body = len(self.cycle.body) if self.cycle and not self._is_body_wanted else 0
        headers = len(self.headers) * _MEMORY_PER_HEADER if self._in_head else 0
        return self._head_memory + self._framing_bytes * _HEAD_COPIES + headers + body

    def consume(self, data: bytearray) -> int:
        """Parses a slice from the start of `data`, and returns its length."""
        self._unset_keepalive_if_required()
        size = min(self._declared_left, len(data)) or _slice_length(data)
        if self._in_body and not self.is_busy:
            self.count_discarded(size)
        self._framing_bytes += size
        if not self._in_body and self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")
        else:
            self._parse(data[:size])
        if self._in_body and self._framing_bytes > MAX_CHUNK_FRAMING_BYTES:
            self._refuse(f"A chunk's extensions or the trailers are larger than {MAX_CHUNK_FRAMING_BYTES} bytes.")
        if self.cycle and not (self.is_busy or self._in_body):
            self._await_request()
        elif not self.is_busy:
            self._start_timer()
        return size

    def count_discarded(self, size: int) -> None:
        before, self._discarded = self._discarded, self._discarded + size
        if self._discarded > MAX_DISCARDED_BYTES:
            self._socket.close_now()
        elif before // _DISCARD_PROGRESS_BYTES < self._discarded // _DISCARD_PROGRESS_BYTES:
            self._stop_timer()
            self._start_timer()

    def on_linger(self) -> None:
        self._start_timer()
        if self.is_busy:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
            assert self._connection
            self._connection.hang_up()

    def on_shed(self) -> None:
        # An idle client gets no 503, since it would take that for the reply to its next request.
        if self._connection is None or self._in_head or self.is_busy:
            self._reply(503, "The gateway has too many connections. Close idle ones, and send the request again.")

    def on_message_begin(self) -> None:
        if self.cycle:
            raise ValueError("A slice held the start of a second request.")
        super().on_message_begin()
        self._in_head, self._is_body_wanted = True, False

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:
            return  # A trailer must not pass for a header.
        if len(self.headers) >= MAX_HEADERS:
            self._fault = f"The request has more than {MAX_HEADERS} headers."
            raise ValueError(self._fault)
        super().on_header(name, value)
        if name.lower() == b"content-length":
            self._declared_length = value

    def on_headers_complete(self) -> None:
        declared_length, self._declared_length = int(self._declared_length), b"0"
        super().on_headers_complete()
        if self.cycle is None:
            return  # The request offers an upgrade, and `_parse` reads it again.
        self._stop_timer()
        self._head_memory = self._framing_bytes * _HEAD_COPIES + len(self.headers) * _MEMORY_PER_HEADER
        self._declared_left = declared_length
        self._in_head, self._in_body, self._framing_bytes = False, True, 0
        self._connection = ClientConnection(self._socket)
        self.scope[SCOPE_KEY] = self.cycle.transport = self._connection  # type: ignore[assignment, literal-required]
        self.cycle.keep_alive &= self._pipelined < MAX_PIPELINED_REQUESTS - 1
        # A client that is refused before its 100 may send the body or not, so the next request could not be found.
        self._keeps_alive_after_continue = self.cycle.keep_alive and self.expect_100_continue
        self.cycle.keep_alive &= not self.expect_100_continue

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if self._declared_left:
            self._declared_left -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body, self._framing_bytes = False, 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.cycle is None:
            return
        self.cycle.body = bytearray()
        if not (self._connection and self._connection.is_authenticated):
            self._socket.owner = None
        if self._in_body:
            self._start_timer()
        else:
            self._pipelined = self._pipelined + 1 if self._socket.has_unparsed else 0
            self._await_request()
        self._socket.wake()

    def _await_request(self) -> None:
        """Lets go of the last request, so that an idle connection holds none of it."""
        self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
        self.url, self._head_memory = b"", 0
        if not self._socket.is_closing():
            self._discarded = 0
            self._stop_timer()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self._socket.close_now)

    def _on_receive(self) -> None:
        self._is_body_wanted = True
        if self._keeps_alive_after_continue and self.cycle and not self.cycle.response_started:
            self.cycle.keep_alive = True
        if self._in_body:
            self._socket.wake()

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave a request for an upgrade alone, for `_parse` to read again."""
        return True

    def _parse(self, data: bytes | bytearray) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._decline_upgrade()
        except httptools.HttpParserError:
            self._refuse(self._fault)

    def _decline_upgrade(self) -> None:
        """Java's HttpClient and `curl --http2` offer h2c, and httptools then skips the body."""
        if (method := self.parser.get_method()) == b"CONNECT":
            return self._refuse(self._fault)
        self.parser = httptools.HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        self._parse(b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, fields))

    def _refuse(self, message: str) -> None:
        self._reply(400, message)
        self._socket.close()

    def _reply(self, status: int, message: str) -> None:
        """Writes a last reply, unless the request has had the start of one."""
        if not (self.cycle and self.cycle.response_started):
            head = b"content-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\nconnection: close" % len(message)
            self._socket.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], head, message.encode()))

    def _start_timer(self) -> None:
        """The timer limits the wait for a head, and the time spent discarding what a refused client still sends."""
        self._timer = self._timer or self.loop.call_later(HEAD_SECONDS, self._socket.close_now)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _slice_length(data: bytearray) -> int:
    """A head and a chunked body both end in a blank line, so a slice that stops there holds one request only."""
    # The blank line may have begun in the slice before.
    if (end := data.find(b"\n", 0, 3)) >= 0:
        return end + 1
    end = data.find(b"\r\n\r\n", 0, _SLICE_BYTES)
    return end + 4 if end >= 0 else min(len(data), _SLICE_BYTES)
