"""`kvfence serve` with two workers behind a proxy, and a Chromium that has signed in to it."""

import asyncio
import json
import secrets
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect
from redis import Redis
from starlette.requests import Request
from starlette.responses import Response

from kvfence.auth.keys import digest_of
from kvfence.cli.demo.engine import MODEL
from kvfence.server.listener import listening
from tests.plugin.installed import Plugin
from tests.support.admin import bearer
from tests.support.browser import chromium
from tests.support.gateway import ADMIN_KEY, ANY_PORT, CHAT, base_policy, chat, eventually, key_of, merged, write_policy
from tests.support.patience import patient
from tests.support.process import gateway_process
from tests.support.redis import kill, redis_server
from tests.support.upstream import Upstream

PLANS = {
    "pro": {"cache_policy": {"ttl_seconds": 900}, "sanitize_policy": {"system_prompt": "private orders"}},
    "enterprise-annual": {"limit_policy": {"cost_per_month": 250, "tokens_per_month": 1_000_000}},
}
POLICY = {
    "upstreams": {"main": {"canary": True, "engine": "vllm"}},
    "plans": PLANS,
    "prices": {"*": {"prompt": 1000}},
    "operators": {
        "finance": {"role": "viewer", "keys": [digest_of(key_of("finance"))]},
        "leads": {"role": "manager", "tenants": ["search-*"], "keys": [digest_of(key_of("leads"))]},
    },
}
OPENING = {"role": "system", "content": " ".join(f"rule{number}" for number in range(100))}
WIDTHS = {"desktop": 1280, "phone": 360}


def proxy_to(admin):
    """Each request takes a new connection, so any worker may get it. It never gets a cookie from the client's jar."""

    async def proxy(scope, receive, send):
        request = Request(scope, receive)
        target = f"{request.url.path}?{request.url.query}"
        headers = {"cookie": "", **request.headers, "authorization": "", "connection": "close"}
        reply = await admin.request(request.method, target, headers=headers, content=await request.body())
        response = Response(reply.content, reply.status_code)
        response.raw_headers += [one for one in reply.headers.raw if one[0] not in _OF_THE_HOP]
        await response(scope, receive, send)

    return proxy


_OF_THE_HOP = (b"connection", b"content-length", b"transfer-encoding")


class Site:
    """Its engine has the plugin, with one public prefix and 128 tokens of the tenant `a`.

    Whatever disturbs it waits until both workers are over that, so that the tests can run in any order.
    """

    def __init__(self, stack, folder):
        self._stack, self._folder, self._process = stack, folder, AsyncExitStack()
        self.engine = Upstream()
        self._plugin = Plugin(self.engine)

    async def open(self):
        enter = self._stack.enter_async_context
        self.engine.url = await enter(listening(self.engine, ANY_PORT, grace_seconds=1))
        self._redis = self._stack.enter_context(redis_server())
        (request := self._folder / "agent.json").write_text(json.dumps({"model": MODEL, "messages": [OPENING]}))
        prefixes = {"public_prefixes": {"agent": {"request": str(request)}}}
        self.policy = merged(base_policy(self.engine.url), POLICY | prefixes)
        stores = {"redis_url": patient(self._redis.url), "database_url": f"sqlite:///{self._folder}/kvfence.db"}
        self.settings = {"secret": secrets.token_hex(32), "admin_key": ADMIN_KEY, **stores}
        self.public, self.admin, self._behind = [
            await enter(httpx.AsyncClient(headers=headers, timeout=60)) for headers in ({}, bearer(ADMIN_KEY), {})
        ]
        await enter(self._process)
        await self._serve()
        self.console = await enter(listening(proxy_to(self._behind), ANY_PORT, grace_seconds=1)) + "/console"
        await self.public.post(CHAT, json=chat("Hold this"), headers=bearer(key_of("a")))
        self._plugin.rank.hold(
            next(one.body["cache_salt"] for one in self.engine.received if b"Hold this" in one.raw), 128
        )

    async def _serve(self):
        process = gateway_process(self.policy, workers=2, admin_listen="127.0.0.1:0", **self.settings)
        self._served = served = await asyncio.to_thread(process.__enter__)
        self._process.push_async_callback(asyncio.to_thread, process.__exit__, None, None, None)
        await eventually(lambda: len(served.events("listening")) == 2)
        self.policy_file, self.public.base_url = served.folder / "policy.yaml", served.url
        self.admin.base_url = self._behind.base_url = served.events("listening")[0]["admin_url"]

    async def restart(self):
        """Redis loses everything, as one without persistence does when its machine restarts."""
        await self._process.aclose()
        with Redis.from_url(self._redis.url) as redis:
            redis.flushall()
        await self._serve()

    @asynccontextmanager
    async def without_redis(self):
        def workers_without():
            return len(self._served.events("store_unavailable")) - len(self._served.events("store_recovered"))

        kill(self._redis)
        try:
            yield
            await eventually(lambda: workers_without() == 2)
        finally:
            self._redis = self._stack.enter_context(redis_server(port=self._redis.port))
        await eventually(lambda: workers_without() == 0)

    async def edit_policy(self, changes, outcome="policy_reload"):
        """The changes are to the first policy."""
        before = len(self._served.events(outcome, "audit"))
        write_policy(self.policy_file, merged(self.policy, changes))
        await eventually(lambda: len(self._served.events(outcome, "audit")) >= before + 2)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    """The tests of a module share it, so each uses tenants of its own."""
    async with AsyncExitStack() as stack:
        await (site := Site(stack, tmp_path_factory.mktemp("console"))).open()
        yield site


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    expect.set_options(timeout=30_000)
    async with chromium() as browser:
        yield browser


@pytest.fixture(params=WIDTHS.values(), ids=WIDTHS.keys())
def width(request):
    return request.param


@asynccontextmanager
async def signed_in(site, browser, width):
    async with await browser.new_context(viewport={"width": width, "height": 640}) as context:
        await context.request.post(site.console + "/sign-in", form={"key": ADMIN_KEY}, max_redirects=0)
        yield await context.new_page()


@pytest_asyncio.fixture(loop_scope="module")
async def page(site, browser, width):
    async with signed_in(site, browser, width) as page:
        yield page


@pytest_asyncio.fixture(loop_scope="module")
async def pages(site, browser):
    """One of each width, for a test whose trouble is slow to cause."""
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(signed_in(site, browser, width)) for width in WIDTHS.values()]
