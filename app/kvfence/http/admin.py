"""The admin port: metrics for anyone who can reach it, and the rest for the admin key alone."""

import asyncio
import hmac
import time

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from kvfence.cache.erase import Erase, require_no_parameters
from kvfence.errors import RequestError
from kvfence.http.framework import bare_app
from kvfence.pipeline.overview import Overview
from kvfence.pipeline.snapshot import Snapshot
from kvfence.pipeline.vitals import Vitals
from kvfence.policy.live import LivePolicy
from kvfence.protocol.reading import Json
from kvfence.telemetry.metrics import Metrics
from kvfence.tenancy.directory import credential_in
from kvfence.tenancy.identity import unauthenticated
from kvfence.tenancy.tenant import Tenant

# It owns the connections that have shown the admin key, and no tenant can have this name.
_OPERATOR = ""
_REST_PER_RENDERING = 4
_MAX_REST_SECONDS = 1


class _MetricsRenderer:
    """Scrapes need no key, so all that wait share one rendering, and renderings leave the CPU mostly to others."""

    def __init__(self, metrics: Metrics, vitals: Vitals) -> None:
        self._metrics = metrics
        self._vitals = vitals
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[bytes] | None = None
        self._rested_at = 0.0

    async def render(self) -> bytes:
        self._next = self._next or asyncio.create_task(self._render_next())
        return await asyncio.shield(self._next)

    async def _render_next(self) -> bytes:
        async with self._lock:
            await asyncio.sleep(self._rested_at - time.monotonic())
            # A scrape that comes from here on waits for the next rendering, so none gets figures older than itself.
            self._next, started = None, time.monotonic()
            self._vitals.sample()
            text = await asyncio.to_thread(self._metrics.render)
            took = time.monotonic() - started
            self._rested_at = time.monotonic() + min(_REST_PER_RENDERING * took, _MAX_REST_SECONDS)
            return text


def admin_app(metrics: Metrics, vitals: Vitals, api: APIRouter, admin_key: str | None) -> FastAPI:
    app, renderer = bare_app("kvfence admin"), _MetricsRenderer(metrics, vitals)

    @app.get("/metrics", summary="Prometheus metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(await renderer.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def require_key(request: Request) -> None:
        if admin_key is None:
            raise RequestError(404, "not_found", "The admin API is off. Set KVFENCE_ADMIN_KEY on the gateway.")
        if not hmac.compare_digest((credential_in(request.headers) or "").encode(), admin_key.encode()):
            raise unauthenticated("This route needs the gateway's KVFENCE_ADMIN_KEY, as 'Authorization: Bearer KEY'.")
        if line := request.scope.get("line"):
            line.authenticate(_OPERATOR)

    app.include_router(api, dependencies=[Depends(require_key)])
    return app


def admin_api(overview: Overview, policy: LivePolicy[Snapshot], erase: Erase) -> APIRouter:
    api = APIRouter()

    def tenant_named(name: str) -> Tenant:
        return policy.current.directory.tenant_named(name)

    @api.get("/policy", summary="The policy in force in this process, and why its files were rejected, if they were")
    async def policy_state() -> Json:
        rejection = policy.rejection
        state = {"fingerprint": policy.current.fingerprint, "stale": rejection is not None}
        return {"policy": state | (rejection._asdict() if rejection else {})}

    @api.get("/tenants", summary="Every tenant's figures, summed over replicas")
    async def tenants() -> Json:
        return {"tenants": await overview.tenants()}

    @api.delete("/tenants/{id:path}/cache", summary="Erase a tenant, even one that has left the policy")
    async def erase_tenant(request: Request, id: str) -> Json:
        require_no_parameters(request.url.query, request.headers)
        tenant = tenant_named(id)
        return {**await erase(tenant, "admin"), "in_policy": tenant.in_policy}

    @api.get("/tenants/{id:path}", summary="One tenant's figures")
    async def one_tenant(id: str) -> Json:
        tenant = tenant_named(id)
        if not tenant.in_policy:
            raise RequestError(404, "tenant_not_found", "The policy has no such tenant. GET /tenants lists them.")
        return await overview.tenant(tenant)

    @api.get("/upstreams", summary="Each upstream's health, queue and verdicts, as this process sees them")
    async def upstreams() -> Json:
        return {"upstreams": overview.upstreams()}

    return api
