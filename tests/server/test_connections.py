"""What a connection can make the gateway hold or do, with a key or without, in plain text and over TLS."""

import asyncio
import json
import re
import shutil
import socket
import ssl
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import trustme
import uvloop
from starlette.responses import PlainTextResponse

from kvfence.server import connection_table, listener, protocol
from kvfence.server.connection import ClientLeftError, connection_of
from kvfence.server.connection_table import ConnectionTable
from kvfence.server.listener import listening
from kvfence.server.protocol import READ_BYTES
from tests.support.gateway import ANY_PORT, CHAT, chat, eventually, key_of
from tests.support.upstream import held_answer

HEALTH = b"GET /healthz HTTP/1.1\r\nhost: x\r\n\r\n"
BODY = json.dumps(chat()).encode()
LARGE = b" " * 20 * 2**20
SHED = b"The gateway has too many connections"


def post(*headers, tenant="a"):
    lines = [f"POST {CHAT} HTTP/1.1", "host: x", *([f"x-api-key: {key_of(tenant)}"] if tenant else []), *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def whole_post(tenant="a", body=BODY):
    return post(f"content-length: {len(body)}", tenant=tenant) + body


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)]


async def next_reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return head + await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


async def rest(reader):
    received = b""
    with suppress(ConnectionError):
        while more := await reader.read(2**16):
            received += more
    return received


def hang_up(writer):
    if not writer.is_closing():
        writer.transport.abort()


class Port:
    """Opens an app's port, with limits that a test can shrink and a table that it can read."""

    def __init__(self, stack, authority, folder):
        self._stack = stack
        self.server_tls = self.client_tls = None
        self.ca_file = folder / "ca.pem"
        if authority:
            self.server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(self.server_tls)
            authority.cert_pem.write_to_path(self.ca_file)
            self.client_tls = ssl.create_default_context(cafile=self.ca_file)

    async def open(self, app):
        self.table = ConnectionTable()
        serving = listening(app, ANY_PORT, tls=self.server_tls, connections=self.table)
        self.url = await self._stack.enter_async_context(serving)
        return self

    async def connect(self, sent=b"", tls=True):
        context = self.client_tls if tls else None
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.url).port, ssl=context)
        self._stack.callback(hang_up, writer)
        writer.write(sent)
        return reader, writer

    async def answered(self, sent):
        reader, writer = await self.connect(sent)
        assert statuses(await next_reply(reader)) == [200]
        return reader, writer


@pytest.fixture(params=["plain", "tls"])
def closed_port(request, stack, tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "TICKS_PER_SWEEP", 1)
    return Port(stack, trustme.CA() if request.param == "tls" else None, tmp_path)


@pytest.fixture
async def port(gateway, closed_port):
    return await closed_port.open(gateway.app.public)


@pytest.fixture
async def small_port(start, closed_port, monkeypatch):
    """It has 32 files for connections."""
    monkeypatch.setattr(connection_table, "_files_for_connections", lambda: 32)
    return await closed_port.open((await start()).app.public)


async def test_a_head_may_have_128_headers_and_no_more(port):
    await port.answered(HEALTH[:-2] + b"a: b\r\n" * 127 + b"\r\n")
    for flood in (b"a: b\r\n" * 128 + b"\r\n", b"a: b\r\n" * 60_000):
        reader, _ = await port.connect(HEALTH[:-2] + flood)
        assert (await rest(reader)).endswith(b"The request has more than 128 headers.")


@pytest.mark.parametrize("sent", [b"\r\n" * 40_000, b"GET /" + b"x" * 70_000], ids=["blank lines", "path"])
async def test_whatever_comes_before_a_head_counts_towards_its_size(port, sent):
    reader, _ = await port.connect(sent)
    assert (await rest(reader)).endswith(b"larger than 65536 bytes.")


@pytest.mark.parametrize(
    "framing",
    [b"0\r\n" + b"a: b\r\n" * 5000, b"0\r\na: " + b"b" * 30_000, b"1;" + b"x" * 30_000],
    ids=["many trailers", "one trailer", "an extension"],
)
async def test_endless_trailers_and_extensions_end_the_connection(port, framing):
    reader, _ = await port.connect(post("transfer-encoding: chunked") + framing)
    assert (await rest(reader)).endswith(b"the trailers are larger than 16384 bytes.")
    reader, writer = await port.connect(post("transfer-encoding: chunked", tenant=None))
    assert statuses(await next_reply(reader)) == [401]
    writer.write(framing)
    assert await rest(reader) == b""


async def test_tiny_chunks_with_extensions_are_read_and_a_trailer_is_not_a_header(port):
    chunks = b"".join(b"1;x=y\r\n%c\r\n" % byte for byte in BODY + b"\n" * 20_000) + b"0\r\n"
    key = f"x-api-key: {key_of('a')}\r\n\r\n".encode()
    reader, writer = await port.answered(post("transfer-encoding: chunked") + chunks + key)
    writer.write(post("transfer-encoding: chunked", tenant=None) + b"0\r\n" + key + HEALTH)
    assert statuses(await next_reply(reader) + await next_reply(reader)) == [401, 200]


async def test_pipelined_requests_are_found_wherever_the_reads_fall(port):
    chunked = post("transfer-encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    for first in (HEALTH, chunked):
        for cut in range(1, 6):
            reader, writer = await port.connect(first[:-cut])
            await port.answered(HEALTH)
            writer.write(first[-cut:] + whole_post(None) + HEALTH)
            assert [statuses(await next_reply(reader)) for _ in range(3)] == [[200], [401], [200]]


async def test_a_flood_of_pipelined_requests_waits_in_the_socket_and_is_answered(port):
    reader, _ = await port.connect(HEALTH * 50_000)
    for _ in range(600):
        assert statuses(await next_reply(reader)) == [200]
        assert port.table.memory < 2**18


async def test_no_request_is_started_while_the_last_reply_is_unread(closed_port):
    paths = []

    async def app(scope, receive, send):
        paths.append(scope["path"])
        await PlainTextResponse(LARGE if scope["path"] == "/large" else b"")(scope, receive, send)

    port = await closed_port.open(app)
    reader, _ = await port.connect(HEALTH.replace(b"healthz", b"large") * 2)
    for _ in range(3):
        await port.answered(HEALTH)
    assert paths.count("/large") == 1
    assert [(await next_reply(reader)).endswith(LARGE) for _ in range(2)] == [True, True]


async def test_a_body_stays_in_the_socket_until_the_app_asks_for_it(closed_port):
    asked, sizes = asyncio.Event(), []

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            await asked.wait()
            while sum(sizes) < len(LARGE):
                sizes.append(len((await receive())["body"]))
        await PlainTextResponse("")(scope, receive, send)

    port = await closed_port.open(app)
    reader, _ = await port.connect(whole_post(body=LARGE))
    for _ in range(10):
        await port.answered(HEALTH)
    assert port.table.memory < (2**20 if port.client_tls else 2**18)
    asked.set()
    assert statuses(await next_reply(reader)) == [200]
    assert sizes[0] <= 4 * READ_BYTES
    assert sum(sizes) == len(LARGE)


@pytest.fixture
async def strict_port(start, closed_port):
    return await closed_port.open((await start(max_body_bytes=1000)).app.public)


REFUSALS = pytest.mark.parametrize(("tenant", "status"), [("nobody", 401), ("a", 413)])


@REFUSALS
@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
async def test_a_refusal_reaches_httpx_and_the_sdk_as_they_upload(strict_port, tenant, status, connection_header):
    def upload():
        headers = {"x-api-key": key_of(tenant), "connection": connection_header}
        with httpx.Client(verify=strict_port.client_tls or False, headers=headers) as client:
            whole = client.post(strict_port.url + CHAT, content=LARGE)
            chunked = client.post(strict_port.url + CHAT, content=iter([LARGE]))
            sdk = openai.OpenAI(base_url=strict_port.url + "/v1", api_key=key_of(tenant), http_client=client)
            with pytest.raises(openai.APIStatusError) as refusal:
                sdk.with_options(max_retries=0).chat.completions.create(**chat(LARGE.decode()))
        return [whole.status_code, chunked.status_code, refusal.value.status_code]

    assert await asyncio.to_thread(upload) == [status] * 3


@REFUSALS
@pytest.mark.parametrize("expect", ["expect:", "expect: 100-continue"])
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_a_refusal_reaches_curl_as_it_uploads(strict_port, tmp_path, tenant, status, expect):
    (tmp_path / "body").write_bytes(LARGE)
    trust = ["--cacert", strict_port.ca_file] if strict_port.client_tls else []
    options = ["-si", "--noproxy", "*", "-H", expect, "-H", f"x-api-key: {key_of(tenant)}", *trust]
    upload = ["--data-binary", f"@{tmp_path}/body", strict_port.url + CHAT]
    curl = await asyncio.create_subprocess_exec("curl", *options, *upload, stdout=asyncio.subprocess.PIPE)
    output, _ = await curl.communicate()
    assert (curl.returncode, statuses(output)) == (0, [status])


async def test_a_refusal_in_place_of_a_100_closes_the_connection_and_a_100_keeps_it(port):
    expecting = ("expect: 100-continue", f"content-length: {len(BODY)}")
    reader, writer = await port.connect(post(*expecting))
    assert statuses(await reader.readuntil(b"\r\n\r\n")) == [100]
    writer.write(BODY + post(*expecting, tenant=None))
    assert b"connection: close" not in await next_reply(reader)
    refusal = await rest(reader)
    assert (statuses(refusal), b"connection: close" in refusal) == ([401], True)


async def test_a_refused_upload_is_discarded_up_to_a_limit(port, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_DISCARDED_BYTES", 2**20)
    reader, writer = await port.connect(whole_post(None, LARGE[: 2**19]) * 3 + HEALTH)
    assert [statuses(await next_reply(reader)) for _ in range(4)] == [[401], [401], [401], [200]]
    writer.write(whole_post(None, LARGE) + HEALTH)
    assert 200 not in statuses(await rest(reader))


async def test_keyless_connections_are_shed_oldest_first_and_a_tenants_stay(small_port):
    reader, writer = await small_port.answered(whole_post())
    oldest, _ = await small_port.connect(HEALTH[:-2])
    for _ in range(64):
        await small_port.connect(tls=False)
    await small_port.answered(whole_post("b"))
    refusal = await rest(oldest)
    assert (statuses(refusal), SHED in refusal) == ([503], True)
    writer.write(whole_post())
    assert statuses(await next_reply(reader)) == [200]


async def test_a_tenant_with_many_idle_connections_loses_its_own_and_none_in_use(small_port, upstream):
    other_reader, other_writer = await small_port.answered(whole_post("b"))
    upstream.will(held := held_answer())
    in_use, _ = await small_port.connect(whole_post("a", json.dumps(chat("slow")).encode()))
    await held.reached.wait()
    hoard = [await small_port.answered(whole_post("a")) for _ in range(64)]
    assert await rest(hoard[0][0]) == b""
    await asyncio.gather(*(small_port.answered(whole_post("b")) for _ in range(4)))
    held.release.set()
    other_writer.write(whole_post("b"))
    assert statuses(await next_reply(other_reader) + await next_reply(in_use)) == [200, 200]


async def test_a_tenant_whose_connections_are_all_in_use_loses_the_newest(small_port):
    uploads = []
    for _ in range(16):
        uploads.append(await small_port.connect(post("expect: 100-continue", f"content-length: {len(BODY)}")))
        await uploads[-1][0].readuntil(b"\r\n\r\n")
    await small_port.answered(whole_post("b"))
    assert SHED in await rest(uploads[-1][0])
    uploads[0][1].write(BODY)
    assert statuses(await next_reply(uploads[0][0])) == [200]


async def test_unfinished_heads_are_shed_when_together_they_hold_too_much(port, monkeypatch):
    monkeypatch.setattr(connection_table, "MAX_CONNECTION_MEMORY", 2**21)
    heads = [await port.connect(HEALTH[:-2] + b"a: " + b"b" * 60_000) for _ in range(32)]
    await rest(heads[0][0])
    await port.answered(whole_post())
    assert port.table.memory <= 2**21
    for _, writer in heads:
        writer.transport.abort()
    await eventually(lambda: port.table.memory < 2**14)


@pytest.mark.parametrize("closed_port", ["tls"], indirect=True)
async def test_unfinished_handshakes_are_shed_and_time_out_and_plain_text_is_refused(port, monkeypatch):
    monkeypatch.setattr(connection_table, "MAX_CONNECTION_MEMORY", 2**21)
    start_of_a_large_hello = b"\x16\x03\x01\x00\x08\x01\x01\xff\xff\x03\x03\x00\x00"
    hellos = [await port.connect(start_of_a_large_hello, tls=False) for _ in range(16)]
    assert await rest(hellos[0][0]) == b""
    await port.answered(whole_post())
    monkeypatch.setattr(protocol, "HEAD_SECONDS", 0.1)
    for sent in (start_of_a_large_hello, HEALTH):
        reader, _ = await port.connect(sent, tls=False)
        assert b"HTTP" not in await rest(reader)


async def test_the_admin_port_has_the_same_limits_and_its_key_keeps_a_connection(start, closed_port, monkeypatch):
    monkeypatch.setattr(connection_table, "_files_for_connections", lambda: 32)
    port = await closed_port.open((await start(admin_key="k" * 16)).app.admin)
    asked = b"GET /policy HTTP/1.1\r\nx-api-key: %b\r\n\r\n" % (b"k" * 16)
    reader, writer = await port.answered(asked)
    scraper, _ = await port.answered(HEALTH.replace(b"healthz", b"metrics"))
    for _ in range(64):
        await port.connect(tls=False)
    assert await rest(scraper) == b""
    writer.write(asked + HEALTH[:-2] + b"a: b\r\n" * 200)
    assert statuses(await rest(reader)) == [200, 400]


@pytest.mark.parametrize(("limit", "size"), [("KEEP_ALIVE_SECONDS", 0), ("STALLED_READER_SECONDS", len(LARGE))])
async def test_an_idle_connection_and_a_stalled_reader_are_closed(closed_port, monkeypatch, limit, size):
    monkeypatch.setattr(protocol, limit, 0)
    port = await closed_port.open(PlainTextResponse(b" " * size))
    reader, _ = await port.connect(HEALTH)
    assert statuses(await reader.readline()) == [200]
    await eventually(lambda: port.table.memory == 0)


async def test_a_hang_up_between_two_blocks_cancels_nothing_and_the_next_block_raises(closed_port):
    steps = []

    async def app(scope, receive, send):
        with connection_of(scope):
            await receive()
        steps.append("first block")
        steps.append((await receive())["type"])
        await asyncio.sleep(0)
        with pytest.raises(ClientLeftError), connection_of(scope):
            steps.append("second block")
        steps.append("raised")

    _, writer = await (await closed_port.open(app)).connect(HEALTH)
    await eventually(lambda: steps)
    hang_up(writer)
    await eventually(lambda: "raised" in steps)
    assert steps == ["first block", "http.disconnect", "raised"]


def test_uvloop_accepts_a_burst_of_connections_in_a_few_passes():
    async def passes_to_accept(count):
        table = ConnectionTable()
        async with listening(PlainTextResponse(""), ANY_PORT, connections=table) as url:
            with ExitStack() as clients:
                address = ("127.0.0.1", urlsplit(url).port)
                clients.enter_context(socket.create_connection(address))
                await eventually(lambda: table.memory)
                one = table.memory
                for _ in range(count - 1):
                    clients.enter_context(socket.create_connection(address))
                passes = 0
                while table.memory < count * one:
                    passes += 1
                    await asyncio.sleep(0)
                return passes

    assert uvloop.run(passes_to_accept(100)) < 50
