"""Builds everything once."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

import httpx
from starlette.types import Receive, Scope, Send

from kvfence.cache.erase import erase
from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import Retention
from kvfence.cache.semantic.finder import SemanticFinder
from kvfence.cache.semantic.models import WARNING_FIX
from kvfence.http.admin import admin_api, admin_app
from kvfence.http.cors import with_cors
from kvfence.http.drain import Drain
from kvfence.http.inference import InferenceRoutes
from kvfence.http.middleware import TenantMiddleware
from kvfence.http.routes import public_routes
from kvfence.limits.queue import Queues
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.overview import Overview
from kvfence.pipeline.snapshot import Snapshot, SnapshotBuilder
from kvfence.pipeline.steps import Pipeline
from kvfence.pipeline.vitals import Vitals
from kvfence.policy.live import LivePolicy, Rejection
from kvfence.policy.models import Policy
from kvfence.settings import Settings
from kvfence.store.contract import Clock
from kvfence.store.opening import open_store
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.tenancy.assertions import Signer
from kvfence.tenancy.memory import MemoryBudget
from kvfence.upstream.catalog import ModelCatalog
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.transport import PooledTransport


class Gateway:
    """The ASGI app of the public port, and all that stands behind it. `stack` takes it down again."""

    def __init__(
        self, settings: Settings, transport: httpx.AsyncBaseTransport | None, clock: Clock, stack: AsyncExitStack
    ) -> None:
        self.log, self.drain, self.queues = open_log(), Drain(), Queues()
        self.memory = MemoryBudget(settings.request_memory)
        builder = SnapshotBuilder(settings)
        self.policy = LivePolicy(settings.policy, builder, self.log, narrow=_with_tenants_of)
        self._signer = Signer(builder.keyring)
        self._connect(settings, transport, clock, stack)
        self._open_doors(settings, clock)
        self._start(stack)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._public(scope, receive, send)

    def _current(self) -> Snapshot:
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
        self._fleet = Fleet(self._client, self._reporter)
        stack.callback(self._fleet.stop)

    def _open_doors(self, settings: Settings, clock: Clock) -> None:
        store, fleet, reporter = self._store, self._fleet, self._reporter
        cache, erase_tenant = ResponseCache(store, clock), partial(erase, store, reporter.audit)
        self.semantic = SemanticFinder(cache, store, fleet, clock, self.log)
        forwarder = Forwarder(fleet, self.queues, self._signer, clock)
        pipeline = Pipeline(store, cache, self.semantic, fleet, forwarder, reporter, self.memory)
        routes = public_routes(store, ModelCatalog(self._client), erase_tenant, self._signer, self.drain)
        inference = InferenceRoutes(routes, pipeline, settings.max_body_bytes)
        tenants = TenantMiddleware(inference, self._current, self.drain, reporter, settings.trusted_proxies)
        self._public = with_cors(tenants, settings.cors_origins)

        self._vitals = Vitals(store, self.queues, fleet, reporter)
        self._overview = Overview(self._current, store, reporter.tally, self.queues, fleet)
        api = admin_api(self._overview, self.policy, erase_tenant)
        admin_key = settings.admin_key.get_secret_value() if settings.admin_key else None
        self.admin = admin_app(reporter.metrics, self._vitals, api, admin_key)

    def _start(self, stack: AsyncExitStack) -> None:
        loop, retention = asyncio.get_running_loop(), Retention(self._store)

        def adopt(snapshot: Snapshot) -> None:
            self._fleet.adopt(snapshot.router)
            retention.apply(snapshot.directory.tenants.values())
            self.semantic.apply(snapshot.directory.tenants.values())
            if snapshot.semantic and snapshot.semantic.warning:
                self.log.warning("entailment_off", reason=snapshot.semantic.warning, fix=WARNING_FIX)

        def on_reload(snapshot: Snapshot) -> None:
            loop.call_soon_threadsafe(adopt, snapshot)
            self._reporter.policy_reload(snapshot.fingerprint)

        def on_rejection(rejection: Rejection) -> None:
            self._reporter.policy_rejected(self._current().fingerprint, rejection)

        adopt(self._current())
        stack.push_async_callback(self._overview.publish)
        stack.callback(self.semantic.close)
        for work in (self._store, retention, self.semantic, self._vitals, self._overview):
            stack.callback(start_supervised(type(work).__name__, work.run, self.log).cancel)
        self.policy.start(on_reload, on_rejection)
        stack.callback(self.policy.stop)


def _with_tenants_of(snapshot: Snapshot, policy: Policy) -> Snapshot:
    directory = snapshot.directory.with_tenants_of(policy)
    return replace(snapshot, policy=policy, fingerprint=policy.fingerprint, directory=directory)


@asynccontextmanager
async def gateway_app(
    settings: Settings, transport: httpx.AsyncBaseTransport | None = None, clock: Clock = time.time
) -> AsyncIterator[Gateway]:
    async with AsyncExitStack() as stack:
        yield Gateway(settings, transport, clock, stack)
