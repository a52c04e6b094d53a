"""The composition root: builds every object once, and serves the two apps that result."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fastapi import FastAPI
from httpx import AsyncBaseTransport

from kvfence.admin.api import admin_api
from kvfence.admin.budgets import BudgetWatch
from kvfence.admin.console.routes import Console
from kvfence.admin.departures import Departures
from kvfence.admin.erasures import ErasureReports
from kvfence.admin.gauges import GaugeSampler, MetricsRenderer
from kvfence.admin.guard import Guard
from kvfence.admin.health import Health
from kvfence.admin.plugins import PluginReports
from kvfence.admin.prefixes import PrefixReports
from kvfence.admin.reports import AdminReports
from kvfence.admin.sessions import Sessions
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import UsageReports
from kvfence.auth.assertions import Signer
from kvfence.auth.tenant import Tenant
from kvfence.cache.erasing import Eraser
from kvfence.cache.responses import ResponseCache
from kvfence.cache.retention import ErasureKeeper, Retention
from kvfence.cache.slice_tables import SliceTables
from kvfence.limits.queue import UpstreamQueues
from kvfence.pipeline.caching import CacheSteps
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.intake import Intake
from kvfence.pipeline.prefixes import PrefixPlanner
from kvfence.pipeline.snapshot import PolicySnapshot, SnapshotBuilder
from kvfence.pipeline.steps import Pipeline
from kvfence.policy.live import LivePolicy, Rejection
from kvfence.policy.models import Policy
from kvfence.resources.memory import MemoryBudget
from kvfence.semantic.cache import SemanticCache
from kvfence.semantic.models import WARNING_FIX
from kvfence.server.apps import admin_app, public_app
from kvfence.server.connection_table import ConnectionTable
from kvfence.server.heap import keep_trimming, settle_heap
from kvfence.server.listener import listening, server_tls
from kvfence.server.middleware import Drain
from kvfence.server.routes import add_open_routes, add_tenant_routes
from kvfence.settings import Settings
from kvfence.store.contract import Clock
from kvfence.store.opening import open_store
from kvfence.telemetry.chain import KEY_LABEL, public_key_of
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.telemetry.tasks import start_supervised
from kvfence.telemetry.worker_metrics import WorkerLink
from kvfence.upstream.block_freeing import EngineEraser
from kvfence.upstream.canary.sharing import SharedFindings
from kvfence.upstream.catalog import ModelCatalog
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.polls import PollBoard
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.public.reuse import ReuseCounter
from kvfence.upstream.replica import Services
from kvfence.upstream.transport import PooledTransport
from kvfence.upstream.weights import WeightsBoard

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry


class Gateway:
    """The FastAPI apps `public` and `admin`, and all that stands behind them. `stack` takes it down again."""

    def __init__(
        self, settings: Settings, transport: AsyncBaseTransport | None, clock: Clock, stack: AsyncExitStack
    ) -> None:
        self.log, self.drain, self.queues = open_log(), Drain(), UpstreamQueues()
        self.memory = MemoryBudget(settings.request_memory)
        builder = SnapshotBuilder(settings)
        self._keyring, self._roster = builder.keyring, builder.roster
        self.policy = LivePolicy(settings.policy, builder, self.log, narrow=_with_tenants_of)
        self._connect(settings, transport, clock, stack)
        self.registry = self._open_registry(settings.database_url, clock, stack) if settings.database_url else None
        self._build_public(settings, clock)
        self._build_admin(settings, clock)
        self._start(clock, stack)

    def _current(self) -> PolicySnapshot:
        return self.policy.current

    def _connect(
        self, settings: Settings, transport: AsyncBaseTransport | None, clock: Clock, stack: AsyncExitStack
    ) -> None:
        seeds = self._keyring.derive_each(KEY_LABEL)
        self.audit_keys = list(map(public_key_of, seeds))
        self._reporter = Reporter(
            self.log, settings.audit_log, lambda: self._current().policy.alerts.webhook_url, seeds
        )
        stack.callback(self._reporter.close)
        self._store = open_store(settings, self.log, clock)
        stack.push_async_callback(self._store.close)
        self._client = UpstreamClient(transport or PooledTransport())
        stack.push_async_callback(self._client.close)
        findings = SharedFindings(self._store, self._keyring.derive("canary findings"))
        weights = WeightsBoard(self._store, self._keyring.derive("model weights"))
        polls = PollBoard(self._store, self._keyring.derive("polls of pods"))
        self._reuse = ReuseCounter(self._client, self._reporter.release)
        self._pool = UpstreamPool(Services(self._client, findings, self._reporter, self._reuse, polls), weights)
        stack.callback(self._pool.stop)

    def _open_registry(self, url: str, clock: Clock, stack: AsyncExitStack) -> "Registry":
        from kvfence.registry.registry import Registry

        registry = Registry(url, self._roster, self._keyring, self.log, clock)
        stack.callback(lambda: self._reporter.usage_unsaved(registry.close()))
        registry.follower.on_restore = lambda found: self._reporter.database_restored(found.tenants, found.erases)
        registry.follower.start()
        self._reporter.count_usage = registry.ledger.add
        registry.ledger.catch_up = self._reporter.catch_up
        return registry

    def _build_public(self, settings: Settings, clock: Clock) -> None:
        store, pool, signer = self._store, self._pool, Signer(self._keyring, clock=clock)
        self._erase = Eraser(store, EngineEraser(self._client, pool), self._reporter.audit, self.registry, clock)
        self._usage, cache = UsageReports(self.registry), ResponseCache(store, clock)
        self.semantic = SemanticCache(cache, store, pool, clock, self.log)
        self.slice_tables = SliceTables(store, clock)
        self._departures = Departures(
            self._current, store, self._reporter, self.memory, self.queues, self.semantic, self.slice_tables, clock
        )
        intake, forwarder = (
            Intake(pool, self.slice_tables, store),
            Forwarder(pool, self.queues, signer, clock, self._current),
        )
        pipeline = Pipeline(intake, CacheSteps(store, cache), self.semantic, forwarder, clock)
        self.public = public_app(settings, pipeline, self.memory, store, self._current, self.drain, self._reporter)
        add_open_routes(self.public, signer, self._require_ready)
        add_tenant_routes(self.public, store, ModelCatalog(self._client, pool.models_of), self._erase, self._usage)

    def _require_ready(self) -> None:
        self.drain.require_open()
        self._current().directory.require_complete()
        self._pool.require_ready()

    def _build_admin(self, settings: Settings, clock: Clock) -> None:
        store, pool, reporter = self._store, self._pool, self._reporter
        self.metrics = reporter.metrics
        self._gauges = GaugeSampler(store, self.queues, pool, reporter, self.registry)
        self._plugins = PluginReports(self._current, pool, reporter, prefixes := PrefixReports(self._current, pool))
        forget = self._departures.forget
        self._reports = AdminReports(self._current, store, reporter.counts, self.queues, pool, self._plugins, forget)
        tenants = TenantAdmin(self.policy, self.registry, self._keyring, self._erase, reporter.audit, self._departures)
        reports, usage = self._reports, self._usage
        self._budgets = BudgetWatch(self._current, store, reporter, clock)
        health = Health(self.policy, store, self.registry, reporter.audit, pool, self._plugins, prefixes, self._budgets)
        sessions, guard = self._build_guard(settings)
        services = health, reports, prefixes, tenants, usage, ErasureReports(self.registry)
        self.console = Console(sessions, guard, self._current, *services)
        self._admin_api = partial(admin_api, self.policy, *services)

    def _build_guard(self, settings: Settings) -> tuple[Sessions, Guard]:
        def policy() -> Policy:
            return self._current().policy

        admin_key, sign_on = settings.admin_key.get_secret_value() if settings.admin_key else "", None
        if settings.oidc_issuer:
            from kvfence.admin.sign_on import SignOn

            sign_on = SignOn(settings, policy, self.log)
        boards = [board for board in (self.registry, self._store if settings.redis_url else None) if board]
        sessions = Sessions(self._keyring, boards, admin_key, settings.oidc_issuer or "", settings.oidc_client_id or "")
        return sessions, Guard(policy, admin_key, sessions, sign_on, self.registry)

    @cached_property
    def admin(self) -> FastAPI:
        """Its routes are slow to build, and a gateway without an admin port needs none."""
        return admin_app(MetricsRenderer(self.metrics, self._gauges), self._admin_api(), self.console, self._reporter)

    def _start(self, clock: Clock, stack: AsyncExitStack) -> None:
        loop, forget = asyncio.get_running_loop(), self._departures.forget
        self._retention = Retention(self._store, forget)
        self._from_files: dict[str, Tenant] = {}

        def on_reload(snapshot: PolicySnapshot) -> None:
            loop.call_soon_threadsafe(self._adopt, snapshot)
            self._reporter.policy_reload(snapshot.fingerprint)

        def on_rejection(rejection: Rejection) -> None:
            loop.call_soon_threadsafe(self._adopt_files)
            self._reporter.policy_rejected(self._current().fingerprint, rejection)

        if self.registry:
            self.registry.follower.on_change = lambda names: loop.call_soon_threadsafe(self._adopt_tenants, names)
        self._adopt(self._current())
        stack.push_async_callback(self._reports.publish)
        # The records that are held back must be let go before the counts and the ledger are saved.
        stack.push_async_callback(self._reuse.close)
        stack.callback(self.semantic.close)
        keeper = ErasureKeeper(self._store, self._roster.erasures, lambda: self._current().directory, clock, forget)
        planner = PrefixPlanner(self._current, self._pool)
        upkeep = self._store, self._retention, keeper, self.semantic, self.slice_tables, planner
        for work in (*upkeep, self._gauges, self._plugins, self._reports, self._budgets, self.console.sessions.notes):
            stack.callback(start_supervised(type(work).__name__, work.run, self.log).cancel)
        self.policy.on_replaced = self._reporter.access_changed
        self.policy.start(on_reload, on_rejection)
        stack.callback(self.policy.stop)

    def _adopt(self, snapshot: PolicySnapshot) -> None:
        self._pool.adopt(snapshot.router)
        snapshot.directory.preload()
        tenants = snapshot.directory.in_use()
        self._retention.apply(tenants)
        self.semantic.apply(tenants)
        if snapshot.semantic and snapshot.semantic.warning:
            self.log.warning("entailment_off", reason=snapshot.semantic.warning, fix=WARNING_FIX)
        for name in snapshot.directory.ignored():
            self.log.warning("tenant_ignored", tenant=name, cause="the database has another holder of the name")
        self._adopt_files()

    def _adopt_files(self) -> None:
        """Lets go of the files' tenants that have left, or whose names have other holders now."""
        formers, self._from_files = self._from_files, self._current().directory.from_files()
        for name, former in formers.items():
            if name not in self._from_files or self._from_files[name].subject != former.subject:
                self._retention.release(former)
        self._retention.apply(self._from_files.values())

    def _adopt_tenants(self, names: list[str]) -> None:
        """Applies changes of the database's tenants to what is stored. Requests have seen them already."""
        if not self._current().policy.tenants.keys().isdisjoint(names):
            self._adopt_files()
        self._budgets.look_again(names)
        for name in names:
            former, tenant = self._current().directory.refresh(name)
            if former and (tenant is None or tenant.subject != former.subject):
                self._reporter.metrics.forget(name)  # At once, so that the name's next holder counts from 0.
                self._retention.retire(former)
            if tenant and not tenant.lacks_plan:
                self._retention.apply([tenant])
            if any(one and one.cache_policy.engine_tokens for one in (former, tenant)):
                self._plugins.sample_again()


def _with_tenants_of(snapshot: PolicySnapshot, policy: Policy) -> PolicySnapshot:
    directory = snapshot.directory.with_tenants_of(policy)
    return replace(snapshot, policy=policy, fingerprint=policy.fingerprint, directory=directory)


@asynccontextmanager
async def gateway_app(
    settings: Settings, transport: AsyncBaseTransport | None = None, clock: Clock = time.time
) -> AsyncIterator[Gateway]:
    async with AsyncExitStack() as stack:
        yield Gateway(settings, transport, clock, stack)


async def serve(
    settings: Settings, sockets: Sequence[socket.socket], link: WorkerLink | None, stop: asyncio.Event
) -> None:
    """Runs one process's gateway until `stop` is set. The second socket, if there is one, is the admin port's."""
    connections = ConnectionTable()
    listen = partial(listening, tls=server_tls(settings), connections=connections)
    async with gateway_app(settings) as gateway, AsyncExitStack() as stack:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.policy.request_reload)
        if link:
            link.share(gateway.metrics)
        settle_heap()
        stack.callback(start_supervised("Heap", keep_trimming, gateway.log).cancel)
        urls = {"url": await stack.enter_async_context(listen(gateway.public, sockets[0]))}
        for listener in sockets[1:]:
            urls["admin_url"] = await stack.enter_async_context(listen(gateway.admin, listener))
        gateway.log.info("audit_keys", keys=gateway.audit_keys)
        gateway.log.info("listening", **urls, store="redis" if settings.redis_url else "memory", pid=os.getpid())
        await stop.wait()
        gateway.log.info("draining", grace_seconds=settings.grace_seconds)
        await gateway.drain.wait(settings.grace_seconds, connections)
