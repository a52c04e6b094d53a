"""A hosted upstream through an egress proxy."""

import asyncio
import base64
import ssl
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import trustme

from kvfence.cli.check.run import results
from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT, chat
from tests.support.redis import free_port
from tests.support.upstream import Upstream

CREDENTIALS = "gateway:p@ss/word"


class EgressProxy:
    """Whatever host is asked for, it connects to that port on loopback."""

    def __init__(self):
        self.heads = []

    async def __call__(self, reader, writer):
        self.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        method, target, _ = head.decode().split(" ", 2)
        if base64.b64encode(CREDENTIALS.encode()) not in head:
            writer.write(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
            return writer.close()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", url.port)
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while chunk := await reader.read(2**16):
                writer.write(chunk)
        writer.close()


@pytest.fixture
async def proxy(stack, monkeypatch):
    monkeypatch.setenv("EGRESS_LOGIN", CREDENTIALS)
    server = await asyncio.start_server(proxy := EgressProxy(), "127.0.0.1", 0)
    stack.callback(server.close)
    proxy.policy = {"proxy": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "proxy_auth_env": "EGRESS_LOGIN"}
    return proxy


@pytest.fixture
async def hosted(stack, tmp_path):
    """Its name does not resolve, so only the proxy can reach it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("llm.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    url = await stack.enter_async_context(listening(Upstream(), ANY_PORT, grace_seconds=1, tls=context))
    return {"url": url.replace("127.0.0.1", "llm.invalid"), "tls": {"ca_file": str(tmp_path / "ca.pem")}}


async def test_https_is_tunnelled_and_the_proxy_sees_no_key(start, proxy, hosted, monkeypatch):
    monkeypatch.setenv("HOSTED_KEY", "the-hosted-key")
    gateway = await start(main={**hosted, **proxy.policy, "api_key_env": "HOSTED_KEY"})
    assert [(await gateway.post(chat(str(n), stream=n == 1))).status_code for n in range(3)] == [200] * 3
    assert {head.split(b":")[0] for head in proxy.heads} == {b"CONNECT llm.invalid"}
    assert b"the-hosted-key" not in b"".join(proxy.heads)


async def test_plain_http_goes_through_it_too(start, proxy, upstream):
    gateway = await start(main={"url": upstream.url.replace("127.0.0.1", "llm.invalid"), **proxy.policy})
    assert (await gateway.post()).status_code == 200


@pytest.mark.parametrize(("fault", "words"), [("login", "with status 407"), ("address", "cannot be reached")])
async def test_a_proxys_fault_is_named_without_its_credentials(start, proxy, hosted, monkeypatch, fault, words):
    monkeypatch.setenv("EGRESS_LOGIN", "gateway:wrong-password")
    elsewhere = {"proxy": f"http://127.0.0.99:{free_port()}"} if fault == "address" else {}
    reply = await (await start(main={**hosted, **proxy.policy, **elsewhere})).post()
    assert (reply.status_code, "upstream's proxy" in reply.text, words in reply.text) == (502, True, True)
    assert "wrong-password" not in reply.text


async def test_the_variable_is_not_followed_and_the_check_names_the_setting(start, proxy, monkeypatch):
    gateway = await start(main={"url": f"https://127.0.0.99:{free_port()}"})
    monkeypatch.setenv("HTTPS_PROXY", proxy.policy["proxy"])
    fixes = [one.fix async for one in results(gateway.settings.policy) if one.level == "fault"]
    assert (["HTTPS_PROXY is set" in fix and "`proxy`" in fix for fix in fixes], proxy.heads) == ([True], [])
