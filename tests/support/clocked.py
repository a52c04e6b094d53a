"""An engine whose work takes time on the canary's clock, and none on the real one."""

import asyncio
import json
import time
from contextvars import ContextVar
from types import SimpleNamespace

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.upstream.canary import client
from tests.support.upstream import JSONResponse


class ClockedEngine(SimulatedEngine):
    """A token that is not cached takes 1 ms. Only the routes in `reports_on` report cached tokens."""

    def __init__(self, monkeypatch, reports_on=(), caches=True, **options):
        self._reports = ContextVar("reports", default=False)
        super().__init__(any_model=True, **options)
        self.now, self.reports_on, self.caches = 0, reports_on, caches
        self.shared_key, self._shared = lambda body: None, set()
        """Gives what a request shares with all callers, such as its grammar."""
        self.compile_seconds = lambda: 0.2
        self.drops_salt_on = ()
        monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=lambda: self.now, time=time.time))
        send, one_at_a_time = client.CanaryClient._send, asyncio.Lock()

        async def send_alone(caller, isolated):
            """There is one clock, so a call that overlaps another would be charged for both."""
            async with one_at_a_time:
                return await send(caller, isolated)

        monkeypatch.setattr(client.CanaryClient, "_send", send_alone)

    @property
    def reports_cached_tokens(self):
        """Each request has its own value, since the gateway's polls overlap the canary's calls."""
        return self._reports.get()

    @reports_cached_tokens.setter
    def reports_cached_tokens(self, value):
        self._reports.set(value)

    async def __call__(self, scope, receive, send):
        message = await receive()
        body = json.loads(message["body"] or b"{}")
        if scope["path"] in self.drops_salt_on:
            message = {**message, "body": json.dumps({**body, "cache_salt": None}).encode()}
        if (key := self.shared_key(body)) and key not in self._shared:
            self._shared.add(key)
            self.now += self.compile_seconds()
        unread, self.reports_cached_tokens = [message], scope["path"] in self.reports_on

        async def receive_again():
            return unread.pop() if unread else await receive()

        await super().__call__(scope, receive_again, send)

    async def prefill(self, prompt, salt, *args, **options):
        cached = await super().prefill(prompt, salt, *args, **options) if self.caches else 0
        self.now += 0.01 + (len(prompt) - cached) / 1000
        return cached


def described(*routes):
    """An `/openapi.json` as vLLM's is, when nothing that rewrites requests stands in front of it."""
    operation = {"requestBody": {"content": {"application/json": {"schema": {"properties": {"cache_salt": {}}}}}}}
    return JSONResponse({"paths": {route: {"post": operation} for route in routes}})
