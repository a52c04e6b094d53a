"""Plain ASGI middleware that authenticates each request before its body is read, and audits it whatever happens."""

import asyncio
import time
from collections.abc import Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from kvfence.errors import RequestError
from kvfence.http.drain import Drain, shutting_down
from kvfence.http.line import ClientLeftError
from kvfence.http.proxies import client_address
from kvfence.http.responder import AsgiResponder
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.snapshot import Snapshot
from kvfence.protocol.apis import APIS
from kvfence.settings import Networks
from kvfence.telemetry.audit import CLIENT_LEFT, MAX_CLIENT_ID_CHARS, AuditRecord
from kvfence.telemetry.logs import describe_crash
from kvfence.telemetry.reporter import Reporter
from kvfence.tenancy.directory import credential_in

OPEN_ROUTES = frozenset({"/health", "/healthz", "/readyz", "/openapi.json", "/.well-known/jwks.json"})
_TENANT_ROUTES = frozenset({*APIS, "/v1/models", "/v1/cache"})


class TenantMiddleware:
    """Routes find their `Exchange` in the ASGI scope. Only this puts one there, so none can run without a tenant."""

    def __init__(
        self, app: ASGIApp, current: Callable[[], Snapshot], drain: Drain, reporter: Reporter, proxies: Networks
    ) -> None:
        self._proxies = proxies
        self._drain = drain
        self._app = app
        self._current = current
        self._reporter = reporter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_ROUTES:
            return await self._app(scope, receive, send)
        headers, peer = _headers_of(scope), (scope.get("client") or [None])[0]
        if self._proxies:
            peer = client_address(peer, headers.get("x-forwarded-for", ""), self._proxies)
        record = AuditRecord(route=_route_of(scope["path"]), client_address=peer)
        responder = AsgiResponder(send, record, scope["line"] if scope["method"] != "HEAD" else None)
        api = APIS.get(scope["path"])
        try:
            with self._drain:
                scope["exchange"] = await self._admit(headers, record, responder)
                scope["line"].authenticate(record.tenant)
                await self._app(scope, receive, responder.send)
        except ClientLeftError:
            record.status = CLIENT_LEFT
        except RequestError as error:
            await responder.send_error(error, api)
        except asyncio.CancelledError:
            await responder.send_error(shutting_down(), api)
        except Exception as error:
            self._reporter.log.error("request_crashed", request_id=record.request_id, **describe_crash(error))
            message = "The gateway failed. Give the operator this reply's X-Request-Id."
            await responder.send_error(RequestError(500, "internal_error", message), api)
        finally:
            # It leads back to the scope, and a cycle would keep the request in memory until the next collection.
            scope.pop("exchange", None)
            responder.close()
            self._reporter.request(record)

    async def _admit(self, headers: Mapping[str, str], record: AuditRecord, responder: AsgiResponder) -> Exchange:
        snapshot = self._current()
        record.policy = snapshot.fingerprint
        record.client_request_id = headers.get("x-request-id", "")[:MAX_CLIENT_ID_CHARS] or None
        record.measures.traceparent = headers.get("traceparent", "")
        if record.route is None:
            raise RequestError(404, "not_found", "There is no such route. GET /openapi.json lists them, under /v1.")
        identity = await snapshot.directory.identify(credential_in(headers))
        record.tenant, record.key_id = identity.tenant.id, identity.key_id
        identity.require_active(time.time())
        return Exchange(snapshot, identity, headers, record, responder)


def _route_of(path: str) -> str | None:
    """The route's template. A path is the client's text, and stays out of the log."""
    if path in _TENANT_ROUTES:
        return path
    return "/v1/models/{id}" if path.startswith("/v1/models/") else None


def _headers_of(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
