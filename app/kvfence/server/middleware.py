"""Plain ASGI middleware that authenticates each request before its body is read, and audits it whatever happens."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfence.apis.base import openai_error
from kvfence.apis.registry import APIS
from kvfence.auth.directory import credential_in
from kvfence.auth.identity import Identity
from kvfence.errors import RequestError
from kvfence.pipeline.context import RequestContext
from kvfence.pipeline.results import StepResults, add_caller
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.server.connection import ClientLeftError, connection_of
from kvfence.server.connection_table import ConnectionTable
from kvfence.server.responder import AsgiResponder
from kvfence.settings import Networks
from kvfence.telemetry.audit import CLIENT_LEFT, MAX_CLIENT_ID_CHARS, AuditRecord, Measurements
from kvfence.telemetry.logs import describe_crash
from kvfence.telemetry.reporter import Reporter

OPEN_ROUTES = frozenset({"/health", "/healthz", "/readyz", "/openapi.json", "/.well-known/jwks.json"})
_CONTEXT = "kvfence.context"
_TENANT_ROUTES = frozenset({*APIS, "/v1/models", "/v1/cache", "/v1/usage"})
MAX_HOPS = 32


def shutting_down() -> RequestError:
    headers = {"retry-after": "1", "connection": "close"}
    return RequestError(503, "shutting_down", "The gateway is shutting down. Send the request again.", headers=headers)


class Drain:
    """Each request holds this context manager, so that a shutdown can wait for them and turn new ones away."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._draining = False
        self._drained = asyncio.Event()

    def require_open(self) -> None:
        if self._draining:
            raise shutting_down()

    def __enter__(self) -> None:
        self.require_open()
        self._in_flight += 1

    def __exit__(self, *error: object) -> None:
        self._in_flight -= 1
        if self._draining and not self._in_flight:
            self._drained.set()

    async def wait(self, seconds: float, connections: ConnectionTable) -> None:
        self._draining = True
        # A client with a pool of connections to this gateway would spend each of its retries on another of them.
        connections.end_keep_alive()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._in_flight:
                    await self._drained.wait()
                await connections.until_sent()


class TenantMiddleware:
    """Only this gives a request its `RequestContext`, so no route that needs one can run without a tenant."""

    def __init__(
        self, app: ASGIApp, current: Callable[[], PolicySnapshot], drain: Drain, reporter: Reporter, proxies: Networks
    ) -> None:
        self._app = app
        self._current = current
        self._drain = drain
        self._reporter = reporter
        self._proxies = proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_ROUTES:
            return await self._serve_open(scope, receive, send)
        headers, connection, api = _headers_of(scope), connection_of(scope), APIS.get(scope["path"])
        snapshot, results = self._current(), StepResults()
        record = self._new_record(scope, headers, snapshot)
        responder = AsgiResponder(send, record.request_id, results, connection if scope["method"] != "HEAD" else None)
        try:
            with self._drain:
                identity = await _authenticate(snapshot, headers, record)
                if connection:
                    connection.authenticate(identity.tenant.id)
                client = connection or nullcontext()
                scope[_CONTEXT] = RequestContext(
                    snapshot, identity, headers, record.request_id, results, responder, client
                )
                await self._app(scope, receive, responder.send)
        except ClientLeftError:
            responder.status = CLIENT_LEFT
        except RequestError as error:
            await responder.send_error(error, api)
        except asyncio.CancelledError:
            await responder.send_error(shutting_down(), api)
        except Exception as error:
            self._reporter.log.error("request_crashed", request_id=record.request_id, **describe_crash(error))
            message = "The gateway failed. Give the operator this reply's X-Request-Id."
            await responder.send_error(RequestError(500, "internal_error", message), api)
        finally:
            # The context leads back to the scope, and a cycle would keep the request until the next collection.
            scope.pop(_CONTEXT, None)
            responder.close()
            record.status, record.error = responder.status, responder.error_code
            results.add_to(record)
            self._reporter.request(record)

    async def _serve_open(self, scope: Scope, receive: Receive, send: Send) -> None:
        """These routes have no tenant, and so no audit record."""
        try:
            await self._app(scope, receive, send)
        except RequestError as error:
            await JSONResponse(openai_error(error), error.status, error.headers)(scope, receive, send)

    def _new_record(self, scope: Scope, headers: Mapping[str, str], snapshot: PolicySnapshot) -> AuditRecord:
        peer = (scope.get("client") or [None])[0]
        if self._proxies:
            peer = client_address(peer, headers.get("x-forwarded-for", ""), self._proxies)
        return AuditRecord(
            client_request_id=headers.get("x-request-id", "")[:MAX_CLIENT_ID_CHARS] or None,
            client_address=peer,
            route=_route_of(scope["path"]),
            policy=snapshot.fingerprint,
            measurements=Measurements(traceparent=headers.get("traceparent", "")),
        )


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope[_CONTEXT]
    return context


async def _authenticate(snapshot: PolicySnapshot, headers: Mapping[str, str], record: AuditRecord) -> Identity:
    if record.route is None:
        raise RequestError(404, "not_found", "There is no such route. GET /openapi.json lists them, under /v1.")
    identity = await snapshot.directory.identify(credential_in(headers))
    add_caller(record, identity)
    identity.require_active(time.time())
    return identity


def _route_of(path: str) -> str | None:
    """Returns the route's template. A path is the client's text, and stays out of the log."""
    if path in _TENANT_ROUTES:
        return path
    return "/v1/models/{id}" if path.startswith("/v1/models/") else None


def _headers_of(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def client_address(peer: str | None, forwarded_for: str, trusted: Networks) -> str | None:
    """Each proxy appends its own peer, so the list is believed from the right, up to the first stranger."""
    address = _parsed(peer or "")
    for hop in reversed(forwarded_for.rsplit(",", MAX_HOPS)[-MAX_HOPS:]):
        if not (address and any(address in network for network in trusted) and (earlier := _parsed(hop.strip()))):
            break
        address, peer = earlier, str(earlier)
    return peer


def _parsed(text: str) -> IPv4Address | IPv6Address | None:
    """Some load balancers add the port. A zone is left out, since it can hold any text."""
    host = text[1:].partition("]")[0] if text.startswith("[") else text
    try:
        address = ip_address((host.partition(":")[0] if host.count(":") == 1 else host).partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
