"""The door onto the pipeline."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvfence.errors import RequestError
from kvfence.http.body import AsgiBody
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.steps import Pipeline
from kvfence.protocol.apis import APIS


class InferenceRoutes:
    """Stands in front of the framework, whose validation and dependency injection these routes have no use for."""

    def __init__(self, other_routes: ASGIApp, pipeline: Pipeline, max_body_bytes: int) -> None:
        self._other_routes = other_routes
        self._pipeline = pipeline
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = APIS.get(scope["path"])
        if api is None:
            return await self._other_routes(scope, receive, send)
        if scope["method"] != "POST":
            raise RequestError(405, "method_not_allowed", "This route takes POST.", headers={"allow": "POST"})
        exchange: Exchange = scope["exchange"]
        body = AsgiBody(receive, exchange, self._max_body_bytes)
        with scope["line"]:
            await self._pipeline.serve(exchange, api, body)
