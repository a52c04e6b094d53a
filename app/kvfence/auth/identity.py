"""Who a credential proves the caller to be."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from kvfence.auth.accounts import Account
from kvfence.auth.erasures import user_tag
from kvfence.auth.rights import KeyRights
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.errors import RequestError
from kvfence.policy.models import Issuer
from kvfence.policy.values import matches_any

KEY_ISSUER = "kvfence:key"
"""It vouches for the person whom a key names."""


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
    key: KeyRights | None = None
    token: VerifiedToken | None = None

    @property
    def user(self) -> str | None:
        """The person whom the credential itself names."""
        return self.key.user if self.key else self.token.subject if self.token else None

    @property
    def user_issuer(self) -> str:
        """Who vouches for the person. It is empty for a key that leaves the naming to each request."""
        return self.token.user_issuer if self.token else KEY_ISSUER if self.key and self.key.user else ""

    @property
    def is_owner(self) -> bool:
        """Any other is a member, as every token is."""
        return self.key is not None and self.key.is_owner

    @property
    def accounts(self) -> tuple[Account, ...]:
        return self.key.accounts if self.key else self.tenant.accounts

    def scope(self, named_users: Sequence[str] = (), client_salts: tuple[str, ...] = ()) -> Scope:
        """The first name chooses the scope only if the credential names nobody, and is not a token."""
        issuer = self.user_issuer
        user = self.user if issuer else next(iter(named_users), None)
        return Scope(self.tenant, user, client_salts, issuer, named_users)

    def key_allows(self, model: str) -> bool:
        """The tenant must be allowed the model too."""
        return self.key is None or self.key.models is None or matches_any(model, self.key.models)

    def require_key_allows(self, model: str) -> None:
        if not self.key_allows(model):
            message = "This key may not use that model. GET /v1/models lists those that it may."
            raise RequestError(403, "model_not_allowed", message, "model")

    def require_owner(self, unless: str = "") -> None:
        if not self.is_owner:
            message = f"This acts on the whole tenant, so it needs a key whose role is owner. {unless}".strip()
            raise RequestError(403, "end_user_token" if self.token else "member_key", message)

    def is_person(self, name: str) -> bool:
        """An erase may have put the tag in the place of a key's `user`."""
        return self.user in (name, user_tag(self.tenant.keys, self.tenant.subject, name))

    def require_unambiguous(self, issuers: Sequence[Issuer]) -> None:
        """Erases and the ledger know a person by name alone, and two issuers may give one name to two people.

        An assertion passes on the names of any issuer, and those that a request's body gave.
        """
        if self.token and (self.token.assertion or len({one.issuer for one in issuers}) > 1):
            message = "Names come from several issuers here, so a token cannot show what is its own. Use an API key."
            raise RequestError(403, "end_user_token", message)

    def require_active(self, now: float) -> None:
        if self.key and self.key.expires is not None and now >= self.key.expires:
            raise unauthenticated("This API key has expired. Ask the operator for a new one.")
        if self.tenant.disabled:
            raise RequestError(403, "tenant_disabled", "This tenant is disabled. Ask the operator to enable it.")
        if self.tenant.lacks_plan:
            raise RequestError(503, "plan_missing", "This tenant's plan is not in the policy. Tell the operator.")


def unauthenticated(message: str) -> RequestError:
    return RequestError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})
