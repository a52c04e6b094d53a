"""Plays both ends of many sampled streams. Each gets its next event when its last has come through.

So every event is a read and a write of its own, and the rate is the most that a contender carries with no backlog.
"""

import asyncio
import re
import secrets
import time

from benchmarks.gateways.canned import LAST_EVENTS, SERIAL, TOKEN, TOKEN_EVENT, request_body
from tests.support.gateway import CHAT

STREAMS = 1000
_SETTLE_SECONDS = 60
_OPENING = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
)


def _chunk(text):
    return b"%x\r\n%b\r\n" % (len(text), text.encode())


_TOKEN, _ENDING = _chunk(TOKEN_EVENT), _chunk(LAST_EVENTS) + _chunk("")


class _Round:
    def __init__(self):
        self.engines, self.events, self.opened, self.ended, self.is_over = {}, 0, 0, 0, False


class _EngineEnd(asyncio.Protocol):
    def __init__(self, current):
        self._current, self._request = current, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._request += data
        if self._request.startswith(b"GET"):  # Unanswered, discovery would hold up each round's start.
            self._transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            self._transport.close()
        elif self._request.endswith(b"}"):
            self._current.engines[int(re.search(rb"stream (\d+) ", self._request)[1])] = self._transport
            self._transport.write(_OPENING + _TOKEN)


class _ClientEnd(asyncio.Protocol):
    def __init__(self, current, number, contender, fields):
        self._current, self._number, self._contender, self._head = current, number, contender, b""
        self._fields = fields

    def connection_made(self, transport):
        body = request_body(stream=True, temperature=0.7, **self._fields).replace(
            SERIAL, f"stream {self._number} {secrets.token_hex(4)}"
        )
        key = self._contender.keys[self._number % len(self._contender.keys)]
        head = f"POST {CHAT} HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}"
        transport.write(f"{head}\r\n\r\n{body}".encode())

    def data_received(self, data):
        current = self._current
        if not self._head:
            self._head = data
            current.opened += data.startswith(b"HTTP/1.1 200") and (b"sampled" in data or not self._contender.on_miss)
        if TOKEN.encode() in data:
            current.events += 1
            current.engines[self._number].write(_ENDING if current.is_over else _TOKEN)
        current.ended += b"[DONE]" in data


async def events_per_second(contender, engine_port, seconds, clock=time.perf_counter, streams=STREAMS, **fields):
    """`fields` are added to each request, and `clock` counts the seconds of the rate."""
    loop, current = asyncio.get_running_loop(), _Round()
    host, port = contender.url.removeprefix("http://").split(":")
    async with await loop.create_server(lambda: _EngineEnd(current), "127.0.0.1", engine_port, backlog=STREAMS):
        connecting = [
            loop.create_connection(lambda number=number: _ClientEnd(current, number, contender, fields), host, port)
            for number in range(streams)
        ]
        clients = [transport for transport, _ in await asyncio.gather(*connecting)]
        await _until(lambda: current.opened == streams)
        before, began = current.events, clock()
        await asyncio.sleep(seconds)
        rate = (current.events - before) / (clock() - began)
        current.is_over = True
        await _until(lambda: current.ended == streams)
        for transport in (*clients, *current.engines.values()):
            transport.close()
    return rate


async def _until(holds):
    async with asyncio.timeout(_SETTLE_SECONDS):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
