"""Builds everything once."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import Retention
from kvfence.cache.semantic.finder import SemanticFinder
from kvfence.http.admin import admin_routes
from kvfence.http.drain import Drain
from kvfence.http.inference import InferenceRoutes
from kvfence.http.middleware import TenantMiddleware
from kvfence.http.routes import public_routes
from kvfence.limits.queue import Queues
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.snapshot import Snapshot, SnapshotBuilder
from kvfence.pipeline.steps import Pipeline
from kvfence.pipeline.vitals import Vitals
from kvfence.policy.live import LivePolicy
from kvfence.settings import Settings
from kvfence.store.contract import Clock
from kvfence.store.opening import open_store
from kvfence.telemetry.audit import AuditLog
from kvfence.telemetry.logs import Log, open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.tenancy.assertions import Signer
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.transport import PooledTransport


@dataclass(frozen=True)
class Gateway:
    """The ASGI app of the public port."""

    app: TenantMiddleware
    policy: LivePolicy[Snapshot]
    semantic: SemanticFinder
    queues: Queues
    admin: ASGIApp
    drain: Drain
    log: Log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


@asynccontextmanager
async def gateway_app(
    settings: Settings, transport: httpx.AsyncBaseTransport | None = None, clock: Clock = time.time
) -> AsyncIterator[Gateway]:
    log = open_log()
    builder = SnapshotBuilder(settings)
    policy, signer = LivePolicy(settings.policy, builder, log), Signer(builder.keyring)
    async with AsyncExitStack() as stack:
        reporter = Reporter(log, settings.audit_log, lambda: policy.current.policy.alerts.webhook_url)
        stack.callback(reporter.close)
        store = open_store(settings.redis_url, log, clock)
        stack.push_async_callback(store.close)
        client = UpstreamClient(transport or PooledTransport())
        stack.push_async_callback(client.close)
        fleet = Fleet(client, reporter)
        stack.callback(fleet.stop)
        cache, retention, queues = ResponseCache(store, clock), Retention(store), Queues()
        semantic = SemanticFinder(cache, store, fleet, clock, log)

        def adopt(snapshot: Snapshot) -> None:
            fleet.adopt(snapshot.router)
            retention.apply(snapshot.directory.tenants.values())
            semantic.apply(snapshot.directory.tenants.values())

        _follow_policy(stack, policy, adopt, reporter.audit)
        _in_background(stack, retention.run())
        _in_background(stack, semantic.run())
        pipeline = Pipeline(store, cache, semantic, Forwarder(fleet, queues, signer, clock), reporter)
        drain, vitals = Drain(), Vitals(store, queues, fleet, reporter)
        _in_background(stack, vitals.run())
        routes = public_routes(store, client, reporter.audit, signer, drain)
        app = TenantMiddleware(
            InferenceRoutes(routes, pipeline, settings.max_body_bytes), lambda: policy.current, drain, reporter
        )
        yield Gateway(app, policy, semantic, queues, admin_routes(reporter.metrics, vitals), drain, log)


def _follow_policy(
    stack: AsyncExitStack, policy: LivePolicy[Snapshot], adopt: Callable[[Snapshot], None], audit: AuditLog
) -> None:
    loop = asyncio.get_running_loop()

    def on_reload(snapshot: Snapshot) -> None:
        audit.event("policy_reload", policy=snapshot.fingerprint)
        loop.call_soon_threadsafe(adopt, snapshot)

    adopt(policy.current)
    policy.start(on_reload)
    stack.callback(policy.stop)


def _in_background(stack: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    stack.callback(asyncio.create_task(work).cancel)
