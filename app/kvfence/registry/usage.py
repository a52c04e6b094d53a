"""Reads the ledger a page at a time: its rows, or their totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, Select, cast, func, literal_column, select, tuple_

from kvfence.registry.database import Database
from kvfence.registry.ledger import AMOUNTS
from kvfence.registry.schema import USAGE

ROWS_PER_PAGE = 2000
TOTALS_PER_PAGE = 10_000
ROWS_PER_SUM = 50_000
"""Totals by day are summed about this many rows at a time, in whole days, so that no statement runs out of time."""
TENANTS_PER_SUM = 250
"""The same, for other totals by tenant."""
_ROW_COLUMNS = ("day", "tenant", "model", "key_id", *AMOUNTS, "incarnation")
_GROUP_ORDER = ("day", "tenant", "incarnation", "month", "model", "key_id")


@dataclass(frozen=True, slots=True)
class UsageSelection:
    first_day: str
    last_day: str
    only: Mapping[str, Sequence[str]]
    """The values that each of these columns may have."""
    group_by: Sequence[str] = ()


class UsagePage(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    next_after: tuple[str, ...] | None
    """Where the next page starts, if there is one."""


def usage_page(database: Database, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    with database.reading() as connection:
        return (_totals if selection.group_by else _rows)(connection, selection, after)


def _rows(connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    key = list(USAGE.primary_key)[:5]
    query = _following(selection, key, after).with_only_columns(*(USAGE.c[name] for name in _ROW_COLUMNS))
    rows = connection.execute(query.order_by(*key).limit(ROWS_PER_PAGE)).all()
    last = tuple(getattr(rows[-1], column.name) for column in key) if len(rows) == ROWS_PER_PAGE else None
    return UsagePage(_ROW_COLUMNS, rows, last)


def _totals(connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None) -> UsagePage:
    groups = _groups(selection.group_by)
    selection, end = _narrowed(connection, selection, after)
    sums = [cast(func.sum(USAGE.c[name]), BigInteger).label(name) for name in AMOUNTS]
    days = func.min(USAGE.c.day).label("first_day"), func.max(USAGE.c.day).label("last_day")
    query = _following(selection, groups, after).with_only_columns(*groups, *sums, *days)
    result = connection.execute(query.group_by(*groups).order_by(*groups).limit(TOTALS_PER_PAGE))
    columns = list(map(str, result.keys()))
    rows = result.all()
    if len(rows) == TOTALS_PER_PAGE:
        return UsagePage(columns, rows, rows[-1][: len(groups)])
    return UsagePage(columns, rows, (end,) if end else None)


def _narrowed(
    connection: Connection, selection: UsageSelection, after: tuple[str, ...] | None
) -> tuple[UsageSelection, str | None]:
    """Returns what the next statement is to sum, and its last day or tenant if more may follow."""
    if "day" in selection.group_by:
        days = _following(selection, _groups(selection.group_by), after).with_only_columns(USAGE.c.day)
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
    # With bound parameters, PostgreSQL would not see that the month in SELECT is the one in GROUP BY.
    month: ColumnElement[str] = literal_column("substr(day, 1, 7)").label("month")
    return [month if name == "month" else USAGE.c[name] for name in _GROUP_ORDER if name in names]


def _tenants_from(connection: Connection, first: str) -> Sequence[str]:
    """Hops from name to name in the index. DISTINCT would read each tenant's every row."""
    lowest = select(func.min(USAGE.c.tenant).label("name"))
    names = lowest.where(USAGE.c.tenant >= first).cte("names", recursive=True)
    following = lowest.where(USAGE.c.tenant > names.c.name).correlate(names).scalar_subquery()
    names = names.union_all(select(following).where(names.c.name.is_not(None)))
    return connection.scalars(select(names).where(names.c.name.is_not(None)).limit(TENANTS_PER_SUM)).all()


def _following(
    selection: UsageSelection, key: Sequence[ColumnElement[str]], after: tuple[str, ...] | None
) -> Select[Any]:
    """Selects the rows whose `key` comes after `after`, which may have only the key's first values."""
    conditions: list[ColumnElement[bool]] = [USAGE.c[name].in_(values) for name, values in selection.only.items()]
    if after:
        conditions.append(tuple_(*key[: len(after)]) > after)
    # Given two lower bounds on the day, SQLite seeks to the first day, and reads all earlier pages again.
    if not (after and key[0] is USAGE.c.day):
        conditions.append(USAGE.c.day >= selection.first_day)
    return select(USAGE).where(*conditions, USAGE.c.day <= selection.last_day)
