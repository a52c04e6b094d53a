"""Turns a credential into a tenant."""

import asyncio
import copy
import heapq
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import Self

from kvfence.auth.erasures import EVERYTHING
from kvfence.auth.identity import Identity, unauthenticated
from kvfence.auth.jwks import FETCH_SECONDS, KeySets
from kvfence.auth.keys import Keyring, digest_of
from kvfence.auth.roster import Registration, Roster, split_subject
from kvfence.auth.tenant import Tenant
from kvfence.auth.tokens import TrustedIssuer, UnverifiedToken, looks_like_a_token, refused
from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.policy.models import Policy

MAX_PRELOADED = 1000
"""This many of the database's tenants have a share of the store set aside before their first request."""


def credential_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token.strip() if scheme.lower() == "bearer" else None
    return bearer or headers.get("x-api-key") or headers.get("api-key")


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
        self.from_files = {name: Tenant(name, policy, self._keyring, self.roster) for name in policy.tenants}
        self.registered: dict[str, Tenant] = {}
        """The database's tenants that this process has built, which it does at their first use."""
        self._by_digest = {
            key.digest: Identity(self.from_files[name], key.id, key.expires.timestamp() if key.expires else None)
            for name, account in policy.tenants.items()
            for key in account.keys
        }
        for name in registered:
            self.find(name)

    def find(self, name: str, keep: bool = True) -> Tenant | None:
        """A tenant of the files hides one of the database that has its name."""
        if tenant := self.from_files.get(name):
            return tenant
        registration, tenant = self.roster.registrations.get(name), self.registered.get(name)
        if registration is None:
            return None
        if tenant is None or tenant.registration is not registration:
            tenant = self.tenant_from(registration)
            if keep:
                self.registered[name] = tenant
        return tenant

    def refresh(self, name: str) -> tuple[Tenant | None, Tenant | None]:
        """Takes a name that has changed in the database. Returns its tenant as it was built before, and as it is."""
        former = self.registered.get(name)
        if name not in self.roster.registrations:
            self.registered.pop(name, None)
        is_wanted = (former or len(self.registered) < MAX_PRELOADED) and name not in self.from_files
        return former, self.find(name) if is_wanted else None

    def preload(self) -> None:
        for name in self.roster.names_after("", MAX_PRELOADED):
            self.find(name)

    def hidden(self) -> list[str]:
        return [name for name in self.from_files if name in self.roster.registrations]

    def in_use(self) -> list[Tenant]:
        """Returns the files' tenants, and those of the database that this process has built."""
        found = map(self.find, list(self.registered))
        return [*self.from_files.values(), *(tenant for tenant in found if tenant and not tenant.lacks_plan)]

    def names_after(self, name: str, limit: int) -> list[str]:
        from_files = heapq.nsmallest(limit, (one for one in self.from_files if one > name))
        return sorted({*from_files, *self.roster.names_after(name, limit)})[:limit]

    def incarnation_of(self, name: str) -> str | None:
        if name in self.from_files:
            return ""
        return registration.incarnation if (registration := self.roster.registrations.get(name)) else None

    def tenant_from(self, registration: Registration) -> Tenant:
        return Tenant(registration.name, self._policy, self._keyring, self.roster, registration)

    def tenant_named(self, name: str) -> Tenant:
        """Returns the tenant for an erase, even if it has left the policy."""
        return self.find(name) or self.tenant_of(name)

    def tenant_of(self, subject: str) -> Tenant:
        """Returns the tenant that this subject stands for, even if it is gone, or another has its name."""
        name, incarnation = split_subject(subject)
        if (tenant := self.find(name, keep=False)) and tenant.subject == subject:
            return tenant
        if incarnation:
            return self.tenant_from(Registration(name, incarnation, settings='{"disabled": true}'))
        return Tenant(name, self._policy, self._keyring, self.roster)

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
        if identity := self._by_digest.get(digest) or self._registered_identity(digest):
            return identity
        if looks_like_a_token(credential):
            return UnverifiedToken(credential, self._trusted)
        self.require_complete()
        raise unauthenticated("This API key is not known. Check it, or ask the operator for a new one.")

    def _registered_identity(self, digest: str) -> Identity | None:
        holder = self.roster.by_digest.get(digest)
        tenant = holder and self.find(holder.name)
        keys = tenant.registration.keys if tenant and tenant.registration else ()
        return next((Identity(tenant, key.id, key.expires) for key in keys if tenant and key.digest == digest), None)

    def _verified(self, unverified: UnverifiedToken) -> Identity:
        name, key_id, token = unverified.verify()
        if (tenant := self.find(name)) is None:
            self.require_complete()
            raise refused("names a tenant that does not exist")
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
        self._names: set[str] = set()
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
        self._erase_returning(directory)
        self._plans, self._last = set(policy.plans), directory
        return directory

    def _erase_returning(self, directory: TenantDirectory) -> None:
        """A name that comes back into the files may be another customer's, and has the same keys as before."""
        for name in (self._names - self._last.from_files.keys()) & directory.from_files.keys() if self._last else ():
            directory.from_files[name].erasures.note_new(EVERYTHING, time.time_ns() // 10**6)
        self._names |= directory.from_files.keys()
