"""A router before simulated pods, which knows only the routes that serve tenants."""

import zlib
from itertools import count

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.support.upstream import Received, completion


class FakeRouter:
    """It keeps a session on one pod, and otherwise takes the pods in turn. It passes over one that is down.

    `drops_salt` may be one pod's URL.
    """

    def __init__(self, http, pods=()):
        self.pods, self.drops_salt, self.received = list(pods), False, []
        self._http, self._turns = http, count()

    async def __call__(self, scope, receive, send):
        await (await self._reply(Request(scope, receive)))(scope, receive, send)

    async def _reply(self, request):
        if request.url.path == "/v1/models":
            return JSONResponse({"data": [{"id": "simulated", "owned_by": "the router"}]})
        if request.method != "POST" or "kvfence" in request.url.path or not request.url.path.startswith("/v1/"):
            return Response(status_code=404)
        body = await request.json()
        self.received.append(Received(request.url.path, dict(request.headers), await request.body()))
        session = request.headers.get("x-session-id")
        first = (zlib.crc32(session.encode()) if session else next(self._turns)) % len(self.pods)
        for pod in self.pods[first:] + self.pods[:first]:
            if self.drops_salt in (True, pod):
                body.pop("cache_salt", None)
            try:
                reply = await self._http.post(pod + request.url.path, json=body)
            except httpx.TransportError:
                continue
            return Response(reply.content, reply.status_code, media_type=reply.headers["content-type"])
        return Response(status_code=503)


def taking_any_salt(upstream):
    """Makes the engine serve a salt that vLLM would refuse."""

    def reply(received):
        is_malformed = len(received.body.get("cache_salt", "")) > 128
        return completion() if is_malformed else upstream.engine

    for route in ("chat/completions", "completions", "responses", "messages"):
        upstream.pages[f"/v1/{route}"] = lambda received: reply(received)
