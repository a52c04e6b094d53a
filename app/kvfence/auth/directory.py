"""Turns a credential into a tenant."""

import asyncio
import copy
from collections.abc import Mapping
from concurrent import futures
from typing import Self

from kvfence.auth.identity import Identity, unauthenticated
from kvfence.auth.jwks import FETCH_SECONDS, KeySets
from kvfence.auth.keys import Keyring, digest_of
from kvfence.auth.tenant import Tenant
from kvfence.auth.tokens import TrustedIssuer, UnverifiedToken, looks_like_a_token, refused
from kvfence.policy.models import Policy


def credential_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    return bearer or headers.get("x-api-key") or headers.get("api-key")


class TenantDirectory:
    """The tenants of one version of the policy."""

    def __init__(self, policy: Policy, keyring: Keyring, key_sets: KeySets) -> None:
        self._keyring = keyring
        self._trusted = [TrustedIssuer(issuer, key_sets.of(issuer.jwks_url, issuer.jwks_file)) for issuer in policy.jwt]
        self._load_tenants(policy)

    def with_tenants_of(self, policy: Policy) -> Self:
        """Returns a copy with this policy's tenants. It reuses the issuers' keys, whose files may be gone by now."""
        directory = copy.copy(self)
        directory._load_tenants(policy)
        return directory

    def _load_tenants(self, policy: Policy) -> None:
        self._policy = policy
        self.tenants = {name: Tenant(name, policy, self._keyring) for name in policy.tenants}
        self._by_digest = {
            key.digest: Identity(self.tenants[name], key.id, key.expires.timestamp() if key.expires else None)
            for name, account in policy.tenants.items()
            for key in account.keys
        }

    def tenant_named(self, name: str) -> Tenant:
        """Returns the tenant for an admin operation, even if it is not in the policy."""
        return self.tenants.get(name) or Tenant(name, self._policy, self._keyring)

    async def identify(self, credential: str | None) -> Identity:
        """Authenticates, waiting only if an issuer's keys need fetching. Call `require_active` on the result."""
        found = self._read(credential)
        if isinstance(found, Identity):
            return found
        if refreshes := found.refreshes():
            await asyncio.wait([asyncio.wrap_future(refresh) for refresh in refreshes], timeout=FETCH_SECONDS + 1)
        return self._verified(found)

    def identify_blocking(self, credential: str | None) -> Identity:
        found = self._read(credential)
        if isinstance(found, Identity):
            return found
        futures.wait(found.refreshes(), timeout=FETCH_SECONDS + 1)
        return self._verified(found)

    def _read(self, credential: str | None) -> Identity | UnverifiedToken:
        if not credential:
            raise unauthenticated("No API key was sent. Send it as 'Authorization: Bearer KEY'.")
        # The lookup's timing can reveal something of a digest, which is of no use without its key.
        if identity := self._by_digest.get(digest_of(credential)):
            return identity
        if looks_like_a_token(credential):
            return UnverifiedToken(credential, self._trusted)
        raise unauthenticated("This API key is not known. Check it, or ask the operator for a new one.")

    def _verified(self, unverified: UnverifiedToken) -> Identity:
        name, key_id, token = unverified.verify()
        if name not in self.tenants:
            raise refused("names a tenant that does not exist")
        return Identity(self.tenants[name], key_id, token=token)
