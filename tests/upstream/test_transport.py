"""A connection is used again only when nothing of one call can reach the next."""

import asyncio
import re

import aiohttp
import pytest

from kvfence.upstream.transport import PooledTransport, Request

AGENT = "user-agent: kvfence"


def reply(text, *headers):
    return b"\r\n".join([b"HTTP/1.1 200 OK", b"content-length: %d" % len(text), *headers, b"", text])


class Engine:
    """Answers each request with the next of `replies`, as soon as its head has come."""

    def __init__(self):
        self.replies, self.heads, self.writers, self.reads_bodies = [], [], [], True

    async def serve(self, reader, writer):
        self.writers.append(writer)
        try:
            while True:
                self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
                writer.write(self.replies.pop(0))
                if not self.reads_bodies:
                    return
                await reader.readexactly(sum(map(int, re.findall(rb"content-length: (\d+)", head))))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


@pytest.fixture
async def engine(stack):
    engine = Engine()
    server = await asyncio.start_server(engine.serve, "127.0.0.1", 0)
    stack.callback(lambda: [one.close() for one in (server, *engine.writers)])
    engine.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    return engine


@pytest.fixture
async def call(engine, stack):
    transport = PooledTransport()
    stack.push_async_callback(transport.close)

    async def call(payload=b"{}", path="/v1", **headers):
        """Returns the first piece of the reply's body."""
        response = await transport.send(Request(f"http://{engine.host}{path}", payload, headers))
        try:
            return await response.read()
        finally:
            response.close()

    return call


async def test_whole_exchanges_share_a_connection_and_nothing_else(engine, call):
    engine.replies = [reply(b"one", b"set-cookie: a=b"), b"HTTP/1.1 103 Early Hints\r\n\r\n" + reply(b"two")]
    assert [await call(salt="first"), await call(None, "/mod\xe8le%3A")] == [b"one", b"two"]
    assert len(engine.writers) == 1
    common = f"host: {engine.host}\r\ncontent-type: application/json\r\naccept-encoding: identity\r\n" + AGENT
    assert [head.decode() for head in engine.heads] == [
        f"POST /v1 HTTP/1.1\r\n{common}\r\nsalt: first\r\ncontent-length: 2\r\n\r\n",
        f"GET /mod%C3%A8le%3A HTTP/1.1\r\n{common}\r\n\r\n",
    ]


@pytest.mark.parametrize(
    "first",
    [reply(b"one, unfinished")[:-12], reply(b"one") + reply(b"stray"), reply(b"one", b"connection: close")],
    ids=["unread rest", "a second reply", "told to close"],
)
async def test_what_is_left_of_one_reply_never_reaches_the_next_call(engine, call, first):
    engine.replies = [first, reply(b"two")]
    assert [await call(), await call()] == [b"one", b"two"]
    assert len(engine.writers) == 2


async def test_a_reply_that_comes_while_the_connection_is_idle_is_nobodys(engine, call):
    engine.replies = [reply(b"one"), reply(b"two")]
    await call()
    engine.writers[0].write(reply(b"stray"))
    for _ in range(10):
        await asyncio.sleep(0.005)
    assert await call() == b"two"


async def test_a_refusal_is_read_before_the_body_has_left_and_ends_the_connection(engine, call):
    engine.replies, engine.reads_bodies = [reply(b"too large"), reply(b"two")], False
    assert [await call(bytes(2**25)), await call()] == [b"too large", b"two"]
    assert len(engine.writers) == 2


@pytest.mark.parametrize(("status", "size", "connections"), [(400, 2, 1), (413, 2**15, 2), (101, 2, 2)])
async def test_a_refusal_ends_the_connection_unless_the_body_was_small(engine, call, status, size, connections):
    engine.replies = [reply(b"").replace(b"200", b"%d" % status), reply(b"two")]
    assert [await call(bytes(size)), await call()] == [b"", b"two"]
    assert len(engine.writers) == connections


async def test_a_call_that_is_given_up_takes_its_late_reply_with_it(engine, call):
    engine.replies = [b"", reply(b"two")]
    waiting = asyncio.create_task(call())
    while not engine.heads:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    waiting.cancel()
    await asyncio.wait([waiting])
    engine.writers[0].write(reply(b"late"))
    assert await call() == b"two"


async def test_a_header_cannot_hold_a_line_end(engine, call):
    with pytest.raises(ValueError, match=r"[Ii]njection"):
        await call(salt="a\r\nx-other: b")
    assert not engine.heads


async def test_a_reply_that_is_not_http_is_one_of_the_known_failures(engine, call):
    engine.replies = [b"-ERR unknown command\r\n\r\n"]
    with pytest.raises(aiohttp.http.HttpProcessingError):
        await call()
