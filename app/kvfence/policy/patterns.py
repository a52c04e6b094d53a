"""Names with `*` wildcards, as the policy writes models and hosts."""

from collections.abc import Collection
from fnmatch import fnmatchcase


def matches_any(name: str, patterns: Collection[str]) -> bool:
    return "*" in patterns or name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
