"""Who a credential proves the caller to be."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from kvfence.auth.scope import Scope, is_by_user
from kvfence.auth.tenant import Tenant
from kvfence.errors import RequestError


@dataclass(frozen=True, slots=True)
class VerifiedToken:
    """What a verified JWT says beyond the tenant."""

    subject: str | None
    user_issuer: str
    """The issuer that named the subject. Two issuers may give the same name to different people."""
    request_id: str | None = None
    assertion: str | None = field(default=None, repr=False)
    """The token itself, if kvfence signed it for passing on."""
    issued_at: float | None = None


class Identity(Struct, frozen=True):
    tenant: Tenant
    key_id: str
    expires: float | None = None
    token: VerifiedToken | None = None

    @property
    def is_end_user(self) -> bool:
        """Whether the credential stands for one user, and not for the whole tenant."""
        return self.token is not None and is_by_user(self.tenant, bool(self.token.subject))

    def scope(self, named_users: Sequence[str] = (), client_salts: tuple[str, ...] = ()) -> Scope:
        """Only with an API key does the first name choose the scope: a token's subject cannot be overridden."""
        if self.token is None:
            return Scope(self.tenant, next(iter(named_users), None), client_salts, "", named_users)
        return Scope(self.tenant, self.token.subject, client_salts, self.token.user_issuer, named_users)

    def require_active(self, now: float) -> None:
        if self.expires is not None and now >= self.expires:
            raise unauthenticated("This API key has expired. Ask the operator for a new one.")
        if self.tenant.disabled:
            raise RequestError(403, "tenant_disabled", "This tenant is disabled. Ask the operator to enable it.")
        if self.tenant.lacks_plan:
            raise RequestError(503, "plan_missing", "This tenant's plan is not in the policy. Tell the operator.")


def unauthenticated(message: str) -> RequestError:
    return RequestError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})
