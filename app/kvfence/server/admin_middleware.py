"""Audits each call of the admin API, and answers its errors."""

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfence.admin.console.routes import Console
from kvfence.admin.guard import OPERATOR, is_console
from kvfence.apis.base import openai_error
from kvfence.errors import RequestError
from kvfence.telemetry.audit import CLIENT_LEFT
from kvfence.telemetry.logs import describe_crash
from kvfence.telemetry.reporter import Reporter

_UNAUDITED = ("/metrics", "/openapi.json", "/console/console.css")


class AdminMiddleware:
    def __init__(self, app: ASGIApp, reporter: Reporter, console: Console) -> None:
        self._app = app
        self._console = console
        self._reporter = reporter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, error = CLIENT_LEFT, None

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"cache-control", b"no-store")]
            await send(message)

        try:
            error = await self._error_of(scope, receive, sending)
            # A reply that has begun is left unfinished, which closes the connection.
            if error and status == CLIENT_LEFT:
                await self._reply_to(scope, error)(scope, receive, sending)
        finally:
            if scope["path"] not in _UNAUDITED:
                self._audit(scope, status, error)

    def _reply_to(self, scope: Scope, error: RequestError) -> Response:
        if is_console(scope) and OPERATOR in scope:
            return self._console.error_page(Request(scope), error)
        return JSONResponse(openai_error(error), error.status, error.headers)

    async def _error_of(self, scope: Scope, receive: Receive, send: Send) -> RequestError | None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            return None
        except RequestError as error:
            return error
        except Exception as error:
            self._reporter.log.error("admin_request_crashed", **describe_crash(error))
            return RequestError(500, "internal_error", "The gateway failed. Its log has the cause.")
        return None

    def _audit(self, scope: Scope, status: int, error: RequestError | None) -> None:
        """The route is its template. A path is the caller's text, and may hold a key that was pasted by mistake."""
        operator, tenant = scope.get(OPERATOR), scope.get("path_params", {}).get("id") if status < 400 else None
        self._reporter.audit.event(
            "admin",
            method=scope["method"],
            route=getattr(scope.get("route"), "path_format", None),
            tenant=tenant,
            status=status,
            error=error and error.code,
            client_address=(scope.get("client") or [None])[0],
            **(operator.in_audit(tenant) if operator else {"by": None}),
        )
