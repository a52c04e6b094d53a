"""What one tenant's page shows."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from pydantic import BaseModel

from kvfence.admin.reports import AdminReports
from kvfence.admin.tenants import TenantAdmin
from kvfence.admin.usage import RECENT_DAYS, UsageReports, own_rows
from kvfence.apis.content import Json
from kvfence.auth.tenant import Tenant
from kvfence.errors import DatabaseUnavailableError, StoreUnavailableError
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.policy.models import SECTIONS, Policy, TenantSettings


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
    def __init__(self, tenants: TenantAdmin, reports: AdminReports, usage: UsageReports) -> None:
        self._tenants, self._reports, self._usage = tenants, reports, usage

    async def view(self, snapshot: PolicySnapshot, name: str) -> Json:
        """A part whose store is away is None, and the rest of the page still shows."""
        tenant = self._tenants.existing(name)
        view: Json = {"figures": None, "charts": None}
        with suppress(StoreUnavailableError):
            view |= {"figures": await self._reports.tenant(tenant)}
        if self._usage.has_ledger:
            with suppress(DatabaseUnavailableError):
                rows = await self._usage.recent_totals("day", own_rows(tenant))
                view |= {"charts": _charts({row["day"]: row for row in rows})}
        return {
            **view,
            "tenant": tenant,
            "month": await self._reports.month_spend(tenant),
            "file": self._tenants.described(tenant)["file"],
            "keys": self._tenants.keys(name),
            "policy": _effective_policy(snapshot.policy, tenant),
            "rules": snapshot.sanitizers.descriptions,
            "once": secrets.token_hex(16),
        }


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
