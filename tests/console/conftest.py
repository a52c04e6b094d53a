"""`kvfence serve` with two workers behind a proxy, and a Chromium that has signed in to it."""

import asyncio
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect
from starlette.requests import Request
from starlette.responses import Response

from kvfence.auth.keys import digest_of
from kvfence.server.listener import listening
from tests.support.admin import bearer
from tests.support.browser import chromium
from tests.support.gateway import ADMIN_KEY, ANY_PORT, base_policy, eventually, key_of, merged
from tests.support.process import gateway_process
from tests.support.redis import redis_server
from tests.support.upstream import Upstream

PLANS = {
    "pro": {"cache_policy": {"ttl_seconds": 900}, "sanitize_policy": {"system_prompt": "private orders"}},
    "enterprise-annual": {"limit_policy": {"cost_per_month": 250, "tokens_per_month": 1_000_000}},
}
POLICY = {
    "upstreams": {"main": {"canary": True, "engine": "vllm"}},
    "plans": PLANS,
    "prices": {"*": {"prompt": 1000}},
    "operators": {"finance": {"role": "viewer", "keys": [digest_of(key_of("finance"))]}},
}


def proxy_to(admin):
    """Each request takes a new connection, so any worker may get it."""

    async def proxy(scope, receive, send):
        request = Request(scope, receive)
        target = f"{request.url.path}?{request.url.query}"
        headers = {**request.headers, "authorization": "", "connection": "close"}
        reply = await admin.request(request.method, target, headers=headers, content=await request.body())
        admin.cookies.clear()
        response = Response(reply.content, reply.status_code)
        response.raw_headers += [one for one in reply.headers.raw if one[0] not in _OF_THE_HOP]
        await response(scope, receive, send)

    return proxy


_OF_THE_HOP = (b"connection", b"content-length", b"transfer-encoding")


@asynccontextmanager
async def two_workers(folder):
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(listening(Upstream(), ANY_PORT, grace_seconds=1))
        redis, policy = stack.enter_context(redis_server()), merged(base_policy(engine), POLICY)
        stores = {"redis_url": redis.url, "database_url": f"sqlite:///{folder}/kvfence.db"}
        secret = {"secret": secrets.token_hex(32), "admin_key": ADMIN_KEY}
        process = gateway_process(policy, workers=2, admin_listen="127.0.0.1:0", **stores, **secret)
        served = await asyncio.to_thread(process.__enter__)
        stack.push_async_callback(asyncio.to_thread, process.__exit__, None, None, None)
        await eventually(lambda: len(served.events("listening")) == 2, 60)
        admin_url = served.events("listening")[0]["admin_url"]
        public, admin, behind = [
            await stack.enter_async_context(httpx.AsyncClient(base_url=url, headers=headers, timeout=60))
            for url, headers in [(served.url, {}), (admin_url, bearer(ADMIN_KEY)), (admin_url, {})]
        ]
        console = await stack.enter_async_context(listening(proxy_to(behind), ANY_PORT, grace_seconds=1)) + "/console"
        files = {"policy": policy, "policy_file": served.folder / "policy.yaml"}
        yield SimpleNamespace(console=console, public=public, admin=admin, **stores, **files)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    """The tests of a module share it, so each uses tenants of its own."""
    async with two_workers(tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    expect.set_options(timeout=30_000)
    async with chromium() as browser:
        yield browser


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def width(request):
    return request.param


@pytest_asyncio.fixture(loop_scope="module")
async def page(site, browser, width):
    async with await browser.new_context(viewport={"width": width, "height": 640}) as context:
        await context.request.post(site.console + "/sign-in", form={"key": ADMIN_KEY}, max_redirects=0)
        yield await context.new_page()
