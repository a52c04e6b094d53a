"""Reads what can still be read of a policy that has a mistake in it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvfence.errors import ConfigError
from kvfence.policy.document import Document
from kvfence.policy.files import PolicyFile
from kvfence.policy.models import Policy
from kvfence.policy.syntax import parse

_SECTION_START = re.compile(r"^(?=[A-Za-z_][\w-]*:)", re.MULTILINE)
_COMMENT = re.compile(r"(?<!\S)#.*")
_HEX_DIGEST = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")


def tombstone_of(digest: str) -> str:
    """Stands in for a revoked digest that cannot be taken out of its list. It keeps the id, and matches no key."""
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


class Salvage:
    """The tenants and digests that the files mention. Nothing here has been validated, so it may grant nothing."""

    def __init__(self, files: Iterable[PolicyFile]) -> None:
        self.entries: dict[str, list[Any]] = {}
        """Each tenant's entries, of which a mistake may have made several."""
        self.digests: set[str] = set()
        self.legible: set[Path] = set()
        """The files whose `tenants` section could be read. An empty one is more likely a failed write than a wish."""
        self._names: set[str] = set()
        self._illegible_text = ""
        for file in files:
            self._add(file)

    def mentions(self, tenant: str) -> bool:
        """A tenant that is only indented wrongly is still mentioned."""
        return tenant in self._names or bool(re.search(rf"(?<!\w){re.escape(tenant)}\W?:", self._illegible_text))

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
            self.legible.add(file.path)
        for name, entry in tenants.items() if isinstance(tenants, dict) else ():
            self.entries.setdefault(name, []).append(entry)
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
