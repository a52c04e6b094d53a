"""A FastAPI app that answers errors in OpenAI's shape, and reports to nobody."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from kvfence.errors import RequestError
from kvfence.protocol.api import openai_error


def bare_app(title: str) -> FastAPI:
    return FastAPI(
        title=title,
        version=version("kvfence"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # Its own traces and logs would hold paths and exception texts, which are the client's.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={RequestError: _refuse, HTTPException: _refuse_route},
    )


async def _refuse(request: Request, error: RequestError) -> JSONResponse:
    if exchange := request.scope.get("exchange"):
        exchange.record.error = error.code
    return JSONResponse(openai_error(error), error.status, error.headers)


async def _refuse_route(request: Request, error: HTTPException) -> JSONResponse:
    if error.status_code != 405:
        return await _refuse(request, RequestError(404, "not_found", "There is no such route. See /openapi.json."))
    routes = [route for route in request.app.routes if isinstance(route, Route)]
    allowed = {
        method for route in routes if route.path_regex.match(request.scope["path"]) for method in route.methods or ()
    }
    allow = ", ".join(sorted(allowed))
    return await _refuse(
        request, RequestError(405, "method_not_allowed", f"This route takes {allow}.", headers={"allow": allow})
    )
