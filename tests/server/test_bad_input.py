import asyncio
import codecs
import json
import re
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from kvfence.server import inference, listener, protocol
from tests.support.gateway import CHAT, chat, key_of

HEAD = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nx-api-key: {key_of('a')}\r\n".encode()


def nested(depth):
    return json.dumps(chat())[:-1].encode() + b', "x": ' + b"[" * depth + b"]" * depth + b"}"


@pytest.fixture
def connect(stack):
    async def connect(gateway):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(gateway.url).port)
        stack.callback(writer.close)
        return reader, writer

    return connect


async def test_a_bad_body_gets_a_400_that_names_the_cause(gateway, upstream):
    cases = [
        (b"", "empty"),
        (b'{"model": ', "not valid JSON"),
        (b'{"model": "\xff"}', "UTF-8"),
        (json.dumps(chat()).encode("utf-16"), "UTF-8"),
        (b'{"model": "\\ud83d"}', "surrogate"),
        (b"[]", "JSON object"),
        (json.dumps(chat(temperature=float("nan"))).encode(), "NaN"),
        (json.dumps(chat(temperature=float("-inf"))).encode(), "Infinity"),
        (nested(64), "nested more than 64"),
        (nested(100_000), "nested more than 64"),
        ({"messages": chat()["messages"]}, "'model' is required"),
        ({"model": "m", "messages": []}, "'messages' must be an array of 1 to"),
        ({"model": "m", "messages": "hi"}, "'messages' must be an array"),
        ({"model": "m", "messages": [None]}, "'messages[0]' must be an object"),
        ({"model": "m", "messages": [{"role": "<|im_start|>", "content": ""}]}, "'messages[0].role' must be one of"),
        (chat(7), "'messages[0].content' must be a string or an array"),
        (chat([{"type": ["text"]}]), "'messages[0].content[0].type' must be one of"),
        (chat(n=10**6), "'n' must be an integer from 1 to 128"),
        (chat(n=True), "'n' must be an integer"),
        (chat(seed=10**30), "'seed' must be an integer"),
        (chat(**{f"x{n}": 1 for n in range(1000)}), "over 1000 fields"),
        (chat(tools=[{"function": {"name": "f", "parameters": {"k" * 2**20: 1}}}]), "a key is longer than 65535"),
        (chat(**{"k" * 2**16: 1}), "a key is longer than 65535"),
        (chat(model=[[]] * 10_000), "'model' must be"),
        (chat(stream="yes"), "'stream' must be true or false"),
        (chat(cache_salt=1), "'cache_salt' must be a string"),
    ]
    for sent, cause in cases:
        reply = await gateway.post(sent)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]
    assert upstream.received == []
    assert (await gateway.post(nested(63))).status_code == 200


async def test_a_body_that_opens_with_line_breaks_leaves_its_connection_usable(gateway, connect):
    reader, writer = await connect(gateway)
    body = b"\r\n\n" + json.dumps(chat()).encode()
    for size in range(4094, 4103):  # The end of the head falls on each side of a slice's end.
        head = HEAD + b"content-length: %d\r\nx-padding: " % len(body)
        writer.write(head.ljust(size - 4, b"x") + b"\r\n\r\n" + body)
        reply_head = await reader.readuntil(b"\r\n\r\n")
        assert reply_head.startswith(b"HTTP/1.1 200")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply_head)[1]))


async def test_a_bom_and_curls_content_type_are_fine(gateway):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (await gateway.post(codecs.BOM_UTF8 + json.dumps(chat()).encode(), headers=headers)).status_code == 200


async def test_a_declared_body_over_the_limit_is_refused_unread(start, connect):
    reader, writer = await connect(await start(max_body_bytes=1000))
    writer.write(HEAD + b"content-length: 1001\r\n\r\n")
    assert b" 413 " in await reader.readline()


async def test_a_chunked_body_over_the_limit_is_refused(start):
    async def chunks():
        for _ in range(100):
            yield b" " * 2**16

    reply = await (await start(max_body_bytes=1000)).request("POST", CHAT, content=chunks())
    assert reply.status_code == 413
    assert "1000 bytes" in reply.text


async def test_a_body_that_trickles_in_is_refused(gateway, connect, monkeypatch):
    monkeypatch.setattr(inference, "PAUSE_SECONDS", 0.2)
    reader, writer = await connect(gateway)
    writer.write(HEAD + b"content-length: 100000\r\n\r\n")
    status_line = asyncio.create_task(reader.readline())
    while not (await asyncio.wait([status_line], timeout=0.07))[0]:
        writer.write(b" ")
    assert b" 408 " in status_line.result()


async def test_a_head_that_never_ends_is_cut_off(gateway, connect, monkeypatch):
    reader, writer = await connect(gateway)
    writer.write(HEAD + b"x-long: " + b"x" * 70_000 + b"\r\n\r\n")
    assert b"larger than 65536 bytes" in await reader.read()
    reader, writer = await connect(gateway)
    writer.write(HEAD + b"x-long: " + b"x" * 8 * 2**16)
    assert b" 400 " in await reader.readline()
    monkeypatch.setattr(listener, "TICKS_PER_SWEEP", 1)
    monkeypatch.setattr(protocol, "HEAD_SECONDS", 0.1)
    reader, writer = await connect(gateway)
    writer.write(HEAD)
    with suppress(ConnectionResetError):  # The time may be up before the gateway has read.
        assert await reader.read() == b""


async def test_a_missing_key_is_refused_before_the_body_is_read(gateway, connect):
    reader, writer = await connect(gateway)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n".encode())
    assert b" 401 " in await reader.readline()


async def test_an_offer_of_http2_is_declined_and_the_body_is_read(gateway, connect):
    reader, writer = await connect(gateway)
    sent = json.dumps(chat()).encode()
    for _ in range(2):
        writer.write(HEAD + b"connection: Upgrade\r\nupgrade: h2c\r\ncontent-length: %d\r\n\r\n%b" % (len(sent), sent))
        await reader.readuntil(b"HTTP/1.1 ")
        assert await reader.readline() == b"200 OK\r\n"


async def test_pipelined_requests_are_answered_in_order_with_or_without_a_body(gateway, connect):
    reader, writer = await connect(gateway)
    content = json.dumps(chat()).encode()
    post = HEAD + b"content-length: %d\r\n\r\n%b" % (len(content), content)
    writer.write(post + HEAD.replace(b"POST", b"HEAD") + b"\r\n" + post.replace(b"host: x", b"connection: close"))
    replies = await reader.read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"405", b"200"]
    assert re.findall(rb"cache-status: kvfence; (\S+)", replies) == [b"fwd=miss", b"hit"]


async def test_a_client_that_expects_a_100_gets_it_before_it_sends_the_body(gateway, connect):
    reader, writer = await connect(gateway)
    content = json.dumps(chat()).encode()
    writer.write(HEAD + b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(content))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(content)
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
