"""Sends the ledger's rows, or their totals, as JSON or CSV, in one streamed reply, so that no bill is of a part."""

import asyncio
import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import starmap
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import msgspec
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, Field, model_validator

from kvfence.admin.inputs import AdminInput
from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.errors import needs_database
from kvfence.policy.values import Day, TenantName

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry
    from kvfence.registry.usage import UsagePage

RECENT_DAYS = 30
GROUPS = ("day", "month", "tenant", "model", "key_id")
_ROWS_PER_PIECE = 1000
"""Requests run between the pieces of a reply."""
_FORMULA = r" *[-=+@\t\r\n＝＋－＠]"
_CONVERTED = r"(?i:(?![1-9]\d{0,10}$)[$(.]?\d[\d .,:/e%)+-]*|true|false)\Z"
"""What a spreadsheet reads as a number, a date or a truth value, and shows in another form."""
_RISKY_TEXT, _RISKY_TENANT = re.compile(_FORMULA), re.compile(f"{_FORMULA}|{_CONVERTED}")

Rows = Sequence[Sequence[Any]]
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
    format: Literal["json", "csv"] = "json"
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

    async def for_operator(self, query: UsageQuery) -> StreamingResponse:
        return await self._response(query, {"tenant": [query.tenant]} if query.tenant else {})

    async def for_tenant(self, tenant: Tenant, query: OwnUsageQuery) -> StreamingResponse:
        return await self._response(query, own_rows(tenant), tenant.subject)

    async def recent_totals(self, group_by: str, only: Only) -> list[Json]:
        first_day = datetime.now(UTC).date() - timedelta(days=RECENT_DAYS - 1)
        pages = self._pages(first_day, date.max, only, [group_by])
        return [dict(zip(page.columns, row, strict=True)) async for page in pages for row in page.rows]

    async def _response(self, query: OwnUsageQuery, only: Only, caller: str | None = None) -> StreamingResponse:
        """The first page is read before the status is sent. A later failure breaks the connection."""
        pages = self._pages(query.first, query.last, only, query.group_by.split(",") if query.group_by else (), caller)
        first = await anext(pages)
        pieces = _pieces(first, pages)
        if query.format == "csv":
            headers = {"content-disposition": 'attachment; filename="usage.csv"'}
            return StreamingResponse(_as_csv(first.columns, pieces), headers=headers, media_type="text/csv")
        return StreamingResponse(_as_json(first.columns, pieces), media_type="application/json")

    def _pages(
        self, first: date, last: date, only: Only, group_by: Sequence[str], caller: str | None = None
    ) -> AsyncIterator["UsagePage"]:
        if self._registry is None:
            raise needs_database()
        from kvfence.registry.usage import UsageSelection

        return self._registry.usage(UsageSelection(first.isoformat(), last.isoformat(), only, group_by), caller)


def own_rows(tenant: Tenant) -> Only:
    """An earlier holder of the name has another incarnation."""
    return {"tenant": [tenant.id], "incarnation": [tenant.holder.incarnation]}


async def _pieces(page: "UsagePage | None", rest: AsyncIterator["UsagePage"]) -> AsyncIterator[Rows]:
    """No piece is empty."""
    while page:
        for start in range(0, len(page.rows), _ROWS_PER_PIECE):
            yield page.rows[start : start + _ROWS_PER_PIECE]
            await asyncio.sleep(0)
        page = await anext(rest, None)


async def _as_json(columns: Sequence[str], pieces: AsyncIterator[Rows]) -> AsyncIterator[bytes]:
    row_type = msgspec.defstruct("Row", columns, gc=False)
    separator = b""
    yield b'{"data":['
    async for rows in pieces:
        yield separator + msgspec.json.encode(list(starmap(row_type, rows)))[1:-1]
        separator = b","
    yield b"]}"


async def _as_csv(columns: Sequence[str], pieces: AsyncIterator[Rows]) -> AsyncIterator[str]:
    yield ",".join(columns) + "\r\n"
    async for rows in pieces:
        text = io.StringIO()
        cells = map(_cells, columns, zip(*rows, strict=True))
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*cells, strict=True))
        yield text.getvalue()


def _cells(column: str, values: Sequence[Any]) -> Iterable[Any]:
    """An apostrophe keeps a spreadsheet from running text as a formula, or from turning the tenant 007 into 7."""
    if not isinstance(values[0], str):
        return values
    is_risky = (_RISKY_TENANT if column == "tenant" else _RISKY_TEXT).match
    quoted = {value: f"'{value}" for value in filter(is_risky, set(values))}
    return map(quoted.get, values, values)
