"""What the console's forms do. Each calls what the admin API's route calls."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from kvfence.admin.access import decide, may
from kvfence.admin.inputs import AdminInput, validated
from kvfence.admin.tenants import TenantAdmin
from kvfence.apis.content import Json
from kvfence.auth.operators import Operator
from kvfence.cache.erasing import EraseQuery
from kvfence.cache.receipt import unconfirmed_in
from kvfence.errors import RequestError

_UNCONFIRMED = ("add", "issue", "resume")
ROUTE_OF = MappingProxyType(
    {
        "add": "PUT /tenants/{id}",
        "plan": "PATCH /tenants/{id}",
        "suspend": "PATCH /tenants/{id}",
        "resume": "PATCH /tenants/{id}",
        "issue": "POST /tenants/{id}/keys",
        "revoke": "DELETE /tenants/{id}/keys/{key_id}",
        "erase": "DELETE /tenants/{id}/cache",
        "remove": "DELETE /tenants/{id}",
    }
)
"""An action is allowed to whoever may use the API's route that does the same."""


def is_offered(operator: Operator, action: str, tenant: str = "") -> bool:
    return may(operator, ROUTE_OF[action], tenant)


class ActionForm(AdminInput):
    action: Literal["add", "plan", "suspend", "resume", "issue", "revoke", "erase", "remove"]
    id: str
    confirmed: bool = False
    plan: str = ""
    name: str = ""
    expires: str = ""
    once: str = ""
    """It makes a reloaded page show the same key, and not issue another."""
    key_id: str = ""
    what: Literal["tenant", "user", "request_id"] | None = None
    target: str = ""

    @property
    def needs_confirmation(self) -> bool:
        return not (self.confirmed or self.action in _UNCONFIRMED)

    @property
    def erase_query(self) -> EraseQuery:
        """A narrow erase whose field was left empty is refused, and never widened."""
        return validated(EraseQuery, {} if self.what == "tenant" else {self.what or "user": self.target})


class ActionResult(NamedTuple):
    template: str
    view: Mapping[str, object]


class Actions:
    def __init__(self, tenants: TenantAdmin) -> None:
        self._tenants = tenants

    async def perform(self, form: ActionForm, by: Operator) -> ActionResult | None:
        """Returns the page to show, or None to go back to the tenant's."""
        if refusal := decide(by, ROUTE_OF[form.action], form.id):
            raise refusal
        if form.needs_confirmation:
            tenant, query = self._tenants.existing(form.id), form.erase_query if form.action == "erase" else None
            return ActionResult("confirm", {"tenant": tenant, "query": query})
        if form.action == "issue":
            wanted = {"name": form.name.strip() or None, "expires": form.expires or None}
            return ActionResult("key", {"key": await self._tenants.issue_key(by, form.id, wanted, form.once or None)})
        if form.action in ("erase", "remove"):
            receipt = await self._erase_or_remove(form, by)
            return ActionResult("receipt", {"receipt": receipt, "failures": unconfirmed_in(receipt)})
        await self._change(form, by)
        return None

    async def _erase_or_remove(self, form: ActionForm, by: Operator) -> Json:
        if form.action == "remove":
            return await self._tenants.remove(by, form.id)
        return await self._tenants.erase(by, form.id, form.erase_query)

    async def _change(self, form: ActionForm, by: Operator) -> None:
        if form.action == "add":
            _, is_new = await self._tenants.put(by, form.id, {"plan": form.plan} if form.plan else {}, only_if_new=True)
            if not is_new:
                raise RequestError(409, "tenant_exists", "A tenant with this name exists already.")
        elif form.action == "revoke":
            await self._tenants.revoke_key(by, form.id, form.key_id)
        else:
            changes: Json = {
                "plan": {"plan": form.plan or None},
                "suspend": {"disabled": True},
                "resume": {"disabled": None},
            }
            await self._tenants.patch(by, form.id, changes[form.action])
