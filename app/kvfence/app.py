"""The composition root: builds every object once, and serves the two apps that result."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import httpx

from kvfence.admin.api import AdminReports, admin_api
from kvfence.admin.gauges import GaugeSampler, MetricsRenderer
from kvfence.admin.plugins import PluginReports
from kvfence.auth.assertions import Signer
from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import Retention, erase
from kvfence.limits.queue import UpstreamQueues
from kvfence.pipeline.caching import CacheSteps
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.snapshot import PolicySnapshot, SnapshotBuilder
from kvfence.pipeline.steps import Pipeline
from kvfence.policy.live import LivePolicy, Rejection
from kvfence.policy.models import Policy
from kvfence.resources.memory import MemoryBudget
from kvfence.semantic.cache import SemanticCache
from kvfence.semantic.models import WARNING_FIX
from kvfence.server.apps import admin_app, public_app
from kvfence.server.client_socket import SharedSocketState
from kvfence.server.heap import settle_heap
from kvfence.server.listener import listening, server_tls
from kvfence.server.middleware import Drain
from kvfence.server.routes import add_public_routes
from kvfence.settings import Settings
from kvfence.store.contract import Clock
from kvfence.store.opening import open_store
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.upstream.catalog import ModelCatalog
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.erasing import EngineEraser
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.transport import PooledTransport


class Gateway:
    """The FastAPI apps `public` and `admin`, and all that stands behind them. `stack` takes it down again."""

    def __init__(
        self, settings: Settings, transport: httpx.AsyncBaseTransport | None, clock: Clock, stack: AsyncExitStack
    ) -> None:
        self.log, self.drain, self.queues = open_log(), Drain(), UpstreamQueues()
        self.memory = MemoryBudget(settings.request_memory)
        builder = SnapshotBuilder(settings)
        self.policy = LivePolicy(settings.policy, builder, self.log, narrow=_with_tenants_of)
        self._signer = Signer(builder.keyring)
        self._connect(settings, transport, clock, stack)
        self._build_apps(settings, clock)
        self._start(stack)

    def _current(self) -> PolicySnapshot:
        return self.policy.current

    def _connect(
        self, settings: Settings, transport: httpx.AsyncBaseTransport | None, clock: Clock, stack: AsyncExitStack
    ) -> None:
        self._reporter = Reporter(self.log, settings.audit_log, lambda: self._current().policy.alerts.webhook_url)
        stack.callback(self._reporter.close)
        self._store = open_store(settings.redis_url, self.log, clock, settings.store_memory)
        stack.push_async_callback(self._store.close)
        self._client = UpstreamClient(transport or PooledTransport())
        stack.push_async_callback(self._client.close)
        self._pool = UpstreamPool(self._client, self._reporter)
        stack.callback(self._pool.stop)

    def _build_apps(self, settings: Settings, clock: Clock) -> None:
        store, pool, reporter = self._store, self._pool, self._reporter
        cache = ResponseCache(store, clock)
        erase_tenant = partial(erase, store, EngineEraser(self._client, pool), reporter.audit)
        self.semantic = SemanticCache(cache, store, pool, clock, self.log)
        forwarder, caching = Forwarder(self.queues, self._signer, clock), CacheSteps(store, cache)
        pipeline = Pipeline(self.memory, store, caching, self.semantic, pool, forwarder, clock)
        self.public = public_app(settings, pipeline, self._current, self.drain, reporter)
        add_public_routes(self.public, store, ModelCatalog(self._client), erase_tenant, self._signer, self.drain)

        self._gauges = GaugeSampler(store, self.queues, pool, reporter)
        self._plugins = PluginReports(self._current, pool, reporter)
        self._reports = AdminReports(self._current, store, reporter.counts, self.queues, pool, self._plugins)
        metrics = MetricsRenderer(reporter.metrics, self._gauges)
        self.admin = admin_app(settings, metrics, admin_api(self._reports, self.policy, erase_tenant))

    def _start(self, stack: AsyncExitStack) -> None:
        loop, retention = asyncio.get_running_loop(), Retention(self._store)

        def adopt(snapshot: PolicySnapshot) -> None:
            self._pool.adopt(snapshot.router)
            retention.apply(snapshot.directory.tenants.values())
            self.semantic.apply(snapshot.directory.tenants.values())
            if snapshot.semantic and snapshot.semantic.warning:
                self.log.warning("entailment_off", reason=snapshot.semantic.warning, fix=WARNING_FIX)

        def on_reload(snapshot: PolicySnapshot) -> None:
            loop.call_soon_threadsafe(adopt, snapshot)
            self._reporter.policy_reload(snapshot.fingerprint)

        def on_rejection(rejection: Rejection) -> None:
            self._reporter.policy_rejected(self._current().fingerprint, rejection)

        adopt(self._current())
        stack.push_async_callback(self._reports.publish)
        stack.callback(self.semantic.close)
        for work in (self._store, retention, self.semantic, self._gauges, self._plugins, self._reports):
            stack.callback(start_supervised(type(work).__name__, work.run, self.log).cancel)
        self.policy.start(on_reload, on_rejection)
        stack.callback(self.policy.stop)


def _with_tenants_of(snapshot: PolicySnapshot, policy: Policy) -> PolicySnapshot:
    directory = snapshot.directory.with_tenants_of(policy)
    return replace(snapshot, policy=policy, fingerprint=policy.fingerprint, directory=directory)


@asynccontextmanager
async def gateway_app(
    settings: Settings, transport: httpx.AsyncBaseTransport | None = None, clock: Clock = time.time
) -> AsyncIterator[Gateway]:
    async with AsyncExitStack() as stack:
        yield Gateway(settings, transport, clock, stack)


async def serve(settings: Settings, sockets: Sequence[socket.socket], stop: asyncio.Event) -> None:
    """Runs one process's gateway until `stop` is set. The second socket, if there is one, is the admin port's."""
    listen = partial(listening, tls=server_tls(settings), connections=SharedSocketState())
    async with gateway_app(settings) as gateway, AsyncExitStack() as stack:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.policy.request_reload)
        settle_heap()
        urls = {"url": await stack.enter_async_context(listen(gateway.public, sockets[0]))}
        for listener in sockets[1:]:
            urls["admin_url"] = await stack.enter_async_context(listen(gateway.admin, listener))
        gateway.log.info("listening", **urls, store="redis" if settings.redis_url else "memory", pid=os.getpid())
        await stop.wait()
        gateway.log.info("draining", grace_seconds=settings.grace_seconds)
        await gateway.drain.wait(settings.grace_seconds)
