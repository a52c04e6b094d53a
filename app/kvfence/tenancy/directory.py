"""Turns a credential into a tenant."""

import asyncio
import copy
from collections.abc import Mapping
from concurrent import futures
from typing import Self

from kvfence.policy.models import Policy
from kvfence.tenancy.api_keys import digest_of
from kvfence.tenancy.identity import Identity, unauthenticated
from kvfence.tenancy.jwks import FETCH_SECONDS, KeySets
from kvfence.tenancy.keys import Keyring
from kvfence.tenancy.tenant import Tenant
from kvfence.tenancy.tokens import Trusted, Unverified, looks_like_a_token, refused


def credential_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    return bearer or headers.get("x-api-key") or headers.get("api-key")


class Directory:
    """The tenants of one version of the policy."""

    def __init__(self, policy: Policy, keyring: Keyring, key_sets: KeySets) -> None:
        self._keyring = keyring
        self._trusted = [Trusted(issuer, key_sets.of(issuer.jwks_url, issuer.jwks_file)) for issuer in policy.jwt]
        self._enrol(policy)

    def with_tenants_of(self, policy: Policy) -> Self:
        """It keeps the issuers' keys, and so reads no file that could have gone."""
        directory = copy.copy(self)
        directory._enrol(policy)
        return directory

    def _enrol(self, policy: Policy) -> None:
        self._policy = policy
        self.tenants = {name: Tenant(name, policy, self._keyring) for name in policy.tenants}
        self._by_digest = {
            key.digest: Identity(self.tenants[name], key.id, key.expires.timestamp() if key.expires else None)
            for name, account in policy.tenants.items()
            for key in account.keys
        }

    def tenant_named(self, name: str) -> Tenant:
        """For the operator. It need not be in the policy."""
        return self.tenants.get(name) or Tenant(name, self._policy, self._keyring)

    async def identify(self, credential: str | None) -> Identity:
        """It waits only for a token's issuer, when its keys are not cached. Call `require_active` on the result."""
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

    def _read(self, credential: str | None) -> Identity | Unverified:
        if not credential:
            raise unauthenticated("No API key was sent. Send it as 'Authorization: Bearer KEY'.")
        # The lookup's timing can reveal something of a digest, which is of no use without its key.
        if identity := self._by_digest.get(digest_of(credential)):
            return identity
        if looks_like_a_token(credential):
            return Unverified(credential, self._trusted)
        raise unauthenticated("This API key is not known. Check it, or ask the operator for a new one.")

    def _verified(self, unverified: Unverified) -> Identity:
        name, key_id, token = unverified.verify()
        if name not in self.tenants:
            raise refused("names a tenant that does not exist")
        return Identity(self.tenants[name], key_id, token=token)
