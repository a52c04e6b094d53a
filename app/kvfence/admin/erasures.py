"""Lists the receipts of past erases, as far as an operator may see them, and tells which erases are still owed."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from kvfence.admin.inputs import AdminInput
from kvfence.admin.usage import Only, rows_seen_by
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.operators import Operator
from kvfence.auth.tenant import Tenant
from kvfence.cache.receipt import receipt_time, without_engines_details
from kvfence.errors import DatabaseUnavailableError, needs_database
from kvfence.policy.values import TenantName

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry

_LATER_RECEIPTS_READ = 100


class ErasuresQuery(AdminInput):
    tenant: TenantName | None = None
    after: Annotated[int, Field(ge=0, lt=10**18)] | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


class ErasureReports:
    def __init__(self, registry: "Registry | None") -> None:
        self._registry = registry

    async def for_operator(self, query: ErasuresQuery, operator: Operator, directory: TenantDirectory) -> Json:
        return await self.page(rows_seen_by(operator, directory, query.tenant), operator, query.limit, query.after)

    async def page(self, only: Only, operator: Operator, limit: int, after: int | None = None) -> Json:
        if self._registry is None:
            raise needs_database()
        found = await self._registry.receipts(only, after, limit + 1)
        shown = [without_engines_details(one) if operator.is_confined else one for one in found[:limit]]
        for receipt in shown:
            if "owed" in receipt:
                receipt["owed"] = not await _is_finished_since(self._registry, receipt)
        return {"erasures": shown, "next": shown[-1]["id"] if len(found) > limit else None}


async def note_owed_erase(registry: "Registry", tenant: Tenant, by: Operator) -> None:
    """Keeps a receipt on which nothing is erased, since a removed tenant has no page that could show the failure."""
    counts = ("entries", "bytes", "redis_replicas", "redis_replicas_confirmed")
    receipt: Json = {
        "tenant": tenant.id,
        "user_tag": None,
        "request_id": None,
        "erased": [],
        **dict.fromkeys((*counts, "engine_replicas", "engine_replicas_confirmed"), 0),
        "engines": [],
        "offloaded_copies": None,
        "recorded": True,
        "erased_at": receipt_time(),
        "owed": True,
    }
    with suppress(DatabaseUnavailableError):
        await registry.keep_receipt(tenant.subject, True, receipt | by.in_audit(tenant.id))


async def _is_finished_since(registry: "Registry", failed: Json) -> bool:
    only = {"tenant": [failed["tenant"]], "incarnation": [failed["incarnation"]]}
    return any(
        int(one["id"]) > int(failed["id"]) and not ("owed" in one or one["user_tag"] or one["request_id"])
        for one in await registry.receipts(only, None, _LATER_RECEIPTS_READ)
    )
