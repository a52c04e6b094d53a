"""Reads the ledger a page at a time: its rows, or their totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    any_,
    cast,
    func,
    literal,
    literal_column,
    select,
    tuple_,
)

from kvfence.policy.money import amount_text
from kvfence.registry.database import Database
from kvfence.registry.schema import AMOUNTS, COST, PICOS_PER_MICRO, USAGE

ROWS_PER_PAGE = 2000
TOTALS_PER_PAGE = 10_000
ROWS_PER_SUM = 50_000
"""Totals by day are summed about this many rows at a time, in whole days, so that no statement runs out of time."""
TENANTS_PER_SUM = 250
"""The same, for other totals by tenant."""
_GROUP_ORDER = ("day", "tenant", "incarnation", "month", "model", "engine_model", "key_id", "user")
# With bound parameters, PostgreSQL would not see that an expression in SELECT is the one in GROUP BY.
_DERIVED = {
    "month": "substr(day, 1, 7)",
    "engine_model": "coalesce(nullif(alias_of, ''), model)",
    "holder": "(incarnation || ' ' || tenant)",
}
_PRICING = (USAGE.c.requests - USAGE.c.hits - USAGE.c.priced, USAGE.c.priced, *(USAGE.c[name] for name in COST))
"""The arguments of `cost_shown`. Each query ends with them."""


@dataclass(frozen=True, slots=True)
class UsageSelection:
    first_day: str
    last_day: str
    only: Mapping[str, Sequence[str]]
    """The values that each of these columns may have. `holder` is the incarnation, a space and the tenant."""
    group_by: Sequence[str] = ()


class UsagePage(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    next_after: tuple[str, ...] | None
    """Where the next page starts, if there is one."""


def usage_page(database: Database, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    with database.reading() as connection:
        return (_totals if selection.group_by else _rows)(connection, selection, after)


def cost_shown(unpriced: int, priced: int, micros: int, picos: int) -> str | None:
    """Returns an exact decimal, as text, since most readers of JSON make a float of a number.

    It is None if requests went to the engine and none had a price.
    """
    return None if unpriced and not priced else amount_text(micros * PICOS_PER_MICRO + picos)


def _rows(connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    key = list(USAGE.primary_key)
    names = ("day", "tenant", "model", "key_id", *AMOUNTS, "incarnation", "key_name", "user", "engine_model")
    query = _following(connection, selection, key, after).with_only_columns(*map(_column, names), *_PRICING)
    rows = connection.execute(query.order_by(*key).limit(ROWS_PER_PAGE)).all()
    if len(rows) < ROWS_PER_PAGE:
        return _page(names, rows, None)
    last = dict(zip(names, rows[-1], strict=False))
    last["alias_of"] = "" if last["engine_model"] == last["model"] else last["engine_model"]
    return _page(names, rows, tuple(last[column.name] for column in key))


def _totals(connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    groups = _groups(selection.group_by)
    selection, end = _narrowed(connection, selection, after)
    shown: list[ColumnElement[Any]] = [*groups, *(_sum(USAGE.c[name]).label(name) for name in AMOUNTS)]
    shown += func.min(USAGE.c.day).label("first_day"), func.max(USAGE.c.day).label("last_day")
    if "key_id" in selection.group_by:
        shown.append(func.max(USAGE.c.key_name).label("key_name"))
    query = _following(connection, selection, groups, after).with_only_columns(*shown, *map(_sum, _PRICING))
    rows = connection.execute(query.group_by(*groups).order_by(*groups).limit(TOTALS_PER_PAGE)).all()
    next_after = tuple(rows[-1][: len(groups)]) if len(rows) == TOTALS_PER_PAGE else (end,) if end else None
    return _page([str(column.name) for column in shown], rows, next_after)


def _sum(amount: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.sum(amount), BigInteger)


def _page(names: Sequence[str], rows: Sequence[Sequence[Any]], next_after: tuple[str, ...] | None) -> UsagePage:
    """Each row has the values of `names`, and then those of `_PRICING`."""
    width = len(names)
    shown = [[*row[:width], cost_shown(*row[width:]), row[width]] for row in rows]
    for at in (at for at, name in enumerate(names) if name in ("key_name", "user")):
        for row in shown:
            row[at] = row[at] or None
    return UsagePage((*names, "cost", "unpriced_requests"), shown, next_after)


def _narrowed(
    connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None
) -> tuple[UsageSelection, str | None]:
    """Returns what the next statement is to sum, and its last day or tenant if more may follow."""
    if "day" in selection.group_by:
        days = _following(connection, selection, _groups(selection.group_by), after).with_only_columns(USAGE.c.day)
        end = connection.scalar(days.order_by(USAGE.c.day).offset(ROWS_PER_SUM).limit(1))
        return replace(selection, last_day=end or selection.last_day), end
    if "tenant" in selection.group_by and "tenant" not in selection.only:
        tenants = _tenants_from(connection, after[0] if after else "")
        end = tenants[-1] if len(tenants) == TENANTS_PER_SUM else None
        return replace(selection, only={**selection.only, "tenant": tenants}), end
    return selection, None


def _groups(group_by: Sequence[str]) -> list[ColumnElement[str]]:
    """Two holders of a name are two customers, so a tenant's totals are split by incarnation."""
    names = {*group_by, "incarnation"} if "tenant" in group_by else set(group_by)
    return [_column(name) for name in _GROUP_ORDER if name in names]


def _column(name: str, table: Table = USAGE) -> ColumnElement[Any]:
    return literal_column(_DERIVED[name]).label(name) if name in _DERIVED else table.c[name]


def _tenants_from(connection: Connection, first: str) -> Sequence[str]:
    """Hops from name to name in the index. DISTINCT would read each tenant's every row."""
    lowest = select(func.min(USAGE.c.tenant).label("name"))
    names = lowest.where(USAGE.c.tenant >= first).cte("names", recursive=True)
    following = lowest.where(USAGE.c.tenant > names.c.name).correlate(names).scalar_subquery()
    names = names.union_all(select(following).where(names.c.name.is_not(None)))
    return connection.scalars(select(names).where(names.c.name.is_not(None)).limit(TENANTS_PER_SUM)).all()


def _following(
    connection: Connection, selection: UsageSelection, key: Sequence[ColumnElement[str]], after: tuple[str, ...] | None
) -> Select[Any]:
    """Selects the rows whose `key` comes after `after`, which may have only the key's first values."""
    conditions = has_only(connection, selection.only, USAGE)
    if after:
        conditions.append(tuple_(*key[: len(after)]) > after)
    # Given two lower bounds on the day, SQLite seeks to the first day, and reads all earlier pages again.
    if not (after and key[0] is USAGE.c.day):
        conditions.append(USAGE.c.day >= selection.first_day)
    return select(USAGE).where(*conditions, USAGE.c.day <= selection.last_day)


def has_only(connection: Connection, only: Mapping[str, Sequence[str]], table: Table) -> list[ColumnElement[bool]]:
    return [_is_among(connection, _column(name, table), values) for name, values in only.items()]


def _is_among(connection: Connection, column: ColumnElement[str], values: Sequence[str]) -> ColumnElement[bool]:
    """A long list goes as one parameter, since an operator may see more tenants than a statement may have those."""
    if len(values) <= TENANTS_PER_SUM:
        return column.in_(values)
    if connection.dialect.name == "sqlite":
        return column.in_(select(func.json_each(orjson.dumps(values).decode()).table_valued("value")))
    return column == any_(literal(values, ARRAY(Text)))
