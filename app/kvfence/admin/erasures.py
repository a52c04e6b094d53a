"""Lists the receipts of past erases, as far as an operator may see them."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from kvfence.admin.inputs import AdminInput
from kvfence.admin.usage import Only, rows_seen_by
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.operators import Operator
from kvfence.cache.receipt import without_engines_details
from kvfence.errors import needs_database
from kvfence.policy.values import TenantName

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry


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
        return {"erasures": shown, "next": shown[-1]["id"] if len(found) > limit else None}
