"""Takes from the policy in force the access that a rejected policy plainly withdraws. It never grants any.

A mistake must not lock a tenant out, so something that is absent counts as removed only if the place where it stood can
be read, and it is mentioned nowhere else. An operator gets less of that doubt, since no traffic depends on one.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from kvfence.errors import ConfigError
from kvfence.policy.document import Document, parse
from kvfence.policy.files import PolicyContents, PolicyFile
from kvfence.policy.models import ROLES, KeyDigest, OperatorPolicy, Policy, TenantPolicy

_SECTION_START = re.compile(r"^(?=[A-Za-z_][\w-]*:)", re.MULTILINE)
_COMMENT = re.compile(r"(?<!\S)#.*")
_HEX_DIGEST = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")


def tombstone_of(digest: str) -> str:
    """Returns a stand-in for a revoked digest that cannot be removed. It keeps the id, and matches no key."""
    return digest[:-52] + "0" * 52


def digests_in(text: str) -> set[str]:
    """Every digest outside a comment, wherever it stands, so that a typo beside a key does not hide it."""
    return {f"sha256:{found}" for found in _HEX_DIGEST.findall(_COMMENT.sub("", text).lower())}


def parsable_part(file: PolicyFile) -> tuple[PolicyFile, str]:
    """Returns the file with spaces in place of each section that is not valid YAML, and the text of those sections."""
    if _parses(file):
        return file, ""
    sections = [(text, _parses(file.with_text(text))) for text in _SECTION_START.split(file.text)]
    kept = "".join(text if is_valid else re.sub(r"[^\r\n]", " ", text) for text, is_valid in sections)
    return file.with_text(kept), "".join(text for text, is_valid in sections if not is_valid)


class PartialPolicy:
    """The tenants and digests that the files mention. Nothing here has been validated, so it may grant nothing."""

    def __init__(self, files: Iterable[PolicyFile]) -> None:
        self.entries: dict[str, list[Any]] = {}
        """Each tenant's entries, of which a mistake may have made several."""
        self.operators: dict[str, object] = {}
        self.digests: set[str] = set()
        self.parsed_files: set[str] = set()
        """The files whose `tenants` section could be read. Empty files, probably failed writes, are left out."""
        self._names: set[str] = set()
        self._illegible_text = ""
        for file in files:
            self._add(file)

    def mentions(self, tenant: str) -> bool:
        """Whether the files still name the tenant, even if wrongly indented or in a section that does not parse."""
        return tenant in self._names or self.is_illegible(tenant)

    def is_illegible(self, name: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(name)}\W?:", self._illegible_text))

    def _add(self, file: PolicyFile) -> None:
        self.digests |= digests_in(file.text)
        part, left_out = parsable_part(file)
        try:
            sections = Document([part]).data
        except ConfigError:
            sections, left_out = None, file.text
        self._illegible_text += _COMMENT.sub("", left_out) + "\n"
        tenants = sections.get("tenants") if sections else None
        if isinstance(tenants, dict):
            self.parsed_files.add(str(file.path))
        for name, entry in tenants.items() if isinstance(tenants, dict) else ():
            self.entries.setdefault(name, []).append(entry)
        if sections and isinstance(operators := sections.get("operators"), dict):
            self.operators |= operators
        # An entry left behind in `cache_policy` is the usual mistake of removing a tenant, and does not keep it.
        unknown = {name: value for name, value in (sections or {}).items() if name not in Policy.model_fields}
        for word in _words([tenants, unknown]):
            self._names.add(word)
            self.digests |= digests_in(word)


def _parses(file: PolicyFile) -> bool:
    with suppress(ConfigError):
        parse(file)
        return True
    return False


def _words(value: object) -> Iterator[str]:
    """Every key and every scalar, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _words(item)


def withdraw(policy: Policy, tenant_files: Mapping[str, str], rejected: PolicyContents) -> Policy:
    """`tenant_files` has the file of each tenant of the last policy that was adopted."""
    salvage = PartialPolicy(rejected.files)
    deleted = set() if rejected.fault else set(tenant_files.values()) - {str(file.path) for file in rejected.files}
    parsed_files = salvage.parsed_files | deleted
    tenants = {}
    for name, account in policy.tenants.items():
        is_legible = name in salvage.entries or tenant_files[name] in parsed_files
        keys = tuple(key for key in account.keys if not _is_revoked(key, salvage, is_legible))
        disabled = account.disabled or any(map(_is_suspended, salvage.entries.get(name, ())))
        if keys or not is_legible or salvage.mentions(name):
            tenants[name] = _changed(account, {"keys": keys, "disabled": disabled})
    # A copy would keep the cached fingerprint.
    fields: dict[str, Any] = {name: getattr(policy, name) for name in Policy.model_fields}
    fields |= {"tenants": tenants, "operators": dict(_operators_left(policy, salvage, bool(rejected.fault)))}
    narrowed = Policy.model_construct(policy.model_fields_set, **fields)
    narrowed._had_confined_operator = policy.confines_operators
    return narrowed


def _operators_left(policy: Policy, salvage: PartialPolicy, is_partial: bool) -> Iterator[tuple[str, OperatorPolicy]]:
    """One whose own entry has the mistake is left out, since the edit may have been meant to lower its role."""
    for name, old in policy.operators.items():
        if name in salvage.operators:
            with suppress(ValidationError):
                if both := _common_to(old, OperatorPolicy.model_validate(salvage.operators[name])):
                    yield name, both
        elif is_partial or salvage.is_illegible(name):
            keys = tuple(key for key in old.keys if not _is_revoked(key, salvage, not is_partial))
            yield name, old if keys == old.keys else old.model_copy(update={"keys": keys})


def _common_to(old: OperatorPolicy, new: OperatorPolicy) -> OperatorPolicy | None:
    tenants = tuple(one for one in old.tenants or new.tenants if one in (new.tenants or old.tenants))
    if not tenants and (old.tenants or new.tenants):
        return None
    both = OperatorPolicy.model_construct(
        role=min(old.role, new.role, key=ROLES.index),
        keys=tuple(key for key in old.keys if (key.digest, key.expires) in {(k.digest, k.expires) for k in new.keys}),
        groups=tuple(group for group in old.groups if group in new.groups),
        tenants=tenants,
    )
    return old if both.model_dump() == old.model_dump() else both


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
    for name, entry in before.operators.items():
        if after.operators.get(name) is not entry:
            yield f"operator {name} {'narrowed' if name in after.operators else 'removed'}"


def _is_revoked(key: KeyDigest, salvage: PartialPolicy, is_legible: bool) -> bool:
    return key.digest not in salvage.digests and (is_legible or tombstone_of(key.digest) in salvage.digests)


def _is_suspended(entry: object) -> bool:
    if isinstance(entry, dict) and "disabled" in entry:
        with suppress(ValidationError):
            return TenantPolicy(disabled=entry["disabled"]).disabled
    return False


def _changed(account: TenantPolicy, fields: Mapping[str, object]) -> TenantPolicy:
    """Updates only the fields that differ, since setting a field to its current value could change the fingerprint."""
    return account.model_copy(update={name: new for name, new in fields.items() if new != getattr(account, name)})
