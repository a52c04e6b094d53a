"""The usage page: one month of the ledger, in totals."""

import calendar
import re
from datetime import UTC, date, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from kvfence.admin.console.forms import in_own_words
from kvfence.admin.inputs import AdminInput, validated
from kvfence.admin.usage import UsageQuery, UsageReports, rows_seen_by
from kvfence.apis.content import Json
from kvfence.auth.directory import TenantDirectory
from kvfence.auth.operators import Operator
from kvfence.errors import BadRequestError

MAX_ROWS = 500
MONTHS_OFFERED = 24

Group = Literal["tenant", "model", "key_id", "user", "day"]


def _month(text: str) -> str:
    if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", text):
        raise ValueError("must be a year and a month, such as 2027-01")
    return text


class UsageSearch(AdminInput):
    month: Annotated[str, AfterValidator(_month), Field(default_factory=lambda: _months()[0])]
    by: Group = "tenant"
    then: Group | Literal[""] = ""
    tenant: str = ""
    format: Literal["csv", "excel"] | None = None
    """With one, the totals are a download."""

    @property
    def groups(self) -> list[str]:
        """A key's id or a person's name means nothing without its tenant."""
        chosen = [self.by, *filter(None, [self.then])]
        return list(dict.fromkeys(["tenant", *chosen] if {"key_id", "user"} & {*chosen} else chosen))

    def query(self) -> UsageQuery:
        first = date.fromisoformat(f"{self.month}-01")
        last = first.replace(day=calendar.monthrange(first.year, first.month)[1])
        asked = {
            "from": str(first),
            "to": str(last),
            "group_by": ",".join(self.groups),
            "format": self.format or "json",
        }
        return validated(UsageQuery, {**asked, "tenant": self.tenant.strip() or None})


async def usage_view(usage: UsageReports, search: UsageSearch, operator: Operator, directory: TenantDirectory) -> Json:
    months = sorted({*_months(), search.month}, reverse=True)
    try:
        query = search.query()
    except BadRequestError as error:
        return {"months": months, "rows": [], "mistake": in_own_words(error)}
    only = rows_seen_by(operator, directory, query.tenant)
    rows = await usage.totals(query.first, query.last, only, search.groups, MAX_ROWS + 1)
    total = await usage.totals(query.first, query.last, only, ["month"])
    for row in rows:
        row["is_former"] = "tenant" in row and row["incarnation"] != directory.incarnation_of(row["tenant"])
    shown = {"rows": rows[:MAX_ROWS], "is_cut": len(rows) > MAX_ROWS, "total": total[0] if total else None}
    return {**shown, "months": months, "mistake": None}


def _months() -> list[str]:
    today = datetime.now(UTC)
    numbers = (today.year * 12 + today.month - 1 - back for back in range(MONTHS_OFFERED))
    return [f"{number // 12}-{number % 12 + 1:02}" for number in numbers]
