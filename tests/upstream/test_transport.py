"""Calls on real sockets. A connection is used again only when nothing of one call can reach the next."""

import asyncio
import gc
import gzip
import logging
import re
import socket
import ssl
import sys
import zlib

import aiohttp
import httpx
import pytest
import trustme

from kvfence.errors import UpstreamError
from kvfence.policy.models import UpstreamPolicy
from kvfence.upstream import transport
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.routing import Upstream
from kvfence.upstream.tls import load_tls
from kvfence.upstream.transport import Delivery, PooledTransport
from tests.support.gateway import eventually

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HANG_UP = None
LARGE = 2**25
"""More than the kernel's buffers hold."""


def reply(text, *headers, status=200):
    return b"\r\n".join([b"HTTP/1.1 %d OK" % status, b"content-length: %d" % len(text), *headers, b"", text])


UNFINISHED = reply(b"one, unfinished")[:-12]


class Engine:
    """Answers each request with the next of `replies`, as soon as its head has come."""

    def __init__(self):
        self.replies, self.heads, self.readers, self.writers = [], [], [], []
        self.reads_bodies = True
        self.closed = 0

    async def listen(self, stack, tls=None):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        stack.callback(lambda: [server.close(), *[writer.transport.abort() for writer in self.writers]])
        self.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"

    async def _serve(self, reader, writer):
        self.readers.append(reader)
        self.writers.append(writer)
        try:
            while True:
                self.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode().lower())
                if (answer := self.replies.pop(0)) is HANG_UP:
                    break
                writer.write(answer)
                if not self.reads_bodies:
                    return
                await reader.readexactly(sum(map(int, re.findall(r"content-length: (\d+)", head))))
        except (asyncio.IncompleteReadError, ConnectionError):
            self.closed += 1
        writer.close()


@pytest.fixture
async def engine(stack):
    engine = Engine()
    await engine.listen(stack)
    return engine


@pytest.fixture
async def opening(engine, stack):
    client = UpstreamClient(PooledTransport())
    stack.push_async_callback(client.close)

    def opening(payload=b"{}", path="/v1", key=None, policy=None, **options):
        policy = UpstreamPolicy(url=engine.url, **policy or {})
        upstream = Upstream("main", policy, api_key=key, vocabulary=None, tls=load_tls("main", policy.tls))
        return client.open(upstream, engine.url + path, payload, **options)

    return opening


@pytest.fixture
def call(opening):
    async def call(*args, **options):
        """Returns the first piece of the reply's body, or the error."""
        try:
            async with opening(*args, **options) as answer:
                return await answer.next_chunk()
        except UpstreamError as error:
            return error.with_traceback(None)

    return call


async def until_read():
    for _ in range(5):
        await asyncio.sleep(0.002)


async def give_up(calling, when):
    waiting = asyncio.create_task(calling)
    await eventually(when)
    waiting.cancel()
    await asyncio.wait([waiting])


async def test_whole_exchanges_share_a_connection_and_nothing_else(engine, call):
    engine.replies = [reply(b"one", b"set-cookie: a=b"), b"HTTP/1.1 103 Early Hints\r\n\r\n" + reply(b"two")]
    assert [await call(headers={"salt": "premi\xe8re"}), await call(None, "/mod\xe8le%3A")] == [b"one", b"two"]
    assert len(engine.writers) == 1
    common = f"host: {engine.host}\r\ncontent-type: application/json\r\naccept-encoding: identity\r\n"
    assert engine.heads == [
        f"post /v1 http/1.1\r\n{common}user-agent: kvfence\r\nsalt: premi\xe8re\r\ncontent-length: 2\r\n\r\n",
        f"get /mod%c3%a8le%3a http/1.1\r\n{common}user-agent: kvfence\r\n\r\n",
    ]


@pytest.mark.parametrize(
    "first",
    [UNFINISHED, reply(b"one") + reply(b"stray"), reply(b"one", b"connection: close")],
    ids=["unread rest", "a second reply", "told to close"],
)
async def test_what_is_left_of_one_reply_never_reaches_the_next_call(engine, call, first):
    engine.replies = [first, reply(b"two")]
    assert [await call(), await call()] == [b"one", b"two"]
    assert len(engine.writers) == 2


async def test_a_reply_that_comes_with_the_end_of_another_is_nobodys(engine, opening, call):
    engine.replies = [UNFINISHED, reply(b"two")]
    async with opening() as answer:
        engine.writers[0].write(b", unfinished" + reply(b"stray"))
        assert await answer.read(100) == b"one, unfinished"
    assert await call() == b"two"


@pytest.mark.parametrize("stray", [reply(b"stray"), UNFINISHED, b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n", b"junk"])
async def test_what_comes_while_the_connection_is_idle_is_nobodys(engine, call, stray):
    engine.replies = [reply(b"one"), reply(b"two")]
    await call()
    engine.writers[0].write(stray)
    await until_read()
    assert await call() == b"two"
    assert len(engine.heads) == 2


async def test_a_call_that_is_given_up_takes_its_late_reply_with_it(engine, call):
    engine.replies = [b"", reply(b"two")]
    await give_up(call(delivery=(delivery := Delivery())), lambda: engine.heads)
    engine.writers[0].write(reply(b"late"))
    assert await call() == b"two"
    assert delivery.is_sent


async def test_leaving_in_the_middle_of_a_reply_closes_the_connection(engine, call):
    engine.replies = [UNFINISHED]
    await call()
    assert await eventually(lambda: engine.closed)


async def test_leaving_while_the_body_is_queued_sends_no_more_of_it(engine, call):
    engine.replies, engine.reads_bodies = [b""], False
    await give_up(call(bytes(LARGE), delivery=(delivery := Delivery())), lambda: engine.heads)
    assert len(await engine.readers[0].read()) < LARGE
    assert not delivery.is_sent


@pytest.mark.parametrize("status", [200, 413])
async def test_a_reply_is_heard_before_the_body_has_left_and_ends_the_connection(engine, call, status):
    engine.replies, engine.reads_bodies = [reply(b"too large", status=status), reply(b"two")], False
    assert "too large" in str(await call(bytes(LARGE)))
    assert await call() == b"two"
    assert len(await engine.readers[0].read()) < LARGE


@pytest.mark.parametrize(("status", "size", "connections"), [(400, 2, 1), (413, 2**15, 2), (101, 2, 2)])
async def test_a_refusal_ends_the_connection_unless_the_body_was_small(engine, call, status, size, connections):
    engine.replies = [reply(b"", status=status), reply(b"two")]
    assert [(await call(bytes(size))).upstream_status, await call()] == [status, b"two"]
    assert len(engine.writers) == connections


@pytest.mark.parametrize("payload", [b"{}", None], ids=["POST", "GET"])
@pytest.mark.parametrize(
    ("is_warm", "only_once", "race_seconds", "sends"),
    [(True, False, 60, 2), (False, False, 60, 1), (True, True, 60, 1), (True, False, -1, 1)],
    ids=["reused", "new", "sent before", "broke late"],
)
async def test_a_request_is_sent_again_only_if_a_reused_connection_broke_at_once(
    engine, call, monkeypatch, payload, is_warm, only_once, race_seconds, sends
):
    monkeypatch.setattr(transport, "CLOSING_RACE_SECONDS", race_seconds)
    engine.replies = [reply(b"warm")] * 3 * is_warm + [HANG_UP] * 4
    await asyncio.gather(*[call() for _ in range(3 * is_warm)])
    error = await call(payload, "/fatal", only_once=only_once)
    assert (error.code, error.never_sent) == ("upstream_unreachable", False)
    assert sum("/fatal" in head for head in engine.heads) == sends


async def test_a_request_that_found_no_listener_was_never_sent(engine, call):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        engine.url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        error = await call(delivery=(delivery := Delivery()))
    assert (error.status, error.never_sent, delivery.is_sent) == (502, True, False)


async def test_a_request_whose_connection_timed_out_was_never_sent(engine, call):
    with socket.create_server(("127.0.0.1", 0)) as no_handshake:
        engine.url = f"https://127.0.0.1:{no_handshake.getsockname()[1]}"
        error = await call(policy={"timeouts": {"connect_seconds": 0.01}})
    assert (error.status, error.never_sent) == (504, True)


async def test_a_header_cannot_hold_a_line_end(engine, call):
    with pytest.raises(ValueError, match=r"[Ii]njection"):
        await call(headers={"salt": "a\r\nx-other: b"})
    assert not engine.heads


@pytest.mark.parametrize("answer", [b"-ERR unknown command\r\n\r\n", reply(b"plain", b"content-encoding: gzip")])
async def test_a_reply_that_cannot_be_parsed_is_an_outage(engine, call, answer):
    engine.replies = [answer]
    error = await call()
    assert (error.code, error.never_sent) == ("upstream_unreachable", False)


async def test_a_reply_that_is_cut_off_is_an_outage(engine, opening):
    engine.replies = [UNFINISHED]
    async with opening() as answer:
        engine.writers[0].close()
        with pytest.raises(UpstreamError, match="broke the connection"):
            await answer.read(100)


async def test_a_reason_or_a_header_need_not_be_utf8(engine, call):
    engine.replies = [reply(b"one", b"server: \xe8").replace(b"OK", b"Tr\xe8s bien")]
    assert await call() == b"one"


@pytest.mark.parametrize("target", [b"/elsewhere", b"http://127.0.0.1:no-port"])
async def test_a_redirect_is_not_followed(engine, call, target):
    engine.replies = [reply(b"", b"location: " + target, status=307)]
    assert (await call()).upstream_status == 307
    assert len(engine.heads) == 1


async def test_no_proxy_or_password_comes_from_the_environment(engine, stack, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, engine.url)
    monkeypatch.setenv("no_proxy", "")
    client = UpstreamClient(PooledTransport())
    stack.push_async_callback(client.close)
    engine.replies = [reply(b"")]
    async with client.open(Upstream("main", UpstreamPolicy(url=engine.url), None, None), engine.url + "/v1"):
        assert engine.heads[0].startswith("get /v1 ")
        assert "authorization" not in engine.heads[0]


async def test_no_library_logs_a_call(engine, call, caplog):
    caplog.set_level(logging.DEBUG)
    engine.replies = [reply(b"private", b"set-cookie: private,=;"), HANG_UP, HANG_UP, b"private\r\n\r\n"]
    for _ in range(3):
        await call(b"private", "/private", key="private")
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    ("name", "compress"), [(b"gzip", gzip.compress), (b"deflate", zlib.compress), (b"zstd", zstd.compress)]
)
async def test_a_compressed_reply_is_expanded_in_steps(engine, opening, name, compress):
    engine.replies = [reply(compress(text := bytes(2**22)), b"content-encoding: " + name)]
    async with opening() as answer:
        first = await answer.next_chunk()
        assert len(first) <= 2**20
        assert first + await answer.read(len(text)) == text


async def test_an_upstream_has_its_own_authority_and_client_certificate(engine, call, stack, tmp_path):
    authority = trustme.CA()
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(serving)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    authority.issue_cert("gateway").private_key_and_cert_chain_pem.write_to_path(own := str(tmp_path / "own.pem"))
    await engine.listen(stack, serving)
    engine.replies = [reply(b"one"), reply(b"two")]
    policy = {"tls": {"ca_file": ca_file, "cert_file": own, "key_file": own}}
    assert [await call(policy=policy), await call(policy=policy)] == [b"one", b"two"]
    assert len(engine.writers) == 1, "Files that are loaded again keep their connections."
    untrusting = await call()
    assert "TLS with the upstream failed" in str(untrusting)
    assert untrusting.never_sent
    assert (await call(policy={"tls": {"ca_file": ca_file}})).status == 502
    assert len(engine.heads) == 2


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector", "_breaks_at_once")
@pytest.mark.parametrize("size", [100, 2**21])
@pytest.mark.parametrize("is_resent", [False, True])
async def test_the_payload_is_let_go_once_the_reply_begins(engine, opening, call, size, is_resent):
    engine.replies = [reply(b"warm"), *[HANG_UP] * is_resent, UNFINISHED]
    await call()
    payload = bytes(size)
    references = sys.getrefcount(payload)
    async with opening(payload):
        assert await eventually(lambda: sys.getrefcount(payload) == references, seconds=5)


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize(
    "answer",
    [reply(b"one"), UNFINISHED, reply(b"no", status=400), HANG_UP, b"junk\r\n\r\n", b""],
    ids=["whole", "left", "refused", "broken", "junk", "silent"],
)
async def test_a_call_is_freed_without_the_collector(engine, call, answer):
    def alive():
        kinds = (httpx.Request, httpx.Response, aiohttp.ClientRequest, aiohttp.ClientResponse)
        return sum(issubclass(type(found), kinds) for found in gc.get_objects())

    before = alive()
    engine.replies = [answer]
    await call(policy={} if answer != b"" else {"timeouts": {"first_byte_seconds": 0.02}})
    assert await eventually(lambda: alive() == before, seconds=5)
