"""Sends requests to the benchmark's own gateway, properly or not, and counts how they end."""

import asyncio
import io
import secrets
import socket
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import orjson

from benchmarks.fairness.engine import CANNED
from kvfence.cli.demo.engine import MODEL
from tests.support.gateway import CHAT, HIT, chat, key_of

OFFENDER, LIMITED, BYSTANDER = "offender", "limited", "bystander"
FILLERS = [f"filler-{number}" for number in range(5)]


class Target(NamedTuple):
    url: str
    admin_url: str
    engine_url: str
    policy_file: str
    seconds: float
    """How long an act that could go on for ever lasts."""


def asking(text=None, **fields):
    return orjson.dumps(chat(f"{CANNED} {text or secrets.token_hex(8)}", model=MODEL, **{"max_tokens": 100, **fields}))


def head(tenant, length):
    fields = f"host: x\r\nauthorization: Bearer {key_of(tenant)}\r\ncontent-length: {length}"
    return f"POST {CHAT} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


class Client:
    def __init__(self, target):
        self.target = target
        self.outcomes = Counter()
        self.deadline = time.monotonic() + target.seconds
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        self._sockets = []

    async def aclose(self):
        for connection in self._sockets:
            connection.close()
        await self.http.close()

    async def ask(self, body, tenant=OFFENDER, path=CHAT, **headers):
        """Reads the reply to its end, and keeps only that."""
        headers["authorization"], tail = f"Bearer {key_of(tenant)}", b""
        data = body and aiohttp.BytesIOPayload(io.BytesIO(body))
        try:
            async with self.http.request(
                "POST" if body else "GET", self.target.url + path, data=data, headers=headers
            ) as reply:
                async for piece in reply.content.iter_any():
                    tail = (tail + piece)[-1000:]
            outcome = _outcome(reply, tail)
        except aiohttp.ClientError as error:
            outcome = type(error).__name__
        self.outcomes[outcome] += 1
        return outcome

    async def repeat(self, act, at_once=1):
        async def again():
            while time.monotonic() < self.deadline:
                await act()

        await asyncio.gather(*(again() for _ in range(at_once)))

    async def until_deadline(self):
        await asyncio.sleep(self.deadline - time.monotonic())

    async def connect(self, url=None):
        address, connection = urlsplit(url or self.target.url), socket.socket()
        self._sockets.append(connection)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (address.hostname, address.port))
        return connection

    async def pour(self, pieces, url=None):
        """Sends on a new connection until the gateway stops it or the time is up, and reads nothing."""
        connection = await self.connect(url)
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(max(self.deadline - time.monotonic(), 1)):
                for piece in pieces:
                    await asyncio.get_running_loop().sock_sendall(connection, piece)
                    await asyncio.sleep(0)
        return connection

    def note(self, *connections):
        """Counts the first status that each has been sent, and closes it."""
        for connection in connections:
            try:
                outcome = connection.recv(len("HTTP/1.1 200"))[-3:].decode() or "closed"
            except BlockingIOError:
                outcome = "open"
            except ConnectionError:
                outcome = "closed"
            self.outcomes[outcome] += 1
            connection.close()


def _outcome(reply, tail):
    if reply.status != 200:
        return f"{reply.status} {orjson.loads(tail)['error']['code']}" if tail.startswith(b"{") else str(reply.status)
    if not tail.endswith(b"[DONE]\n\n" if reply.content_type == "text/event-stream" else b"}"):
        return "cut"
    return "hit" if reply.headers.get("cache-status") == HIT else "200"
