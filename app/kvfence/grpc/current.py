"""The tenant of the call that is being served, and the client interceptors that pass it on to the next hop."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import grpc

from kvfence.auth.assertions import Signer
from kvfence.auth.identity import Identity

# A threaded service has no cache store, and so no generation. Its salts rotate only with the TTL.
_GENERATION = b"grpc"


class CurrentTenant:
    def __init__(self, identity: Identity, request_id: str, signer: Signer) -> None:
        self.id = identity.tenant.id
        self.user = identity.user
        self.request_id = request_id
        """The id that the request got at the first service that it reached."""
        self.cache_policy = identity.tenant.cache_policy
        self.sanitize_policy = identity.tenant.sanitize_policy
        self._identity = identity
        self._signer = signer

    @property
    def cache_salt(self) -> str:
        return salt_of(self._identity)

    def cache_key(self, model: str, prompt: str | bytes) -> str:
        """Returns a key for the service's own cache, which no caller outside this tenant's scope shares."""
        material = prompt if isinstance(prompt, bytes) else prompt.encode()
        return self._identity.scope().entry_id(b"service key", model.encode(), material)

    def metadata_for(self, audience: str) -> tuple[tuple[str, str], ...]:
        """Passes the identity on, as gRPC metadata or HTTP headers. Only the first hop signs."""
        token = self._identity.token
        assertion = (token and token.assertion) or self._signer.sign(self._identity, audience, self.request_id)
        return ("authorization", f"Bearer {assertion}"), ("x-request-id", self.request_id)


def salt_of(identity: Identity, client_salt: str = "") -> str:
    scope = identity.scope((), (client_salt,))
    return scope.engine_salt(_GENERATION, time.time(), scope.salt_erased_at)


CURRENT: ContextVar[CurrentTenant] = ContextVar("kvfence_tenant")


def current_tenant() -> CurrentTenant:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("current_tenant() was called outside a call that a tenant interceptor admitted.") from None


def _metadata(details: Any, audience: str) -> list[tuple[str, Any]]:
    """Returns the call's metadata with the tenant's identity in place of any credential copied from the caller."""
    ours = dict(current_tenant().metadata_for(audience))
    theirs = [(key, value) for key, value in details.metadata or () if key not in (*ours, "x-api-key", "api-key")]
    return [*theirs, *ours.items()]


class TenantClientInterceptor(
    grpc.UnaryUnaryClientInterceptor,  # type: ignore[misc]
    grpc.UnaryStreamClientInterceptor,  # type: ignore[misc]
    grpc.StreamUnaryClientInterceptor,  # type: ignore[misc]
    grpc.StreamStreamClientInterceptor,  # type: ignore[misc]
):
    """The interceptor to pass to `grpc.intercept_channel`."""

    def __init__(self, audience: str) -> None:
        self._audience = audience

    def _intercept(self, continuation: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        return continuation(details._replace(metadata=_metadata(details, self._audience)), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_unary = intercept_stream_stream = _intercept


class _AsyncInterceptor:
    def __init__(self, audience: str) -> None:
        self._audience = audience

    async def _intercept(self, continuation: Callable[[Any, Any], Any], details: Any, request: Any) -> Any:
        metadata = grpc.aio.Metadata(*_metadata(details, self._audience))
        return await continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_unary = intercept_stream_stream = _intercept


def async_client_interceptors(audience: str) -> list[Any]:
    """Returns the `interceptors` for a `grpc.aio` channel, which needs one object for each kind of call."""
    shapes = (
        grpc.aio.UnaryUnaryClientInterceptor,
        grpc.aio.UnaryStreamClientInterceptor,
        grpc.aio.StreamUnaryClientInterceptor,
        grpc.aio.StreamStreamClientInterceptor,
    )
    return [type("Tenant" + shape.__name__, (_AsyncInterceptor, shape), {})(audience) for shape in shapes]
