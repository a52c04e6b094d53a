"""Adds and revokes keys. An edit of a valid policy is saved only if the result differs by exactly that key."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from kvfence.errors import ConfigError
from kvfence.policy import splice
from kvfence.policy.advice import dotted
from kvfence.policy.budgets import unpriced_budgets
from kvfence.policy.document import Document, parse
from kvfence.policy.files import PolicyFile, locked, read_contents, read_files, save
from kvfence.policy.loader import policy_from
from kvfence.policy.models import ApiKey, KeyDigest, OperatorPolicy, Policy, TenantPolicy
from kvfence.policy.withdrawal import PartialPolicy, digests_in, parsable_part, tombstone_of


class UnknownKeyError(ConfigError):
    """The files have no key with that id."""


def add_key(
    path: Path, tenant: str, digest: str, name: str | None = None, expires: str | None = None, **rights: Any
) -> bool:
    """Adds a key to the policy's files, and returns whether the tenant had to be added too."""
    given = {"digest": digest, "name": name, "expires": expires, **rights}
    fields = {field: value for field, value in given.items() if value is not None}
    item = _flow(fields if len(fields) > 1 else digest)
    read_files(path)  # A missing policy is better explained by its reader than by the lock.
    with locked(path):
        files = read_files(path)
        policy = policy_from(files)
        file, root = _document_of(tenant, files)
        edited = file.with_text(splice.append(file.text, root, ("tenants", tenant, "keys"), item))
        keys = (*policy.tenants.get(tenant, TenantPolicy()).keys, ApiKey.model_validate(fields))
        expected = _with_keys(policy, tenant, keys)
        for place, advice in unpriced_budgets(expected):
            raise ConfigError(f"Nothing was changed, because {dotted(place)} {advice}.")
        _save_if_exact(edited, files, expected, tenant)
    return tenant not in policy.tenants


def _flow(value: object) -> str:
    """Writes a value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{field}: {_flow(item)}" for field, item in value.items() if item is not None) + "}"
    return "[" + ", ".join(map(_flow, value)) + "]" if isinstance(value, list) else splice.quoted(str(value))


def add_operator_key(
    path: Path, operator: str, digest: str, expires: str | None, role: str | None, tenants: Sequence[str]
) -> None:
    """Adds a key, and the operator if it is new. One that exists keeps its rights, so `role` must then agree."""
    fields = {"digest": digest, "expires": expires}
    item = json.dumps(fields) if expires else splice.quoted(digest)
    rights = {"role": role, **({"tenants": tenants} if tenants else {})}
    read_files(path)
    with locked(path):
        files = read_files(path)
        policy = policy_from(files)
        old = policy.operators.get(operator)
        if old is None and role is None:
            raise ConfigError(f"There is no operator {operator}. To add it, give --role viewer, manager or admin.")
        if old and role and (old.role, set(old.tenants)) != (role, set(tenants)):
            raise ConfigError(f"{operator} has other rights already. Leave out --role, or change them in the policy.")
        file, root = _document_of(operator, files, "operators")
        edited = file.with_text(splice.append(file.text, root, ("operators", operator, "keys"), item))
        if old is None:
            edited = _with_rights(edited, operator, rights)
        entry = old or OperatorPolicy.model_validate(rights)
        entry = entry.model_copy(update={"keys": (*entry.keys, KeyDigest.model_validate(fields))})
        expected = policy.model_copy(update={"operators": {**policy.operators, operator: entry}})
        _save_if_exact(edited, files, expected, operator)


def _with_rights(file: PolicyFile, operator: str, rights: Mapping[str, object]) -> PolicyFile:
    for name, value in reversed(list(rights.items())):
        root = _document_of(operator, [file], "operators")[1]
        if entry := root and splice.node_at(root, ("operators", operator)):
            file = file.with_text(splice.prepend(file.text, entry, f"{name}: {json.dumps(value, ensure_ascii=False)}"))
    return file


def revoke_key(path: Path, key_id: str) -> str | None:
    """Revokes a key by its id or whole digest. Returns its owner, or None if a mistake in the policy hides that."""
    if not read_contents(path).files:
        read_files(path)
    with locked(path):
        files, fault = read_contents(path)
        try:
            policy = policy_from(files)
        except ConfigError:
            return _revoke_despite_mistakes(files, key_id, fault)
        return _revoke_despite_mistakes(files, key_id, fault) if fault else _revoke_exactly(files, policy, key_id)


def _revoke_exactly(files: Sequence[PolicyFile], policy: Policy, key_id: str) -> str:
    places = {key.digest: place for place, key in policy.placed_keys()}
    section, name, _, index = places[digest_with_id(places, key_id)]
    file, root = _document_of(name, files, section)
    node = splice.node_at(root, (section, name, "keys")) if root else None
    edited = file.with_text(splice.remove(file.text, node, index)) if node else file
    keys = getattr(policy, section)[name].keys
    _save_if_exact(edited, files, _with_keys(policy, name, keys[:index] + keys[index + 1 :], section), name)
    return name if section == "tenants" else f"the operator {name}"


def _revoke_despite_mistakes(files: Sequence[PolicyFile], key_id: str, fault: str | None) -> str | None:
    salvage = PartialPolicy(files)
    try:
        digest = digest_with_id(salvage.digests, key_id)
    except ConfigError as error:
        raise type(error)(f"{error} {fault}" if fault else str(error)) from None
    edits = [edited for file in files if (edited := without_key(file, digest)) != file]
    if not edits:
        raise ConfigError("Nothing was changed, because that key's digest is not written plainly. Remove it by hand.")
    for edited in edits:
        save(edited)
    return next((name for name, entries in salvage.entries.items() if digest in str(entries).lower()), None)


def _document_of(
    name: str, files: Sequence[PolicyFile], section: str = "tenants"
) -> tuple[PolicyFile, yaml.Node | None]:
    """The document that defines the entry, else the first with its section, else the first."""
    documents = [(file, root) for file in files for root in parse(file)]
    for path in ((section, name), (section,), ()):
        for file, root in documents:
            if splice.node_at(root, path):
                return file, root
    return files[0], None


def _with_keys(policy: Policy, name: str, keys: tuple[KeyDigest, ...], section: str = "tenants") -> Policy:
    entries = getattr(policy, section)
    entry = entries.get(name, TenantPolicy()).model_copy(update={"keys": keys})
    return policy.model_copy(update={section: {**entries, name: entry}})


def _save_if_exact(edited: PolicyFile, files: Sequence[PolicyFile], expected: Policy, tenant: str) -> None:
    result = None
    with suppress(ConfigError):
        result = policy_from(edited if file.path == edited.path else file for file in files)
    if result != expected:
        raise ConfigError(
            f"{edited.path}: nothing was changed, because the keys of {tenant} cannot be edited alone. "
            "Give it a `keys:` list of its own, which no anchor or alias shares, and try again."
        )
    save(edited)


def digest_with_id(digests: Iterable[str], key_id: str) -> str:
    """Returns the one digest that matches `key_id`, which is a key's id or its whole digest."""
    wanted = "sha256:" + key_id.strip().lower().removeprefix("sha256:")
    found = [digest for digest in digests if wanted in (digest, digest[:-52])]
    if not found:
        raise UnknownKeyError("No key has that id. `kvfence key list` shows the ids.")
    if len(found) > 1:
        raise ConfigError("Several keys have that id. Give the whole digest instead.")
    return found[0]


def without_key(file: PolicyFile, digest: str) -> PolicyFile:
    """Removes the key from its list where that can be done exactly, and else overwrites it with its tombstone."""
    with suppress(ConfigError):
        if edited := _spliced(file, digest):
            return edited
    pattern, tombstone = digest.removeprefix("sha256:"), tombstone_of(digest).removeprefix("sha256:")
    return file.with_text(re.sub(pattern, tombstone, file.text, flags=re.IGNORECASE))


def _spliced(file: PolicyFile, digest: str) -> PolicyFile | None:
    part, _ = parsable_part(file)
    expected = Document([part]).data
    for tenant, keys, index in _places(part, digest):
        edited = file.with_text(splice.remove(file.text, keys, index))
        result = Document([parsable_part(edited)[0]]).data
        is_alone = _apart_from_keys(result, tenant) == _apart_from_keys(expected, tenant)
        if is_alone and digests_in(edited.text) == digests_in(file.text) - {digest} != digests_in(file.text):
            return edited
    return None


def _places(file: PolicyFile, digest: str) -> Iterator[tuple[str, yaml.Node, int]]:
    """Each tenant that lists the digest, with its list and the digest's place in it."""
    for root in parse(file):
        tenants = splice.node_at(root, ("tenants",))
        for name, entry in tenants.value if isinstance(tenants, yaml.MappingNode) else ():
            if (keys := splice.node_at(entry, ("keys",))) is None:
                continue
            for index, item in enumerate(keys.value if isinstance(keys, yaml.SequenceNode) else [keys]):
                if digest in digests_in(file.text[item.start_mark.index : item.end_mark.index]):
                    yield name.value, keys, index


def _apart_from_keys(data: dict[str, Any], tenant: str) -> dict[str, Any]:
    tenants = data.get("tenants")
    if not isinstance(tenants, dict) or not isinstance(tenants.get(tenant), dict):
        return data
    return {**data, "tenants": {**tenants, tenant: {**tenants[tenant], "keys": None}}}
