"""What happens to a field that kvfence knows and does not forward, and why."""

from enum import Enum
from typing import NamedTuple

OUTSIDE = "the gateway carries only what is in the request: no server-side tools, files or stored items"
STORED = "it can name something that another tenant stored"
ACCOUNT = "it acts on the provider's account, which all tenants share"
REPLY_ONLY = "it is part of a reply that an SDK sends back, and no engine reads it"


class Treatment(Enum):
    IGNORED = "ignored"
    """It cannot change the answer."""
    NAMED = "named"
    """It is left out, and named in `X-Kvfence-Dropped`."""
    REFUSED = "refused"


class Omission(NamedTuple):
    treatment: Treatment
    reason: str
    liftable: bool
    """The policy's `extra_fields` can have it forwarded."""


def ignored(reason: str, *names: str, liftable: bool = True) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.IGNORED, reason, liftable))


def named(reason: str, *names: str) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.NAMED, reason, liftable=True))


def refused(reason: str, *names: str) -> dict[str, Omission]:
    return dict.fromkeys(names, Omission(Treatment.REFUSED, reason, liftable=False))


GATEWAYS_MEDIA_ID = ignored("the gateway sets a media id of its own", "uuid", liftable=False)
