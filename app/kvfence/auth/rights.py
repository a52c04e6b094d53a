"""What one API key may do, compiled for the request's path."""

from typing import Self

from msgspec import Struct

from kvfence.auth.accounts import Account
from kvfence.policy.models import ApiKey


class KeyRights(Struct, frozen=True):
    id: str
    name: str | None
    expires: float | None
    models: tuple[str, ...] | None
    user: str | None
    is_owner: bool
    accounts: tuple[Account, ...]
    """Those of the key's own and its tenant's that have limits."""

    @classmethod
    def of(cls, key: ApiKey, tenant_accounts: tuple[Account, ...]) -> Self:
        own = Account.of(key.limit_policy, key.id)
        accounts = (*tenant_accounts, own) if own.is_limited else tenant_accounts
        expires = key.expires.timestamp() if key.expires else None
        return cls(key.id, key.name, expires, key.models, key.user, key.role_in_force == "owner", accounts)
