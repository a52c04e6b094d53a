"""Removes what is stored: all of a tenant's on an erase, and what a lowered TTL or quota no longer allows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.errors import BadRequestError, StoreUnavailableError
from kvfence.policy.models import CachePolicy
from kvfence.store.contract import Store
from kvfence.telemetry.audit import AuditLog
from kvfence.upstream.erasing import EngineEraser

Erase = Callable[[Tenant, str], Awaitable[dict[str, Any]]]
"""The type of `erase` once its first three arguments are bound."""
RETRY_SECONDS = 5


def require_no_parameters(query: str, headers: Mapping[str, str]) -> None:
    """A parameter would be meant to narrow the erase, so ignoring it would erase more than was asked for."""
    if query or int(headers.get("content-length", 0)) > len("{}") or "transfer-encoding" in headers:
        message = "This route erases the whole tenant, and takes no parameter or body. Nothing was erased."
        raise BadRequestError("unknown_parameter", message)


async def erase(store: Store, erase_engines: EngineEraser, audit: AuditLog, tenant: Tenant, by: str) -> dict[str, Any]:
    """Returns the receipt, which is audited too. `by` is `admin`, or the id of the tenant's own request."""
    scope = Scope(tenant)
    try:
        erased = await store.erase(scope)
        acknowledged, replicas = await store.replicate(scope)
    except StoreUnavailableError:
        audit.event("erase_failed", tenant=tenant.id, by=by)
        raise
    # The salt has changed by now, so no new request can fill the engines with the old one.
    engines = await erase_engines(tenant)
    receipt = {
        "tenant": tenant.id,
        "erased": ["responses", "vectors", "engine_salt"],
        "entries": erased.entries,
        "bytes": erased.bytes,
        "redis_replicas": replicas,
        "redis_replicas_confirmed": acknowledged,
        "engine_replicas": len(engines),
        "engine_replicas_confirmed": sum(engine["confirmed"] for engine in engines),
        "engines": engines,
        "erased_at": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    }
    audit.event("erase", by=by, **receipt)
    return receipt


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._applied: dict[str, CachePolicy] = {}
        self._due: asyncio.Queue[Tenant] = asyncio.Queue()

    def apply(self, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            if self._applied.get(tenant.id) != tenant.cache_policy:
                self._applied[tenant.id] = tenant.cache_policy
                self._due.put_nowait(tenant)

    async def run(self) -> None:
        while True:
            tenant = await self._due.get()
            while self._applied[tenant.id] == tenant.cache_policy and not await self._tidied(tenant):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(0)

    async def _tidied(self, tenant: Tenant) -> bool:
        try:
            await self._store.tidy(Scope(tenant))
        except StoreUnavailableError:
            return False
        return True
