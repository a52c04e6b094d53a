"""The public port is an ordinary FastAPI app."""

import httpx
from fastapi import FastAPI

from kvfence.apis.registry import APIS
from kvfence.server.middleware import TenantMiddleware
from tests.support.gateway import CHAT, HIT, MISS, chat, key_of


async def test_inference_is_among_its_routes_and_authentication_among_its_middleware(gateway):
    app = gateway.app.public
    assert isinstance(app, FastAPI)
    assert {route.path for route in app.routes} >= APIS.keys()
    assert TenantMiddleware in [middleware.cls for middleware in app.user_middleware]


async def test_it_runs_with_no_server(gateway):
    transport, headers = httpx.ASGITransport(gateway.app.public), {"x-api-key": key_of("a")}
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
        replies = [await client.post(CHAT, json=chat(stream=streamed), headers=headers) for streamed in (True, False)]
        assert [reply.headers["cache-status"] for reply in replies] == [MISS, HIT]
        assert (await client.get("/v1/cache", headers=headers)).json()["entries"] == 1
        assert (await client.post(CHAT, json=chat())).status_code == 401


async def test_the_api_document_is_made_once(gateway, monkeypatch):
    first = await gateway.http.get("/openapi.json")
    monkeypatch.delattr(FastAPI, "openapi")
    assert (await gateway.http.get("/openapi.json")).content == first.content
