"""The public routes that are not inference: models, the tenant's own cache, and health."""

from typing import Any

from fastapi import FastAPI, Request

from kvfence.cache.erase import Erase, require_no_parameters
from kvfence.errors import RequestError
from kvfence.http.drain import Drain
from kvfence.http.framework import bare_app
from kvfence.http.openapi import describe_inference
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.overview import holdings_of
from kvfence.store.contract import Store
from kvfence.tenancy.assertions import Signer
from kvfence.upstream.catalog import ModelCatalog
from kvfence.upstream.routing import model_not_found


def public_routes(store: Store, catalog: ModelCatalog, erase: Erase, signer: Signer, drain: Drain) -> FastAPI:
    app = bare_app("kvfence")
    _add_health(app, drain)
    _add_models(app, catalog)
    _add_cache(app, store, erase)
    app.get("/.well-known/jwks.json", summary="The key that signs assertions of the tenant")(signer.jwks)
    describe_inference(app)
    return app


def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


def _for_whole_tenant(request: Request) -> Exchange:
    exchange = _exchange(request)
    if exchange.identity.is_end_user:
        raise _end_user_token()
    return exchange


def _end_user_token() -> RequestError:
    return RequestError(403, "end_user_token", "This route acts on all of the tenant's users. Use an API key.")


def _add_health(app: FastAPI, drain: Drain) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health", summary="As /healthz, for tools that expect vLLM's")
    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", summary="The process lives")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", summary="It has started, and is not shutting down")
    async def readiness() -> dict[str, str]:
        drain.require_open()
        return {"status": "ok"}


def _add_models(app: FastAPI, catalog: ModelCatalog) -> None:
    @app.get("/v1/models", summary="List the models that this tenant may use")
    async def list_models(request: Request) -> dict[str, Any]:
        exchange = _exchange(request)
        return {"object": "list", "data": await catalog.models_for(exchange.snapshot.router, exchange.tenant)}

    @app.get("/v1/models/{id:path}", summary="Describe one model")
    async def get_model(request: Request, id: str) -> dict[str, Any]:
        exchange = _exchange(request)
        exchange.tenant.require_model(id)
        for model in await catalog.models_for(exchange.snapshot.router, exchange.tenant):
            if model["id"] == id:
                return model
        raise model_not_found()


def _add_cache(app: FastAPI, store: Store, erase: Erase) -> None:
    @app.get("/v1/cache", summary="What this tenant has in the cache, and its quota")
    async def cache_figures(request: Request) -> dict[str, Any]:
        return await holdings_of(store, _for_whole_tenant(request).tenant)

    @app.delete("/v1/cache", summary="Erase this tenant's cached answers, and change its salt")
    async def erase_cache(request: Request) -> dict[str, Any]:
        exchange = _exchange(request)
        # Nothing in a token tells an end user's from the tenant's own.
        if exchange.identity.token is not None:
            raise _end_user_token()
        require_no_parameters(request.url.query, request.headers)
        return await erase(exchange.tenant, exchange.record.request_id)
