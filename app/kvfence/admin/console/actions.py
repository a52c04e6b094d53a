"""What the console's forms do. Each calls what the admin API's route calls."""

from collections.abc import Callable
from types import MappingProxyType

import orjson

from kvfence.admin.access import may
from kvfence.admin.console.forms import ActionForm, key_fields
from kvfence.admin.health import Health
from kvfence.admin.tenants import TenantAdmin
from kvfence.apis.content import Json
from kvfence.auth.keys import digest_of
from kvfence.auth.operators import Operator
from kvfence.auth.registration import subject_of
from kvfence.errors import RequestError
from kvfence.pipeline.snapshot import PolicySnapshot

ROUTE_OF = MappingProxyType(
    {
        "add": "PUT /tenants/{id}",
        "plan": "PATCH /tenants/{id}",
        "suspend": "PATCH /tenants/{id}",
        "resume": "PATCH /tenants/{id}",
        "issue": "POST /tenants/{id}/keys",
        "rights": "PATCH /tenants/{id}/keys/{key_id}",
        "revoke": "DELETE /tenants/{id}/keys/{key_id}",
        "erase": "DELETE /tenants/{id}/cache",
        "remove": "DELETE /tenants/{id}",
        "check": "POST /upstreams/{name}/check",
    }
)
"""An action is allowed to whoever may use the API's route that does the same."""


def is_offered(operator: Operator, action: str, tenant: str = "") -> bool:
    return may(operator, ROUTE_OF[action], tenant)


class Actions:
    def __init__(self, current: Callable[[], PolicySnapshot], tenants: TenantAdmin, health: Health) -> None:
        self._current, self._tenants, self._health = current, tenants, health

    def premise_of(self, action: str, name: str, key_id: str = "") -> str:
        """Returns what must still be so when a form is sent: who holds the name, and what a key's fields were."""
        directory = self._current().directory
        tenant = directory.find(name, keep=False) or directory.last_holder_of(name)
        if action in ("add", "check") or tenant is None:
            return ""
        if action == "rights":
            return digest_of(orjson.dumps([tenant.subject, self._tenants.key(name, key_id)]).decode())
        return tenant.subject

    def check(self, form: ActionForm, premise: str) -> None:
        """Raises what can be known before the operator is asked to confirm."""
        if form.action not in ("add", "check", "remove"):
            self._tenants.existing(form.id)
        if premise != self.premise_of(form.action, form.id, form.key_id):
            changed = "The key has changed" if form.action == "rights" else "Another tenant has taken this name"
            raise RequestError(409, "stale_form", f"{changed} since that page was shown, so nothing was done.")
        if form.action == "revoke":
            self._tenants.key(form.id, form.key_id)
        if form.action == "erase":
            _ = form.erase_query

    def is_last_holder(self, name: str, incarnation: str) -> bool:
        """Whether removing this name again would reach that tenant, and no later one."""
        return self.premise_of("remove", name) == subject_of(name, incarnation)

    def still_holds(self, form: ActionForm) -> bool:
        """Whether the tenant is as the action left it."""
        tenant = self._current().directory.find(form.id, keep=False)
        if form.action in ("suspend", "resume"):
            return tenant is not None and tenant.disabled == (form.action == "suspend")
        return form.action != "plan" or (tenant is not None and (tenant.plan or "") == form.plan)

    async def perform(self, form: ActionForm, by: Operator) -> Json:
        """Returns what there is to show for it, beyond the tenant's own page."""
        tenants, name = self._tenants, form.id
        match form.action:
            case "issue":
                return {"key": await tenants.issue_key(by, name, form.key_changes(key_fields()))}
            case "erase":
                return {"receipt": await tenants.erase(by, name, form.erase_query)}
            case "remove":
                return {"receipt": await tenants.remove(by, name)}
            case "check":
                await self._health.check_now(by, name)
            case _:
                await self._change(form, by)
        return {}

    async def _change(self, form: ActionForm, by: Operator) -> None:
        tenants, name = self._tenants, form.id
        match form.action:
            case "add":
                if self._current().directory.find(name, keep=False):
                    raise RequestError(409, "tenant_exists", "This tenant exists.")
                await tenants.put(by, name, {"plan": form.plan} if form.plan else {}, only_if_new=True)
            case "rights":
                changes = form.key_changes(key_fields(tenants.key(name, form.key_id)))
                await tenants.change_key(by, name, form.key_id, changes)
            case "revoke":
                await tenants.revoke_key(by, name, form.key_id)
            case "plan":
                await tenants.patch(by, name, {"plan": form.plan or None})
            case _:
                await tenants.patch(by, name, {"disabled": form.action == "suspend" or None})
