"""The public routes that are not inference: models, the tenant's own cache and usage, and health."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from kvfence.admin.inputs import documented, query_of
from kvfence.admin.reports import cache_figures_of
from kvfence.admin.usage import OwnUsageQuery, UsageReports
from kvfence.auth.assertions import Signer
from kvfence.cache.erasing import EraseQuery, Eraser
from kvfence.server.middleware import context_of
from kvfence.store.contract import Store
from kvfence.upstream.catalog import ModelCatalog
from kvfence.upstream.routing import model_not_found


def add_open_routes(app: FastAPI, signer: Signer, require_ready: Callable[[], None]) -> None:
    _add_health(app, require_ready)
    app.get("/.well-known/jwks.json", summary="The keys that sign assertions of the tenant")(signer.jwks)


def add_tenant_routes(app: FastAPI, store: Store, catalog: ModelCatalog, erase: Eraser, usage: UsageReports) -> None:
    _add_models(app, catalog)
    _add_cache(app, store, erase)

    @app.get("/v1/usage", summary="This tenant's rows of the usage ledger", openapi_extra=documented(OwnUsageQuery))
    async def own_usage(request: Request) -> Response:
        context, query = context_of(request.scope), query_of(request, OwnUsageQuery)
        context.identity.require_unambiguous(context.snapshot.policy.jwt)
        return await usage.for_caller(context.identity, query)


def _add_health(app: FastAPI, require_ready: Callable[[], None]) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="As /healthz, for tools that expect vLLM's")
    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", summary="The process lives")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", summary="It can answer promptly, and is not shutting down")
    async def readiness() -> dict[str, str]:
        require_ready()
        return {"status": "ok"}


def _add_models(app: FastAPI, catalog: ModelCatalog) -> None:
    @app.get("/v1/models", summary="List the models that this tenant may use")
    async def list_models(request: Request) -> dict[str, Any]:
        context = context_of(request.scope)
        models = await catalog.models_for(context.snapshot.router, context.tenant)
        return {"object": "list", "data": [model for model in models if context.identity.key_allows(model["id"])]}

    @app.get("/v1/models/{id:path}", summary="Describe one model")
    async def get_model(request: Request, id: str) -> dict[str, Any]:
        context = context_of(request.scope)
        context.tenant.require_model(id)
        context.identity.require_key_allows(id)
        for model in await catalog.models_for(context.snapshot.router, context.tenant):
            if model["id"] == id:
                return model
        raise model_not_found()


def _add_cache(app: FastAPI, store: Store, erase: Eraser) -> None:
    @app.get("/v1/cache", summary="What this tenant has in the cache, and its quota")
    async def cache_figures(request: Request) -> dict[str, Any]:
        (identity := context_of(request.scope).identity).require_owner()
        return await cache_figures_of(store, identity.tenant)

    @app.delete("/v1/cache", summary="Erase this tenant, a user or a request", openapi_extra=documented(EraseQuery))
    async def erase_cache(request: Request) -> dict[str, Any]:
        context, query = context_of(request.scope), query_of(request, EraseQuery)
        identity = context.identity
        if not (query.user and identity.is_person(query.user)):
            identity.require_owner("A member may erase only its own user, with ?user=NAME.")
        identity.require_unambiguous(context.snapshot.policy.jwt)
        receipt = await erase(context.tenant, context.request_id, query, by_member=not identity.is_owner)
        # The replicas' addresses are the operator's to know.
        return {name: value for name, value in receipt.items() if name != "engines"}
