"""The limits on a connection that uvicorn does not set: the size and time of a request's head, and a stalled reader."""

import asyncio
from itertools import chain

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvfence.http.line import Line

MAX_HEAD_BYTES = 64 * 2**10
HEAD_SECONDS = 30
STALLED_READER_SECONDS = 60
_HEAD_TOO_LARGE = f"The request's headers are larger than {MAX_HEAD_BYTES} bytes."
# The read in which a head begins may also hold the end of the request before it.
_MAX_UNFINISHED_HEAD_BYTES = 8 * MAX_HEAD_BYTES


class BoundedProtocol(HttpToolsProtocol):
    _head_bytes: int | None = None
    _head_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._line = Line(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._head_timer, self._stall_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)
        self._line.hang_up()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        unparsed = data
        while unparsed and not self.transport.is_closing():
            unparsed = self._parse(unparsed)
        # This also bounds the time spent discarding the body of a request that has been refused.
        if self.cycle is None or self.cycle.response_complete:
            self._await_head()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_UNFINISHED_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(_HEAD_TOO_LARGE)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_bytes = self._head_timer = None
        if len(self.url) + sum(map(len, chain.from_iterable(self.headers))) > MAX_HEAD_BYTES:
            self.send_400_response(_HEAD_TOO_LARGE)
            raise ValueError(_HEAD_TOO_LARGE)  # stops the parser
        super().on_headers_complete()
        if self.cycle:
            self.scope["line"] = self.cycle.transport = self._line  # type: ignore[assignment, typeddict-unknown-key]

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # A large body pauses the socket, and a hang-up shows only on one that is being read.
        if not self.pipeline:
            self.flow.resume_reading()

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave such a request alone, for `_parse` to read again."""
        return True

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
            return b""
        except httptools.HttpParserUpgrade as upgrade:
            # Java's HttpClient and `curl --http2` offer h2c, and httptools then skips the body. Decline the offer.
            if (method := self.parser.get_method()) != b"CONNECT":
                self.parser = httptools.HttpRequestParser(self)
                fields = b"".join(b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade")
                return b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self.url, fields, data[upgrade.args[0] :])
        except httptools.HttpParserError:
            pass
        if not self.transport.is_closing():
            self.send_400_response("The request is not valid HTTP/1.1.")
        return b""

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(STALLED_READER_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().resume_writing()

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_SECONDS, self.transport.close)
