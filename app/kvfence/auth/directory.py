"""Turns a credential into a tenant."""

import asyncio
import copy
import heapq
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Self

from kvfence.auth.erasures import EVERYTHING
from kvfence.auth.identity import Identity, unauthenticated
from kvfence.auth.jwks import FETCH_SECONDS, KeySets
from kvfence.auth.keys import Keyring, digest_of
from kvfence.auth.registration import Registration, split_subject
from kvfence.auth.roster import Roster
from kvfence.auth.tenant import Tenant
from kvfence.auth.tokens import TrustedIssuer, UnverifiedToken, looks_like_a_token, refused, require_issued_to
from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.policy.models import Policy

MAX_PRELOADED = 1000
"""This many of the database's tenants have a share of the store set aside before their first request."""


def credential_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    return bearer or headers.get("x-api-key") or headers.get("api-key")


def _identity_of(tenant: Tenant, digest: str) -> Identity | None:
    return Identity(tenant, key.id, key) if (key := tenant.rights_of(digest)) else None


class TenantDirectory:
    """The tenants under one version of the policy: those of its files, and those of the database."""

    def __init__(self, policy: Policy, keyring: Keyring, key_sets: KeySets, roster: Roster) -> None:
        self.roster = roster
        self._keyring = keyring
        self._trusted = [TrustedIssuer(issuer, key_sets.of(issuer.jwks_url, issuer.jwks_file)) for issuer in policy.jwt]
        self._load_tenants(policy, ())

    def with_tenants_of(self, policy: Policy) -> Self:
        """Returns a copy with this policy's tenants. It reuses the issuers' keys, whose files may be gone by now."""
        directory = copy.copy(self)
        directory._load_tenants(policy, list(self.registered))
        return directory

    def _load_tenants(self, policy: Policy, registered: Iterable[str]) -> None:
        self._policy = policy
        self._listed: dict[str, Tenant] = {}
        self.registered: dict[str, Tenant] = {}
        """The database's tenants that this process has built, which it does at their first use."""
        self._by_digest = {key.digest: name for name, account in policy.tenants.items() for key in account.keys}
        self._key_ids = {name: frozenset(key.id for key in entry.keys) for name, entry in policy.tenants.items()}
        for holder in self.roster.listing.replace(self._key_ids):
            # A name that comes back may be another customer's, and has the same cache keys as before.
            self.roster.erasures.of(holder.subject).note_new(EVERYTHING, int(holder.began_at * 1000))
        for name in (*policy.tenants, *registered):
            self.find(name)

    def find(self, name: str, keep: bool = True) -> Tenant | None:
        """The files' entry for a name counts only while no tenant of the database, and no other customer, holds it."""
        if holder := self.roster.registrations.get(name):
            built = self.registered
        elif name in self._policy.tenants and (holder := self.roster.listing.holders.get(name)):
            built = self._listed
        else:
            return None
        tenant = built.get(name)
        if tenant is None or tenant.holder is not holder:
            if built is self._listed and not holder.admits(self._key_ids[name]):
                return None
            tenant = self.tenant_from(holder)
            if keep:
                built[name] = tenant
        return tenant

    def from_files(self) -> dict[str, Tenant]:
        found = map(self.find, self._policy.tenants)
        return {tenant.id: tenant for tenant in found if tenant and not tenant.registration}

    def refresh(self, name: str) -> tuple[Tenant | None, Tenant | None]:
        """Takes a name that has changed in the database. Returns its tenant as it was built before, and as it is."""
        former = self.registered.get(name)
        if name not in self.roster.registrations:
            self.registered.pop(name, None)
        is_wanted = former or len(self.registered) < MAX_PRELOADED
        return former, self.find(name) if is_wanted and name in self.roster.registrations else None

    def preload(self) -> None:
        for name in self.roster.names_after("", MAX_PRELOADED):
            self.find(name)

    def ignored(self) -> list[str]:
        """Returns the names in the files that tenants of the database, or other customers, hold."""
        return [name for name in self._policy.tenants if name in self.roster.registrations or not self.find(name)]

    def in_use(self) -> list[Tenant]:
        """Returns the files' tenants, and those of the database that this process has built."""
        found = map(self.find, dict.fromkeys([*self._policy.tenants, *self.registered]))
        return [tenant for tenant in found if tenant and not tenant.lacks_plan]

    def names_after(self, name: str, limit: int) -> list[str]:
        from_files = heapq.nsmallest(limit, (one for one in self._policy.tenants if one > name))
        return sorted({*from_files, *self.roster.names_after(name, limit)})[:limit]

    def incarnation_of(self, name: str) -> str | None:
        holder = self.roster.registrations.get(name) or self.roster.listing.holders.get(name)
        return holder.incarnation if holder else None

    def last_holders(self) -> dict[str, Registration]:
        """Returns the present holder of each name, or the last one if it has been given up."""
        roster = self.roster
        return roster.listing.left | roster.others | roster.listing.holders | roster.registrations

    def tenant_from(self, holder: Registration) -> Tenant:
        return Tenant(holder.name, self._policy, self._keyring, self.roster, holder)

    def last_holder_of(self, name: str) -> Tenant | None:
        """Returns the tenant that had a name which is not served now, for an erase."""
        holder = self.roster.others.get(name) or self.roster.listing.left.get(name)
        return self.tenant_of(holder.subject) if holder else None

    def tenant_of(self, subject: str) -> Tenant:
        """Returns the tenant that this subject stands for, even if it is gone, or another has its name."""
        name, incarnation = split_subject(subject)
        if (tenant := self.find(name, keep=False)) and tenant.subject == subject:
            return tenant
        return self.tenant_from(Registration(name, incarnation))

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
        digest = digest_of(credential)
        if identity := self._listed_identity(digest) or self._registered_identity(digest):
            return identity
        if looks_like_a_token(credential):
            return UnverifiedToken(credential, self._trusted)
        self.require_complete()
        raise unauthenticated("This API key is not known. Check it, or ask the operator for a new one.")

    def _listed_identity(self, digest: str) -> Identity | None:
        tenant = self.find(name) if (name := self._by_digest.get(digest)) else None
        return _identity_of(tenant, digest) if tenant and not tenant.registration else None

    def _registered_identity(self, digest: str) -> Identity | None:
        tenant = self.find(holder.name) if (holder := self.roster.by_digest.get(digest)) else None
        return _identity_of(tenant, digest) if tenant and tenant.registration else None

    def _verified(self, unverified: UnverifiedToken) -> Identity:
        name, key_id, token = unverified.verify()
        if (tenant := self.find(name)) is None:
            self.require_complete()
            raise refused("names a tenant that does not exist")
        require_issued_to(tenant.holder, token)
        return Identity(tenant, key_id, token=token)

    def require_complete(self) -> None:
        """Until the database has been read, an unknown tenant may well exist, and a client takes a 401 as final."""
        if not self.roster.is_complete:
            raise DatabaseUnavailableError("This gateway has not been able to read its tenants yet. Try again shortly.")


class DirectoryBuilder:
    """Builds the directory of each version of the policy. Raises `ConfigError` for one that cannot be used."""

    def __init__(self, keyring: Keyring, roster: Roster) -> None:
        self._keyring, self._roster, self._key_sets = keyring, roster, KeySets()
        self._plans: set[str] = set()
        self._last: TenantDirectory | None = None

    def __call__(self, policy: Policy) -> TenantDirectory:
        for plan in sorted(self._plans - policy.plans.keys()):
            if count := self._roster.tenants_by_plan[plan]:
                raise ConfigError(
                    f"plans.{plan} is gone, but the database has tenants on it ({count}). Move them first."
                )
        directory = TenantDirectory(policy, self._keyring, self._key_sets, self._roster)
        for name in list(self._last.registered) if self._last else ():
            directory.find(name)
        self._plans, self._last = set(policy.plans), directory
        return directory
