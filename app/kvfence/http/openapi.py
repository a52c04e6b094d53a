"""Completes the OpenAPI document with the inference routes, from the descriptions that check their requests."""

from fastapi import FastAPI

from kvfence.http.middleware import OPEN_ROUTES
from kvfence.protocol.api import Api
from kvfence.protocol.apis import APIS
from kvfence.protocol.reading import Json


def describe_inference(app: FastAPI) -> None:
    generate = app.openapi

    def document() -> Json:
        spec = generate()
        spec["paths"].update({route: {"post": _operation(api)} for route, api in APIS.items()})
        spec.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for route, methods in spec["paths"].items():
            for operation in methods.values():
                operation["responses"]["default"] = {"description": "An error, whose message names the cause"}
                if route not in OPEN_ROUTES:
                    operation["security"] = [{"key": []}]
        return spec

    app.openapi = document  # type: ignore[method-assign]


def _operation(api: Api) -> Json:
    media_types = ["application/json", "text/event-stream"] if api.generates else ["application/json"]
    return {
        "summary": api.summary,
        "requestBody": {"required": True, "content": {"application/json": {"schema": api.body.schema()}}},
        "responses": {"200": {"description": "The answer", "content": {name: {} for name in media_types}}},
    }
