"""Takes a key out of a policy that has a mistake elsewhere."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from kvfence.errors import ConfigError
from kvfence.policy import splice
from kvfence.policy.document import Document
from kvfence.policy.files import PolicyFile
from kvfence.policy.salvage import digests_in, parsable_part, tombstone_of
from kvfence.policy.syntax import parse


def digest_with_id(digests: Iterable[str], key_id: str) -> str:
    """Takes a key's id or its whole digest."""
    wanted = "sha256:" + key_id.strip().lower().removeprefix("sha256:")
    found = [digest for digest in digests if wanted in (digest, digest[:-52])]
    if not found:
        raise ConfigError("No key has that id. `kvfence key list` shows the ids.")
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
