"""The tenants page: searches and sorts all tenants, and builds only those that it has to ask the store about."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field

from kvfence.admin.inputs import AdminInput
from kvfence.admin.reports import AdminReports
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import Only, UsageReports
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.operators import Operator
from kvfence.errors import BadRequestError, DatabaseUnavailableError, StoreUnavailableError

PAGE_SIZE = 50
MAX_COUNTED = 20_000
"""Sorting by a recent count asks the store once for each tenant."""


class TenantSearch(AdminInput):
    q: str = ""
    sort: Literal["name", "plan", "requests", "hit_rate", "tokens"] = "name"
    order: Literal["asc", "desc"] = "asc"
    page: Annotated[int, Field(ge=1)] = 1
    form: str = ""


class TenantList:
    def __init__(self, tenants: TenantAdmin, reports: AdminReports, usage: UsageReports) -> None:
        self._tenants, self._reports, self._usage = tenants, reports, usage

    async def view(self, directory: TenantDirectory, search: TenantSearch, operator: Operator) -> Json:
        directory.require_complete()
        plans = {name: one.plan for name, one in directory.roster.registrations.copy().items()}
        plans |= {name: one.plan for name, one in directory.from_files().items()}
        if operator.is_confined:
            plans = {name: plan for name, plan in plans.items() if operator.sees(name)}
        wanted = search.q.strip().casefold()
        names = sorted(
            name for name, plan in plans.items() if wanted in name.casefold() or wanted in (plan or "").casefold()
        )
        is_by_tokens = search.sort == "tokens"
        ledger = await self._ledger_tokens(directory, {}) if is_by_tokens else None
        values = plans if search.sort == "plan" else await self._values(names, search.sort, ledger)
        names = _in_order(names, values, search.order == "desc")
        last_page = max(1, -(-len(names) // PAGE_SIZE))
        page = min(search.page, last_page)
        shown = names[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        if not is_by_tokens:
            ledger = await self._ledger_tokens(directory, {"tenant": shown})
        rows = await self._rows(shown, ledger)
        paging = {"page": page, "last_page": last_page, "matches": len(names), "total": len(plans)}
        return {"search": search, "rows": rows, "has_ledger": ledger is not None, **paging}

    async def _ledger_tokens(self, directory: TenantDirectory, only: Only) -> dict[str, int] | None:
        if self._usage.has_ledger:
            with suppress(DatabaseUnavailableError):
                totals = await self._usage.recent_totals("tenant", only)
                return {
                    row["tenant"]: row["prompt_tokens"] + row["completion_tokens"]
                    for row in totals
                    if row["incarnation"] == directory.incarnation_of(row["tenant"])
                }
        return None

    async def _values(self, names: list[str], column: str, ledger: dict[str, int] | None) -> dict[str, Any]:
        if column == "name":
            return {name: name.casefold() for name in names}
        if column == "tokens" and ledger is not None:
            return {name: ledger.get(name, 0) for name in names}
        if len(names) > MAX_COUNTED:
            raise BadRequestError("too_many_tenants", f"That column sorts up to {MAX_COUNTED:,} tenants. Search first.")
        values: dict[str, Any] = {}
        for start in range(0, len(names), PAGE_SIZE):
            rows = await self._rows(names[start : start + PAGE_SIZE], None)
            values |= {row["tenant"].id: row[column] for row in rows}
        return values

    async def _rows(self, names: list[str], ledger: dict[str, int] | None) -> list[Json]:
        tenants = await self._tenants.several(names)
        counts: list[Json] = [{"requests": None, "hit_rate": None, "tokens_used": None}] * len(tenants)
        with suppress(StoreUnavailableError):
            counts = await self._reports.counts_of(tenants)
        return [
            one
            | {"tenant": tenant, "share": self._reports.engine_share(tenant)}
            | {"tokens": one["tokens_used"] if ledger is None else ledger.get(tenant.id, 0)}
            for tenant, one in zip(tenants, counts, strict=True)
        ]


def _in_order(names: list[str], values: dict[str, Any], is_descending: bool) -> list[str]:
    """Those with no value come last, in either direction."""
    valued = sorted(
        (name for name in names if values.get(name) is not None), key=values.__getitem__, reverse=is_descending
    )
    return valued + [name for name in names if values.get(name) is None]
