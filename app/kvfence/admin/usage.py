"""Sends the ledger's rows as JSON or CSV, a page at a time, so that a total is never of a part of them."""

import csv
import io
from collections.abc import AsyncIterator
from datetime import date
from typing import TYPE_CHECKING, Literal, Self

import orjson
from fastapi.responses import StreamingResponse
from pydantic import Field, model_validator

from kvfence.admin.inputs import AdminInput
from kvfence.apis.content import Json
from kvfence.auth.roster import split_subject
from kvfence.auth.tenant import Tenant
from kvfence.errors import needs_database
from kvfence.policy.values import Day, TenantName

if TYPE_CHECKING:
    from kvfence.registry.registry import Registry

COLUMNS = (
    *("day", "tenant", "model", "key_id", "requests", "hits"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "saved_tokens"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")


class OwnUsageQuery(AdminInput):
    first: Day = Field(date.min, alias="from")
    last: Day = Field(date.max, alias="to")
    format: Literal["json", "csv"] = "json"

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

    async def for_operator(self, query: UsageQuery) -> StreamingResponse:
        return await _response(self.pages(query, {"tenant": query.tenant} if query.tenant else {}), query.format)

    async def for_tenant(self, tenant: Tenant, query: OwnUsageQuery) -> StreamingResponse:
        return await _response(self.pages(query, own_rows(tenant), tenant.subject), query.format)

    def pages(self, query: OwnUsageQuery, only: dict[str, str], caller: str | None = None) -> AsyncIterator[list[Json]]:
        if self._registry is None:
            raise needs_database()
        return self._registry.usage(query.first.isoformat(), query.last.isoformat(), only, caller)


def own_rows(tenant: Tenant) -> dict[str, str]:
    """An earlier holder of the name has another incarnation."""
    return {"tenant": tenant.id, "incarnation": split_subject(tenant.subject)[1]}


async def _response(pages: AsyncIterator[list[Json]], kind: str) -> StreamingResponse:
    """The first page is read before the status is sent. A later failure breaks the connection."""
    first = await anext(pages)
    if kind == "csv":
        headers = {"content-disposition": 'attachment; filename="usage.csv"'}
        return StreamingResponse(_as_csv(first, pages), headers=headers, media_type="text/csv")
    return StreamingResponse(_as_json(first, pages), media_type="application/json")


async def _as_json(first: list[Json], rest: AsyncIterator[list[Json]]) -> AsyncIterator[bytes]:
    def items(rows: list[Json]) -> bytes:
        return orjson.dumps([{name: row[name] for name in COLUMNS} for row in rows])[1:-1]

    yield b'{"data":[' + items(first)
    async for rows in rest:
        yield b"," * bool(rows) + items(rows)
    yield b"]}"


async def _as_csv(first: list[Json], rest: AsyncIterator[list[Json]]) -> AsyncIterator[str]:
    def lines(rows: list[Json]) -> str:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([_cell(row[name]) for name in COLUMNS] for row in rows)
        return text.getvalue()

    yield ",".join(COLUMNS) + "\r\n" + lines(first)
    async for rows in rest:
        yield lines(rows)


def _cell(value: str | int) -> str | int:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
