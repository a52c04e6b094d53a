"""What each role may do. `decide` rules on every request to the admin port, and on every form of the console."""

from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

from kvfence.auth.identity import unauthenticated
from kvfence.auth.operators import Operator
from kvfence.errors import RequestError, tenant_not_found
from kvfence.policy.models import ROLES, OperatorRole, Policy


class Reach(Enum):
    GATEWAY = auto()
    """It tells of all tenants together, or of the engines, so no confined operator may use it."""
    TENANT = auto()
    """It is about the one tenant that its `id` names."""
    NARROWED = auto()
    """Its handler leaves out the tenants that the operator does not see."""


class AccessRule(NamedTuple):
    role: OperatorRole | None
    """The lowest that may. With None, no credential is needed."""
    reach: Reach = Reach.GATEWAY


METRICS = "GET /metrics"
RULES = MappingProxyType(
    {
        "GET /": AccessRule(None),
        "GET /openapi.json": AccessRule(None),
        "HEAD /openapi.json": AccessRule(None),
        METRICS: AccessRule("viewer"),
        "GET /policy": AccessRule("viewer"),
        "GET /prefixes": AccessRule("viewer"),
        "GET /upstreams": AccessRule("viewer"),
        "POST /upstreams/{name}/check": AccessRule("manager"),
        "GET /problems": AccessRule("viewer", Reach.NARROWED),
        "GET /usage": AccessRule("viewer", Reach.NARROWED),
        "GET /erasures": AccessRule("viewer", Reach.NARROWED),
        "GET /tenants": AccessRule("viewer", Reach.NARROWED),
        "GET /tenants/{id}": AccessRule("viewer", Reach.TENANT),
        "GET /tenants/{id}/keys": AccessRule("viewer", Reach.TENANT),
        "POST /tenants/{id}/keys": AccessRule("manager", Reach.TENANT),
        "PATCH /tenants/{id}/keys/{key_id}": AccessRule("manager", Reach.TENANT),
        "DELETE /tenants/{id}/keys/{key_id}": AccessRule("manager", Reach.TENANT),
        "DELETE /keys/{key_id}": AccessRule("manager", Reach.NARROWED),
        "DELETE /tenants/{id}/cache": AccessRule("manager", Reach.TENANT),
        "PUT /tenants/{id}": AccessRule("admin"),
        "PATCH /tenants/{id}": AccessRule("admin"),
        "DELETE /tenants/{id}": AccessRule("admin"),
        "GET /console/console.css": AccessRule(None),
        "GET /console/sign-in": AccessRule(None),
        "POST /console/sign-in": AccessRule(None),
        "GET /console/sign-on": AccessRule(None),
        "GET /console/sign-on/callback": AccessRule(None),
        "POST /console/sign-out": AccessRule(None),
        "GET /console": AccessRule("viewer", Reach.NARROWED),
        "GET /console/tenants": AccessRule("viewer", Reach.NARROWED),
        "GET /console/tenant": AccessRule("viewer", Reach.TENANT),
        "GET /console/key": AccessRule("manager", Reach.TENANT),
        "GET /console/usage": AccessRule("viewer", Reach.NARROWED),
        "GET /console/erasures": AccessRule("viewer", Reach.NARROWED),
        # Each form is decided again, as the route of the API that does the same.
        "POST /console/action": AccessRule("viewer", Reach.NARROWED),
        "GET /console/action": AccessRule("viewer", Reach.NARROWED),
        "GET /console/{rest}": AccessRule("viewer", Reach.NARROWED),
    }
)


def decide(operator: Operator | None, route: str, tenant: str = "") -> RequestError | None:
    """Returns the refusal, or None to allow. It never looks a tenant up, so a refusal cannot show that one exists."""
    rule = RULES.get(route)
    if rule is None:
        return _forbidden("This route has no access rule, so nobody may use it.")
    if rule.role is None:
        return None
    if operator is None:
        return unauthenticated(
            "This route needs an operator's key or token, or KVFENCE_ADMIN_KEY, as 'Authorization: Bearer KEY'."
        )
    if not operator.entries:
        return _forbidden("None of your groups is under `operators` in the policy. Ask an admin to add one.")
    entries = list(operator.entries.values())
    if rule.reach is Reach.TENANT and not (entries := [entry for entry in entries if entry.covers(tenant)]):
        return tenant_not_found()
    entries = [entry for entry in entries if ROLES.index(entry.role) >= ROLES.index(rule.role)]
    if not entries:
        return _forbidden(f"This needs the role {rule.role}. Ask an admin for it.")
    if rule.reach is Reach.GATEWAY and all(entry.tenants for entry in entries):
        return _forbidden("This tells of the whole gateway, and your role holds only for some tenants.")
    return None


def may(operator: Operator | None, route: str, tenant: str = "") -> bool:
    return decide(operator, route, tenant) is None


def are_metrics_open(policy: Policy) -> bool:
    """They name every tenant, and a confined operator can reach their port."""
    return not policy.confines_operators


def _forbidden(message: str) -> RequestError:
    return RequestError(403, "forbidden", message)
