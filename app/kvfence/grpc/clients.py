"""Client interceptors that pass the current tenant on to the next service."""

from collections.abc import Callable
from typing import Any

import grpc

from kvfence.grpc.current import current_tenant


def _metadata(details: Any, audience: str) -> list[tuple[str, Any]]:
    """Any credential that the service copied from its own caller is left out."""
    ours = dict(current_tenant().metadata_for(audience))
    theirs = [(key, value) for key, value in details.metadata or () if key not in (*ours, "x-api-key", "api-key")]
    return [*theirs, *ours.items()]


class TenantClientInterceptor(
    grpc.UnaryUnaryClientInterceptor,  # type: ignore[misc]
    grpc.UnaryStreamClientInterceptor,  # type: ignore[misc]
    grpc.StreamUnaryClientInterceptor,  # type: ignore[misc]
    grpc.StreamStreamClientInterceptor,  # type: ignore[misc]
):
    """For `grpc.intercept_channel`."""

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
    """For the `interceptors` of a `grpc.aio` channel, which wants one object for each shape of call."""
    shapes = (
        grpc.aio.UnaryUnaryClientInterceptor,
        grpc.aio.UnaryStreamClientInterceptor,
        grpc.aio.StreamUnaryClientInterceptor,
        grpc.aio.StreamStreamClientInterceptor,
    )
    return [type("Tenant" + shape.__name__, (_AsyncInterceptor, shape), {})(audience) for shape in shapes]
