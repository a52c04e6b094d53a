"""One tenant that misuses the soak's own gateways. It may be refused, but never gets a wrong answer or a 500."""

import asyncio
import json
import secrets
import socket
from collections import Counter
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from benchmarks.soak.traffic import HOSTILE, Request, WrongReplyError
from tests.support.gateway import CHAT, chat, key_of

MIB = 2**20
LARGE = chat("A long answer, please.", max_tokens=3 * MIB)
REPLY_SECONDS = 60


class Hostile:
    """Each act lasts while its `with` block does."""

    def __init__(self, send):
        self._send = send
        self.acts = [self.unread_replies, self.oversized_upload, self.unfinished_uploads, self.flood, self.large_writes]
        self.outcomes = Counter()

    @asynccontextmanager
    async def oversized_upload(self, url):
        async with _posted(url, [bytes(MIB // 16)], length=1024 * MIB) as (connection,):
            await self._expect(connection, "oversized upload", {413, 429})
        yield

    @asynccontextmanager
    async def unfinished_uploads(self, url):
        async with _posted(url, [b'{"model": "' + b"m" * (MIB // 8)] * 16, length=16 * MIB):
            self.outcomes["unfinished upload"] += 16
            yield

    @asynccontextmanager
    async def unread_replies(self, url):
        """Only the status is read, at the end."""
        await self._ask(url, [LARGE])
        async with _posted(url, [json.dumps(LARGE).encode()] * 3) as connections:
            yield
            for connection in connections:
                await self._expect(connection, "unread reply", {200, 429, 502})

    @asynccontextmanager
    async def flood(self, url):
        await self._ask(url, [chat(secrets.token_hex(8), max_tokens=16) for _ in range(100)])
        yield

    @asynccontextmanager
    async def large_writes(self, url):
        """They soon come to more than its share of Redis."""
        await self._ask(url, [chat(secrets.token_hex(8), max_tokens=MIB // 2) for _ in range(4)])
        yield

    async def _ask(self, url, bodies):
        self.outcomes.update(await asyncio.gather(*(self._send(url, Request(HOSTILE, CHAT, body)) for body in bodies)))

    async def _expect(self, connection, act, statuses):
        async with asyncio.timeout(REPLY_SECONDS):
            line = await asyncio.get_running_loop().sock_recv(connection, len(b"HTTP/1.1 200"))
        if not line or int(line[-3:]) not in statuses:
            raise WrongReplyError(f"{act}: {line}")
        self.outcomes[f"{act} {int(line[-3:])}"] += 1


@asynccontextmanager
async def _posted(url, bodies, length=None):
    """Yields a connection for each body, from which nothing has been read. `length` is what the heads declare."""
    loop, address, connections = asyncio.get_running_loop(), urlsplit(url), []
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\napi-key: {key_of(HOSTILE)}\r\ncontent-type: application/json\r\n"
    try:
        for body in bodies:
            connections.append(connection := socket.socket())
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await loop.sock_connect(connection, (address.hostname, address.port))
            # The gateway may leave a body unread, so only as much is sent as the kernel takes at once.
            with suppress(ConnectionError):
                connection.send(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
        yield connections
    finally:
        for connection in connections:
            connection.close()
