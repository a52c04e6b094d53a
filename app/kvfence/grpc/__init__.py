"""Interceptors that give a gRPC service the tenant's identity, cache keys, policy and audit trail."""

from kvfence.grpc.aio import AsyncTenantInterceptor
from kvfence.grpc.current import CurrentTenant, TenantClientInterceptor, async_client_interceptors, current_tenant
from kvfence.grpc.methods import Method
from kvfence.grpc.threaded import TenantInterceptor

__all__ = [
    "AsyncTenantInterceptor",
    "CurrentTenant",
    "Method",
    "TenantClientInterceptor",
    "TenantInterceptor",
    "async_client_interceptors",
    "current_tenant",
]
