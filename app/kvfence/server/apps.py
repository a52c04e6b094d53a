"""The two FastAPI apps: the public port's and the admin port's."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any, NoReturn

import orjson
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match, Route

from kvfence.admin.console.routes import Console
from kvfence.admin.gauges import MetricsRenderer
from kvfence.apis.base import Api
from kvfence.apis.content import Json
from kvfence.apis.registry import APIS
from kvfence.errors import RequestError
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.pipeline.steps import Pipeline
from kvfence.resources.memory import MemoryBudget
from kvfence.server.admin_middleware import AdminMiddleware
from kvfence.server.connection import connection_of
from kvfence.server.inference import AdmissionMiddleware, InferenceEndpoint
from kvfence.server.middleware import OPEN_ROUTES, Drain, TenantMiddleware
from kvfence.settings import Settings
from kvfence.store.contract import Store
from kvfence.telemetry.reporter import Reporter

# This name owns the connections that have shown an operator's credential, and no tenant can have it.
_OPERATOR = ""
_METHODS = ("GET", "POST", "DELETE")
_ALL_METHODS = ("DELETE", "GET", "HEAD", "PATCH", "POST", "PUT")
_EXPOSED = (
    *("age", "cache-status", "retry-after", "x-request-id", "x-should-retry", "x-kvfence-dropped"),
    "x-kvfence-findings",
    *(f"x-ratelimit-{figure}-{kind}" for figure in ("limit", "remaining", "reset") for kind in ("requests", "tokens")),
)


def public_app(
    settings: Settings,
    pipeline: Pipeline,
    budget: MemoryBudget,
    store: Store,
    current: Callable[[], PolicySnapshot],
    drain: Drain,
    reporter: Reporter,
) -> FastAPI:
    # A key travels in a header, so cookies are not allowed.
    cors = Middleware(CORSMiddleware, settings.cors_origins, _METHODS, ["*"], expose_headers=_EXPOSED)
    middleware = [
        *([cors] if settings.cors_origins else []),
        Middleware(TenantMiddleware, current, drain, reporter, settings.trusted_proxies),
        Middleware(AdmissionMiddleware, budget, store, settings.max_body_bytes),
    ]
    routes = [Route(route, InferenceEndpoint(api, pipeline), methods=["POST"]) for route, api in APIS.items()]
    return _new_app("kvfence", middleware, routes, _with_inference)


def admin_app(metrics: MetricsRenderer, api: APIRouter, console: Console, reporter: Reporter) -> FastAPI:
    """The guard stands before every route of the app, so one that is added later is closed until it has a rule."""

    async def admit(request: Request) -> None:
        operator = await console.guard.admit(request)
        if operator and operator.entries and (connection := connection_of(request.scope)):
            connection.authenticate(_OPERATOR)

    middleware = [Middleware(AdminMiddleware, reporter, console)]
    app = _new_app("kvfence admin", middleware, [], _with_admin_key, [Depends(admit)])

    @app.get("/metrics", summary="Prometheus metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("/console", 303)

    app.include_router(api)
    app.include_router(console.router())
    return app


def _new_app(
    title: str,
    middleware: list[Middleware],
    routes: Sequence[Route],
    complete: Callable[[Json], Json],
    guards: Sequence[Any] = (),
) -> FastAPI:
    app = FastAPI(
        title=title,
        version=version("kvfence"),
        middleware=middleware,
        dependencies=guards,
        exception_handlers={HTTPException: _no_route},
        openapi_url=None,
        redirect_slashes=False,
        # FastAPI's own traces and logs would hold paths and exception texts, which are the client's.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.router.routes += routes
    # The document needs no key and is slow to make, so it is rendered once.
    rendered = cache(lambda: orjson.dumps(complete(app.openapi())))

    @app.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    async def document() -> Response:
        return Response(rendered(), media_type="application/json")

    return app


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    """Raises the router's refusals again as kvfence's own, for the middleware to audit and answer."""
    if error.status_code != 405:
        raise RequestError(404, "not_found", "There is no such route. See /openapi.json.") from None
    allow = ", ".join(method for method in _ALL_METHODS if _takes(request, method))
    raise RequestError(405, "method_not_allowed", f"This route takes {allow}.", headers={"allow": allow}) from None


def _takes(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)


def _with_inference(spec: Json) -> Json:
    """Adds the inference routes to the OpenAPI document, from the descriptions that check their requests."""
    spec["paths"].update({route: {"post": _operation(api)} for route, api in APIS.items()})
    return _with_security(spec, OPEN_ROUTES)


def _with_admin_key(spec: Json) -> Json:
    return _with_security(spec, {"/metrics"})


def _with_security(spec: Json, open_routes: Container[str]) -> Json:
    spec.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for route, methods in spec["paths"].items():
        for operation in methods.values():
            operation["responses"]["default"] = {"description": "An error, whose message names the cause"}
            operation["responses"].pop("422", None)  # FastAPI lists it, but kvfence's own checks answer 400.
            if route not in open_routes:
                operation["security"] = [{"key": []}]
    return spec


def _operation(api: Api) -> Json:
    media_types = ["application/json", "text/event-stream"] if api.generates else ["application/json"]
    return {
        "summary": api.summary,
        "requestBody": {"required": True, "content": {"application/json": {"schema": api.body.schema()}}},
        "responses": {"200": {"description": "The answer", "content": {name: {} for name in media_types}}},
    }
