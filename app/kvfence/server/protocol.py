"""uvicorn's HTTP/1.1 protocol, held to the limits that uvicorn lacks.

`tests/server/test_uvicorn_internals.py` lists what this relies on, and fails when a new uvicorn changes any of it.
"""

import asyncio
import math
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kvfence.server.connection import SCOPE_KEY, ClientConnection
from kvfence.server.connection_table import ConnectionTable
from kvfence.server.tls import TlsSession

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 128
MAX_CHUNK_FRAMING_BYTES = 16 * 2**10
MAX_DISCARDED_BYTES = 256 * 2**20
HEAD_SECONDS = 30
STALLED_READER_SECONDS = 60
# Load balancers commonly keep an idle connection for 60 s.
KEEP_ALIVE_SECONDS = 75
READ_BYTES = 16 * 2**10
BODY_READ_BYTES = 256 * 2**10

_DISCARD_READ_BYTES = 64 * 2**10
# Each time that a refused upload sends this much, it gets `HEAD_SECONDS` more to finish and read its refusal.
_DISCARD_PROGRESS_BYTES = 256 * 2**10
# The limits on a head are checked after each slice of this size.
_SLICE_BYTES = 4 * 2**10
_SOCKET_MEMORY = 7 * 2**10
_KEYLESS_REQUEST_MEMORY = 32 * 2**10
_MEMORY_PER_HEADER = 256
# The memory budget pays for a tenant's request with a head of this cost, and for all of a reply but its last piece.
_ORDINARY_HEAD_MEMORY = 16 * 2**10
_MAX_REPLY_TAIL_BYTES = 64 * 2**10
_INVALID = "The request is not valid HTTP/1.1."


class _SizedReads(asyncio.BufferedProtocol):
    """Lets the protocol choose the size of each read. The loop would take up to 256 KiB from anyone."""

    def __init__(self, http: "BoundedProtocol", buffer: memoryview) -> None:
        self._http = http
        self._buffer = buffer

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[: self._http.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(self._buffer[:nbytes])

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)


class BoundedProtocol(HttpToolsProtocol):
    """Parses one request at a time: the next waits until the reply to this one has left the process."""

    def __init__(self, table: ConnectionTable, buffer: memoryview, tls: ssl.SSLContext | None, **stock: Any) -> None:
        super().__init__(**stock)
        self.read_size = READ_BYTES
        self._table = table
        self._buffer = buffer
        self._tls = TlsSession(tls) if tls else None
        self._request: ClientConnection | None = None
        self._owner: str | None = None
        self._charged: tuple[str | None, int] | None = None
        self._unparsed = bytearray()
        self._in_body = self._keeps_alive_after_body = self._is_lingering = self._is_gone = False
        self._declared_left = 0
        """What is still to come of a body that has a Content-Length."""
        self._framing_bytes = 0
        """The bytes of the head so far, or those since the last byte of a chunked body."""
        self._head_memory = self._discarded = 0
        self._closes_at = self.loop.time() + HEAD_SECONDS
        self._aborts_at = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.scheme = "https" if self._tls else "http"
        self._write: Callable[[bytes], None] = self._write_encrypted if self._tls else transport.write
        transport.set_protocol(_SizedReads(self, self._buffer))
        # With no allowance, `pause_writing` and `resume_writing` tell exactly when a reply is held in memory.
        transport.set_write_buffer_limits(0)
        self._charge()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_gone = True
        self._in_body = False
        self._table.remove(self)
        self._hang_up()
        super().connection_lost(exc)
        # Each of these leads back here, and a cycle would stay in memory until the next collection.
        self.cycle = self.scope = self._request = self._write = None  # type: ignore[assignment]

    # Reading

    def data_received(self, data: bytes | memoryview) -> None:
        self.read_size = READ_BYTES
        if self._is_lingering:
            self._count_discarded(len(data))
        else:
            self._unparsed += self._tls.decrypt(data, self.transport.write) if self._tls else data
            self._advance()
        if self._tls and self._tls.has_ended:
            self._close_now()
        elif len(data) >= READ_BYTES and not self.flow.read_paused:
            # uvloop would read this socket up to 32 times in a row, before anyone else's.
            self.flow.pause_reading()
            self.loop.call_soon(self._advance)

    def _advance(self) -> None:
        """Parses what may be parsed now, and stops reading while more would only pile up."""
        while self._unparsed and (self._in_body or not (self.cycle or self.flow.write_paused)):
            if self.is_closing():
                break
            self._parse_slice()
        if self._in_body and self.cycle.body:
            # uvicorn reads again when the app asks for the body, and by then the app has reserved memory for it.
            self.flow.pause_reading()
            self.read_size = min(max(self._declared_left, READ_BYTES), BODY_READ_BYTES)
        elif self.flow.write_paused or len(self._unparsed) >= READ_BYTES:
            self.flow.pause_reading()
        elif self.flow.read_paused:
            self.flow.resume_reading()
        self._charge()

    def _parse_slice(self) -> None:
        size = self._declared_left or _slice_length(self._unparsed, is_in_head=bool(self.scope and not self._in_body))
        data = self._unparsed[:size]
        del self._unparsed[:size]
        if self._declared_left:
            self._parse_declared_body(data)
        elif self._in_body:
            self._parse_chunks(data)
        else:
            self._parse_head(data)

    def _parse_head(self, data: bytearray) -> None:
        if self._request and not self._framing_bytes:
            self._closes_at = self.loop.time() + HEAD_SECONDS
        self._framing_bytes += len(data)
        if self._framing_bytes > MAX_HEAD_BYTES:
            return self._refuse(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")
        self._feed(data)
        if self.cycle is None and self.headers and len(self.headers) > MAX_HEADERS:
            self.headers.clear()
            self._refuse(f"The request has more than {MAX_HEADERS} headers.")

    def _parse_declared_body(self, data: bytearray) -> None:
        self._declared_left -= len(data)
        if self.cycle.response_complete:
            self._count_discarded(len(data))
        self._feed(data)

    def _parse_chunks(self, data: bytearray) -> None:
        before = len(self.cycle.body)
        self._feed(data)
        is_framing = self._in_body and len(self.cycle.body) == before
        self._framing_bytes = self._framing_bytes + len(data) if is_framing else 0
        self.headers.clear()
        if self._framing_bytes > MAX_CHUNK_FRAMING_BYTES:
            self._refuse(f"A chunk's extensions or the trailers are larger than {MAX_CHUNK_FRAMING_BYTES} bytes.")

    def _feed(self, data: bytes | bytearray) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._decline_upgrade()
        except httptools.HttpParserError:
            self._refuse(_INVALID)

    def _decline_upgrade(self) -> None:
        """Parses the head again without its offer. Java and `curl --http2` offer h2c, and httptools skips the body."""
        if (method := self.parser.get_method()) == b"CONNECT":
            return self._refuse(_INVALID)
        self.parser = httptools.HttpRequestParser(self)
        fields = b"".join(b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
        self._feed(b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, fields))

    def _count_discarded(self, size: int) -> None:
        self._discarded += size
        self.read_size = _DISCARD_READ_BYTES
        if self._discarded > MAX_DISCARDED_BYTES:
            self._close_now()
        elif self._discarded % _DISCARD_PROGRESS_BYTES < size:
            self._closes_at = self.loop.time() + HEAD_SECONDS

    # The steps of a request

    def on_headers_complete(self) -> None:
        if self.cycle:
            raise ValueError("A slice held a second request.")
        if self.parser.should_upgrade() or len(self.headers) > MAX_HEADERS:
            return
        super().on_headers_complete()
        self._request = ClientConnection(self, self._write)
        self.scope[SCOPE_KEY] = self.cycle.transport = self._request  # type: ignore[assignment, literal-required]
        self._declared_left = int(dict(self.headers).get(b"content-length", 0))
        if (memory := self._memory_of_head()) > _ORDINARY_HEAD_MEMORY:
            self._head_memory = memory
        # uvicorn adds trailers to this list, and they must not pass for headers.
        self.headers = []
        self._in_body = True
        self._framing_bytes = 0
        self._closes_at = math.inf
        # A reply that comes before the end of such a body closes the connection. A client that is refused in place
        # of its 100 may send the body or not, and chunks are too dear to parse only to discard them.
        if self.expect_100_continue or not self._declared_left:
            self._keeps_alive_after_body = self.cycle.keep_alive
            self.cycle.keep_alive = False

    def on_message_complete(self) -> None:
        if not self._in_body:
            return
        super().on_message_complete()
        self._in_body = False
        if self._request:
            self._request.has_whole_body = True
        if self.cycle.response_complete:
            self._await_request()
        elif self._keeps_alive_after_body and not self.cycle.response_started:
            self.cycle.keep_alive = True
        self._keeps_alive_after_body = False

    def on_response_complete(self) -> None:
        if self._is_gone:
            return
        self.cycle.body = bytearray()
        if not (self._request and self._request.is_authenticated):
            self._owner = None
        if self._in_body or self._is_lingering:
            self._closes_at = self.loop.time() + HEAD_SECONDS
        else:
            self._await_request()
        self._advance()

    def _await_request(self) -> None:
        """Lets go of the last request, so that an idle connection holds none of it."""
        self.cycle = self.scope = None  # type: ignore[assignment]
        self.url = b""
        self.read_size = READ_BYTES
        self._head_memory = self._discarded = 0
        self._closes_at = self.loop.time() + KEEP_ALIVE_SECONDS

    # Writing

    def _write_encrypted(self, data: bytes) -> None:
        assert self._tls
        self.transport.write(self._tls.encrypt(data))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._aborts_at = self.loop.time() + STALLED_READER_SECONDS
        self._charge()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._aborts_at = math.inf
        # The transport is in the middle of a write, and the next request may close it.
        self.loop.call_soon(self._advance)

    def _reply(self, status: int, message: str) -> None:
        """Writes a last reply, unless the request has had the start of one."""
        if not (self.is_closing() or (self.cycle and self.cycle.response_started)):
            head = b"content-type: text/plain; charset=utf-8\r\ncontent-length: %d\r\nconnection: close" % len(message)
            self._write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], head, message.encode()))

    def _refuse(self, message: str) -> None:
        self._reply(400, message)
        self._linger()

    # Closing

    def is_closing(self) -> bool:
        return self._is_lingering or self._is_gone or self.transport.is_closing()

    def close(self) -> None:
        if self._unparsed or self._in_body:
            self._linger()
        elif not self._is_lingering:
            self._close_now()

    def shutdown(self) -> None:
        self._keeps_alive_after_body = False
        if self.cycle and not self.cycle.response_complete:
            self.cycle.keep_alive = False
        else:
            self._close_now()

    def close_if_late(self, now: float) -> None:
        if now > self._aborts_at:
            self.transport.abort()
        elif now > self._closes_at:
            self._close_now()

    def _linger(self) -> None:
        """Discards what the client still sends. Closing on unread bytes resets, and that can lose the reply."""
        if self.is_closing():
            return
        self._end_tls()
        self._is_lingering = True
        self._unparsed = bytearray()
        self._closes_at = self.loop.time() + HEAD_SECONDS
        if self.cycle and not self.cycle.response_complete:
            self.cycle.body = bytearray()
            self.cycle.disconnected = True
            self.cycle.message_event.set()
            self._hang_up()
        self.flow.resume_reading()
        with suppress(OSError):
            self.transport.write_eof()

    def _close_now(self) -> None:
        self._end_tls()
        self.transport.close()

    def _end_tls(self) -> None:
        if self._tls and not self.is_closing():
            self.transport.write(self._tls.close())

    def _hang_up(self) -> None:
        if self._request:
            self._request.hang_up()

    # The connection table

    @property
    def is_busy(self) -> bool:
        return self.flow.write_paused or (self.cycle is not None and not self.cycle.response_complete)

    def authenticate(self, owner: str) -> None:
        if owner != self._owner:
            self._owner = owner
            self._charge()
        self._table.mark_used(self)

    def shed(self) -> None:
        # An idle client gets no 503, since it would take that for the reply to its next request.
        if (self.scope or self._request is None) and not self.flow.write_paused:
            self._reply(503, "The gateway has too many connections. Close idle ones, and send the request again.")
        self._is_gone = True
        self.transport.abort()

    def _charge(self) -> None:
        """Tells the table what the connection holds. A tenant's ordinary request changes nothing."""
        if self._is_gone:
            return
        # A bytearray shrinks only once half of it is unused.
        memory = _SOCKET_MEMORY + self._head_memory + 2 * len(self._unparsed)
        if self._in_body:
            memory += min(len(self.cycle.body), READ_BYTES)
        if self._framing_bytes:
            memory += self._memory_of_head()
        unsent = self.transport.get_write_buffer_size() if self.flow.write_paused else 0
        if self._owner is None:
            memory += 2 * unsent + self.is_busy * _KEYLESS_REQUEST_MEMORY + (self._tls.memory if self._tls else 0)
        elif unsent and (self.cycle is None or self.cycle.response_complete):
            memory += min(unsent, _MAX_REPLY_TAIL_BYTES)
        if (self._owner, memory) != self._charged:
            self._charged = (self._owner, memory)
            self._table.update(self, self._owner, memory)

    def _memory_of_head(self) -> int:
        """The parser, the scope and the app each hold a copy."""
        return 3 * self._framing_bytes + _MEMORY_PER_HEADER * len(self.headers or ())


def _slice_length(data: bytearray, is_in_head: bool) -> int:
    """A head and a chunked body both end in a blank line, so a slice that stops there holds one request only."""
    if data[0] in b"\r\n":  # The blank line may have begun in the slice before.
        if is_in_head:  # Any line break after this one may be the body's.
            return data.find(b"\n", 0, 2) + 1 or 1
        start = data[:_SLICE_BYTES]
        return len(start) - len(start.lstrip(b"\r\n"))
    end = data.find(b"\r\n\r\n", 0, _SLICE_BYTES)
    return end + 4 if end >= 0 else min(len(data), _SLICE_BYTES)
