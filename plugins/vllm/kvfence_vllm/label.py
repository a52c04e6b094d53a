"""What the gateway says about a request, in the end of its cache salt."""

import math
import re
import secrets
import time
from typing import NamedTuple

# Some of vLLM's schedulers put text of their own before the salt, and one connector quotes it in JSON.
_LABELLED_SALT = re.compile(r'[0-9a-f]{64}-kvf1-([0-9a-f]{16})-([1-9]\d{0,6})-(\d{1,10})-(\d{1,11})(\Z|")', re.ASCII)
_CALL_ID = re.compile(r"(?<=\d)-p([\w-]{9})\Z", re.ASCII)
"""With this after its label, a request may read public prefixes. It is no part of the salt."""
_UNSALTED_PARTITION, PUBLIC_PARTITION, CANARY_PARTITION = "f" * 16, "e" * 16, "0" * 16


class Label(NamedTuple):
    partition: str
    """An opaque id of the tenant."""
    weight: int
    """In thousandths."""
    reserved_tokens: int
    """The size of a hard partition, or 0 for a tenant that shares the pool."""
    expires: float
    """The Unix time at which the gateway stops using this salt."""


UNLABELLED = Label("unlabelled", 1000, 0, math.inf)
"""Requests with any other salt, or none, are one tenant between them."""


def label_of(salt: str | None) -> Label:
    match = _LABELLED_SALT.search(salt or "")
    return Label(match[1], int(match[2]), int(match[3]), int(match[4])) if match else UNLABELLED


def call_id_of(salt: str | None) -> str | None:
    match = _CALL_ID.search(salt or "")
    return match[1] if match and label_of(match.string[: match.start()]) is not UNLABELLED else None


def new_salt(partition: str, expires: int) -> str:
    return f"{secrets.token_hex(32)}-kvf1-{partition}-1000-0-{expires}"


class SaltWatch:
    """Fails closed. Once a gateway uses the engine, a request with no salt may be a tenant's, stripped by a router."""

    def __init__(self) -> None:
        self.unsalted_requests = 0
        self.unsalted_at: float | None = None
        self._has_seen_label = False

    def salt_for(self, salt: str | None) -> str | None:
        """Returns the salt to use. In place of none, that is one which has expired and which nobody else has."""
        if salt and call_id_of(salt):
            salt = _CALL_ID.sub("", salt)
        if salt or not self._has_seen_label:
            self._has_seen_label = self._has_seen_label or label_of(salt) is not UNLABELLED
            return salt
        self.unsalted_requests += 1
        self.unsalted_at = time.time()
        return new_salt(_UNSALTED_PARTITION, 0)
