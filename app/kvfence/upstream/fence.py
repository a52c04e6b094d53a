"""Keeps a tenant's prompt from meeting anyone else's in the engine's caches."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from kvfence.errors import BadRequestError
from kvfence.policy.patterns import matches_any
from kvfence.protocol.call import Call
from kvfence.protocol.reading import Json, Media
from kvfence.tenancy.keys import mac

# Stricter than any URL parser, so that the engine's cannot read another host out of it.
_PLAIN_URL = re.compile(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?(?:[/?]|\Z)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, slots=True)
class Fenced:
    """A request as the upstream gets it."""

    route: str
    body: Json
    payload: bytes
    secrets: Sequence[str]
    """What the gateway added, which an error must not quote to the client."""


def fence(call: Call, wanted: Sequence[int], salt: str) -> Fenced:
    for media in call.reading.media:
        # vLLM's media caches ignore the salt, and go by this id in place of the content's hash.
        # What is behind a URL can change, so it is never the same twice.
        content = os.urandom(16) if media.fetched else media.source.read().encode()
        media.part["uuid"] = mac(salt.encode(), content)[:16].hex()
    body = call.api.outbound(call.body, wanted)
    body["cache_salt"] = salt
    return Fenced(call.api.route, body, orjson.dumps(body), [salt, *call.added_text])


def require_allowed_hosts(media: Sequence[Media], hosts: Sequence[str]) -> None:
    for item in media:
        if not item.fetched:
            continue
        url = _PLAIN_URL.match(item.source.read())
        if not (url and matches_any(url[1].lower().strip("[]"), hosts)):
            path = item.source.path
            message = f"'{path}' is not on a host in this tenant's media_hosts. Send the media as a data: URL."
            raise BadRequestError("media_host_refused", message, path)
