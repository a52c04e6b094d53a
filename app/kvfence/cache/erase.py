"""Erases a tenant, and says what was done."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from kvfence.errors import BadRequestError, StoreUnavailableError
from kvfence.store.contract import Store
from kvfence.telemetry.audit import AuditLog
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant

Erase = Callable[[Tenant, str], Awaitable[dict[str, Any]]]
"""`erase`, with its store and audit log given."""


def require_no_parameters(query: str, headers: Mapping[str, str]) -> None:
    """A parameter would be meant to narrow the erase, so ignoring it would erase more than was asked for."""
    if query or int(headers.get("content-length", 0)) > len("{}") or "transfer-encoding" in headers:
        message = "This route erases the whole tenant, and takes no parameter or body. Nothing was erased."
        raise BadRequestError("unknown_parameter", message)


async def erase(store: Store, audit: AuditLog, tenant: Tenant, by: str) -> dict[str, Any]:
    """Returns the receipt, which is audited too. `by` is `admin`, or the id of the tenant's own request."""
    scope = Scope(tenant)
    try:
        erased = await store.erase(scope)
        acknowledged, replicas = await store.replicate(scope)
    except StoreUnavailableError:
        audit.event("erase_failed", tenant=tenant.id, by=by)
        raise
    receipt = {
        "tenant": tenant.id,
        "erased": ["responses", "vectors", "engine_salt"],
        "entries": erased.entries,
        "bytes": erased.bytes,
        "redis_replicas": replicas,
        "redis_replicas_confirmed": acknowledged,
        "erased_at": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    }
    audit.event("erase", by=by, **receipt)
    return receipt
