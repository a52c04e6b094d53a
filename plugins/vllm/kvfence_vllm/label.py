"""What the gateway says about a request, in the end of its cache salt."""

import math
import re
from typing import NamedTuple

_LABELLED_SALT = re.compile(r"[0-9a-f]{64}-kvf1-([0-9a-f]{16})-([1-9]\d{0,6})-(\d{1,10})-(\d{1,11})", re.ASCII)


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
    match = _LABELLED_SALT.fullmatch(salt or "")
    return Label(match[1], int(match[2]), int(match[3]), int(match[4])) if match else UNLABELLED
