"""Who a credential on the admin port proves the caller to be, under the policy in force."""

import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvfence.auth.directory import TenantDirectory
from kvfence.policy.models import ROLES, OperatorPolicy
from kvfence.policy.values import ADMIN


class Person(NamedTuple):
    """Someone who came by single sign-on."""

    id: str
    """The token's `sub`, which unlike a name or an address never changes hands."""
    name: str


@dataclass(frozen=True, slots=True)
class Operator:
    entries: Mapping[str, OperatorPolicy]
    """A key has one. A person has that of each of their groups, and each holds only for its own tenants."""
    person: Person | None = None

    @property
    def is_confined(self) -> bool:
        return all(entry.tenants for entry in self.entries.values())

    def sees(self, tenant: str) -> bool:
        return any(entry.covers(tenant) for entry in self.entries.values())

    def names_in(self, directory: TenantDirectory, after: str, limit: int) -> list[str]:
        if not self.is_confined:
            return directory.names_after(after, limit)
        return list(filter(self.sees, directory.names_after(after, sys.maxsize)))[:limit]

    def strongest(self, tenant: str | None = None) -> str | None:
        """Returns the name of the entry with the highest role: among those that cover the tenant, if one is given."""
        names = [name for name, entry in self.entries.items() if tenant is None or entry.covers(tenant)]
        return max(names, key=lambda name: ROLES.index(self.entries[name].role), default=None)

    def in_audit(self, tenant: str | None) -> dict[str, str | None]:
        person = {"person": self.person.name, "person_id": self.person.id} if self.person else {}
        return {"by": self.strongest(tenant) or self.strongest(), **person}


def admin_key_holder() -> Operator:
    return Operator({ADMIN: OperatorPolicy(role="admin")})


def operator_with_key(operators: Mapping[str, OperatorPolicy], digest: str) -> Operator | None:
    for name, entry in operators.items():
        for key in entry.keys:
            if key.digest == digest and (key.expires is None or time.time() < key.expires.timestamp()):
                return Operator({name: entry})
    return None


def operator_in_groups(operators: Mapping[str, OperatorPolicy], person: Person, groups: Collection[str]) -> Operator:
    """One who is in none of the policy's groups has no entry, and so may do nothing."""
    held = set(groups)
    return Operator({name: entry for name, entry in operators.items() if not held.isdisjoint(entry.groups)}, person)
