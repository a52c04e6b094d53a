"""Turns a credential into a tenant."""

from dataclasses import dataclass

from kvfence.errors import RequestError
from kvfence.policy.models import Policy
from kvfence.tenancy.api_keys import digest_of
from kvfence.tenancy.keys import Keyring
from kvfence.tenancy.tenant import Tenant


@dataclass(frozen=True, slots=True)
class Identity:
    tenant: Tenant
    key_id: str
    expires: float | None = None

    def require_active(self, now: float) -> None:
        if self.expires is not None and now >= self.expires:
            raise unauthenticated("This API key has expired. Ask the operator for a new one.")
        if self.tenant.disabled:
            raise RequestError(403, "tenant_disabled", "This tenant is disabled. Ask the operator to enable it.")


def unauthenticated(message: str) -> RequestError:
    return RequestError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


class Directory:
    """The tenants of one version of the policy."""

    def __init__(self, policy: Policy, keyring: Keyring) -> None:
        self.tenants = {name: Tenant(name, policy, keyring) for name in policy.tenants}
        self._by_digest = {
            key.digest: Identity(self.tenants[name], key.id, key.expires.timestamp() if key.expires else None)
            for name, account in policy.tenants.items()
            for key in account.keys
        }

    def identify(self, credential: str | None) -> Identity:
        if not credential:
            raise unauthenticated("No API key was sent. Send it as 'Authorization: Bearer KEY'.")
        # The lookup's timing can reveal something of a digest, which is of no use without its key.
        identity = self._by_digest.get(digest_of(credential))
        if identity is None:
            raise unauthenticated("This API key is not known. Check it, or ask the operator for a new one.")
        return identity
