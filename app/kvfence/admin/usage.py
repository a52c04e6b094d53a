"""Sends the ledger's rows, or their totals, as JSON or CSV, in one streamed reply, so that no bill is of a part."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal, Self

from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, Field, model_validator

from kvfence.admin.inputs import AdminInput
from kvfence.admin.usage_formats import Rows, as_csv, as_excel, as_json
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.erasures import user_tag
from kvfence.auth.identity import Identity
from kvfence.auth.operators import Operator
from kvfence.auth.tenant import Tenant
from kvfence.errors import needs_database
from kvfence.policy.values import Day, TenantName

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry
    from kvfence.registry.usage import UsagePage

RECENT_DAYS = 30
GROUPS = ("day", "month", "tenant", "model", "engine_model", "key_id", "user")
_ROWS_PER_PIECE = 1000
"""Requests run between the pieces of a reply."""

Only = Mapping[str, Sequence[str]]


def _known_groups(text: str) -> str:
    if not set(text.split(",")) <= set(GROUPS):
        raise ValueError(f"must be any of {', '.join(GROUPS)}, with commas and no spaces")
    return text


_ANY_GROUP = f"({'|'.join(GROUPS)})"
GroupBy = Annotated[
    str, AfterValidator(_known_groups), Field(json_schema_extra={"pattern": f"^{_ANY_GROUP}(,{_ANY_GROUP})*$"})
]


class OwnUsageQuery(AdminInput):
    first: Day = Field(date.min, alias="from")
    last: Day = Field(date.max, alias="to")
    format: Literal["json", "csv", "excel"] = "json"
    group_by: GroupBy | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.first > self.last:
            raise ValueError("has 'from' after 'to'")
        return self


class UsageQuery(OwnUsageQuery):
    tenant: TenantName | None = None


class UsageReports:
    def __init__(self, registry: "Registry | None") -> None:
        self._registry = registry
        self.has_ledger = registry is not None

    async def for_operator(
        self, query: UsageQuery, operator: Operator, directory: TenantDirectory
    ) -> StreamingResponse:
        return await self._response(query, rows_seen_by(operator, directory, query.tenant))

    async def for_caller(self, identity: Identity, query: OwnUsageQuery) -> StreamingResponse:
        only = {**own_rows(identity.tenant), **({} if identity.is_owner else _members_rows(identity))}
        return await self._response(query, only, caller=identity.tenant.subject)

    async def recent_totals(self, group_by: str, only: Only) -> list[Json]:
        first_day = datetime.now(UTC).date() - timedelta(days=RECENT_DAYS - 1)
        return await self.totals(first_day, date.max, only, [group_by])

    async def totals(self, first: date, last: date, only: Only, group_by: Sequence[str], most: int = 0) -> list[Json]:
        rows: list[Json] = []
        async for page in self._pages(first, last, only, group_by):
            rows += (dict(zip(page.columns, row, strict=True)) for row in page.rows)
            if 0 < most <= len(rows):
                return rows[:most]
        return rows

    async def _response(self, query: OwnUsageQuery, only: Only, caller: str | None = None) -> StreamingResponse:
        """The first page is read before the status is sent. A later failure breaks the connection."""
        group_by = query.group_by.split(",") if query.group_by else ()
        pages = self._pages(query.first, query.last, only, group_by, caller)
        first = await anext(pages)
        pieces = _pieces(first, pages)
        if query.format == "json":
            return StreamingResponse(as_json(first.columns, pieces), media_type="application/json")
        lines = (as_excel if query.format == "excel" else as_csv)(first.columns, pieces)
        headers = {"content-disposition": 'attachment; filename="usage.csv"'}
        return StreamingResponse(lines, headers=headers, media_type="text/csv")

    def _pages(
        self, first: date, last: date, only: Only, group_by: Sequence[str], caller: str | None = None
    ) -> AsyncIterator["UsagePage"]:
        if self._registry is None:
            raise needs_database()
        from kvfence.registry.usage import UsageSelection

        selection = UsageSelection(first.isoformat(), last.isoformat(), only, group_by)
        return self._registry.usage(selection, caller)


def own_rows(tenant: Tenant) -> Only:
    """An earlier holder of the name has another incarnation."""
    return {"tenant": [tenant.id], "incarnation": [tenant.holder.incarnation]}


def _members_rows(identity: Identity) -> Only:
    """A person has the rows of all their credentials, by name or by tag. Any other member has those of its key."""
    if not (user := identity.user):
        return {"key_id": [identity.key_id], "user": [""]}
    tag = user_tag(identity.tenant.keys, identity.tenant.subject, user)
    return {"user": [tag] if "\0" in user else [tag, user]}  # PostgreSQL cannot be asked for a NUL.


def rows_seen_by(operator: Operator, directory: TenantDirectory, tenant: str | None) -> Only:
    """An earlier holder of one of a confined operator's names was another customer."""
    if not operator.is_confined:
        return {"tenant": [tenant]} if tenant else {}
    directory.require_complete()
    holders = [one for name, one in directory.last_holders().items() if tenant in (None, name) and operator.sees(name)]
    return {"tenant": [one.name for one in holders], "holder": [f"{one.incarnation} {one.name}" for one in holders]}


async def _pieces(page: "UsagePage | None", rest: AsyncIterator["UsagePage"]) -> AsyncIterator[Rows]:
    """No piece is empty."""
    while page:
        for start in range(0, len(page.rows), _ROWS_PER_PIECE):
            yield page.rows[start : start + _ROWS_PER_PIECE]
            await asyncio.sleep(0)
        page = await anext(rest, None)
