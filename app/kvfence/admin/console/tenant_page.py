"""What one tenant's page shows."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import BaseModel

from kvfence.admin.erasures import ErasureReports
from kvfence.admin.reports import AdminReports
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import RECENT_DAYS, UsageReports, own_rows
from kvfence.apis.content import Json
from kvfence.auth.accounts import Account, Spend
from kvfence.auth.operators import Operator
from kvfence.auth.tenant import Tenant
from kvfence.errors import DatabaseUnavailableError, StoreUnavailableError
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.models import SECTIONS, ApiKey, Limits, Policy, TenantSettings
from kvfence.policy.money import amount_text
from kvfence.store.limits import month_of

RECEIPTS_SHOWN = 5


class BudgetUse(NamedTuple):
    measure: Literal["Tokens", "Cost"]
    used: int
    limit: int
    """It is 0 where there is none."""

    def __str__(self) -> str:
        text = amount_text if self.measure == "Cost" else "{:,}".format
        return f"{text(self.used)} of {text(self.limit)}" if self.limit else f"{text(self.used)}, with no limit"


class PolicyValue(NamedTuple):
    name: str
    value: object
    origin: str
    """`tenant`, `plan`, `default` or `built in`."""


class Chart(NamedTuple):
    title: str
    days: list[str]
    series: dict[str, list[int]]
    """They are stacked, the first at the bottom."""

    @property
    def highest(self) -> int:
        return max(map(sum, zip(*self.series.values(), strict=True)))


class TenantPage:
    def __init__(
        self, tenants: TenantAdmin, reports: AdminReports, usage: UsageReports, erasures: ErasureReports
    ) -> None:
        self._tenants, self._reports, self._usage, self._erasures = tenants, reports, usage, erasures

    async def view(self, snapshot: PolicySnapshot, name: str, operator: Operator) -> Json:
        """A part whose store is away is None, and the rest of the page still shows."""
        tenant = self._tenants.existing(name)
        view: Json = {"figures": None, "charts": None, "receipts": None}
        with suppress(StoreUnavailableError):
            view |= {"figures": await self._reports.tenant(tenant)}
        if self._usage.has_ledger:
            with suppress(DatabaseUnavailableError):
                rows = await self._usage.recent_totals("day", own_rows(tenant))
                view |= {"charts": _charts({row["day"]: row for row in rows})}
                view |= {"receipts": await self._erasures.page(own_rows(tenant), operator, RECEIPTS_SHOWN)}
        return {
            **view,
            "tenant": tenant,
            "budgets": _budgets(tenant.limit_policy, await self._reports.month_spend(tenant)),
            "share": self._reports.engine_share(tenant),
            "file": self._tenants.described(tenant)["file"],
            "keys": [_key_view(tenant, key) for key in tenant.api_keys()],
            "policy": _effective_policy(snapshot.policy, tenant),
            "rules": snapshot.sanitizers.descriptions,
        }


def _budgets(limits: Limits, spent: Spend) -> list[BudgetUse]:
    most = Account.of(limits).budget
    return [BudgetUse("Tokens", spent.tokens, most.tokens), BudgetUse("Cost", spent.cost, most.cost)]


def _key_view(tenant: Tenant, key: ApiKey) -> Json:
    spent = tenant.spending.known(tenant.subject, key.id, month_of(time.time()))
    is_expired = key.expires is not None and key.expires.timestamp() <= time.time()
    return {"id": key.id, **key.described(), "is_expired": is_expired, "budgets": _budgets(key.limit_policy, spent)}


def _charts(rows: Mapping[str, Json]) -> list[Chart]:
    today = datetime.now(UTC).date()
    days = [(today - timedelta(days=back)).isoformat() for back in reversed(range(RECENT_DAYS))]

    def daily(column: str, less: str | None = None) -> list[int]:
        return [max(rows[day][column] - (rows[day][less] if less else 0), 0) if day in rows else 0 for day in days]

    tokens = {
        "Prompt, computed": daily("prompt_tokens", "cached_tokens"),
        "Prompt, reused by the engine": daily("cached_tokens"),
        "Completion": daily("completion_tokens"),
        "Saved by hits": daily("saved_tokens"),
    }
    requests = {"Sent to the engine": daily("requests", "hits"), "Hits": daily("hits")}
    return [Chart("Tokens a day", days, tokens), Chart("Requests a day", days, requests)]


def _effective_policy(policy: Policy, tenant: Tenant) -> dict[str, list[PolicyValue]]:
    if tenant.registration:
        policy = policy.with_only(tenant.id, TenantSettings.model_validate_json(tenant.registration.settings))
    plan = policy.plans.get(tenant.plan or "")
    origin = "tenant" if tenant.lists_models else "plan" if plan and "models" in plan.model_fields_set else "built in"
    sections = {name: list(_values(getattr(tenant, name), policy.layers_of(name, tenant.id))) for name in SECTIONS}
    return {"access": [PolicyValue("models", tenant.models, origin)], **sections}


def _values(section: BaseModel, layers: Mapping[str, BaseModel]) -> Iterator[PolicyValue]:
    for name, value in section.model_dump().items():
        origin = next((one for one in reversed(list(layers)) if name in layers[one].model_fields_set), "built in")
        # The console shows no prompt, not even the operator's own.
        yield PolicyValue(name, f"{len(value):,} characters" if name == "system_prompt" and value else value, origin)
