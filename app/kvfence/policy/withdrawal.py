"""Takes from the policy in force the access that a rejected policy plainly withdraws. It never grants any.

A mistake must not lock a tenant out, so something that is absent counts as removed only if the place where it stood can
be read, and it is mentioned nowhere else.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvfence.policy.contents import Contents
from kvfence.policy.document import Document
from kvfence.policy.files import PolicyFile
from kvfence.policy.models import ApiKey, Policy, TenantPolicy
from kvfence.policy.salvage import Salvage, tombstone_of


def withdraw(policy: Policy, accepted: Iterable[PolicyFile], rejected: Contents) -> Policy:
    """`accepted` are the files of the last policy that was adopted."""
    salvage, homes = Salvage(rejected.files), _homes(accepted)
    deleted = set() if rejected.fault else set(homes.values()) - {file.path for file in rejected.files}
    legible = salvage.legible | deleted
    tenants = {}
    for name, account in policy.tenants.items():
        is_legible = name in salvage.entries or homes[name] in legible
        keys = tuple(key for key in account.keys if not _is_revoked(key, salvage, is_legible))
        disabled = account.disabled or any(map(_is_suspended, salvage.entries.get(name, ())))
        if keys or not is_legible or salvage.mentions(name):
            tenants[name] = _changed(account, {"keys": keys, "disabled": disabled})
    # A copy would keep the cached fingerprint.
    fields: dict[str, Any] = {name: getattr(policy, name) for name in Policy.model_fields} | {"tenants": tenants}
    return Policy.model_construct(policy.model_fields_set, **fields)


def withdrawn(before: Policy, after: Policy) -> Iterator[str]:
    """Says in words what `withdraw` took away."""
    for name, account in before.tenants.items():
        left = after.tenants.get(name)
        if left is None:
            yield f"tenant {name} removed"
            continue
        if left.disabled and not account.disabled:
            yield f"tenant {name} disabled"
        yield from (f"key {key.id} of {name} revoked" for key in account.keys if key not in left.keys)


def _homes(files: Iterable[PolicyFile]) -> dict[str, Path]:
    document = Document(files)
    return {name: Path(document.locate(("tenants", name))[0].file) for name in document.data.get("tenants", ())}


def _is_revoked(key: ApiKey, salvage: Salvage, is_legible: bool) -> bool:
    return key.digest not in salvage.digests and (is_legible or tombstone_of(key.digest) in salvage.digests)


def _is_suspended(entry: object) -> bool:
    if isinstance(entry, dict) and "disabled" in entry:
        with suppress(ValidationError):
            return TenantPolicy(disabled=entry["disabled"]).disabled
    return False


def _changed(account: TenantPolicy, fields: Mapping[str, object]) -> TenantPolicy:
    """A field that is set to the value that it already had would still change the fingerprint."""
    return account.model_copy(update={name: new for name, new in fields.items() if new != getattr(account, name)})
