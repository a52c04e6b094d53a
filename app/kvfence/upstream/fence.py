"""Keeps a tenant's prompt from meeting anyone else's in the engine's caches."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import orjson

from kvfence.protocol.call import Call
from kvfence.protocol.engines import Engine, Fence
from kvfence.protocol.reading import Json, Media
from kvfence.tenancy.keys import mac


@dataclass(frozen=True, slots=True)
class Fenced:
    """A request as the upstream gets it."""

    route: str
    body: Json
    payload: bytes
    secrets: Sequence[str]
    """What the gateway added, which an error must not quote to the client."""
    headers: Mapping[str, str] = field(default_factory=dict)

    def with_secret_header(self, name: str, value: str) -> Self:
        return replace(self, secrets=[*self.secrets, value], headers={**self.headers, name: value})


def fence(call: Call, wanted: Sequence[int], engine: Engine, salt: str) -> Fenced:
    if engine.takes_media_ids:
        _name_media(call.reading.media, salt)
    body, secret = call.api.outbound(call.body, wanted), salt
    match engine.fence_for(call.api.fenced_as):
        case Fence.SALT:
            body["cache_salt"] = salt
        case Fence.NO_CACHE:
            body["cache_prompt"] = False
        case Fence.MARKER:
            # The model can repeat the marker, so it is a one-way function of the salt, and tells nothing of it.
            secret = _derived(salt, b"marker")
            call.api.mark(body, f"[{secret}]\n")
    if engine.routing_field and call.api.generates:
        body[engine.routing_field] = _derived(salt, b"routing")
    return Fenced(call.api.route, body, orjson.dumps(body), [secret, *call.added_text], call.headers)


def _name_media(media: Sequence[Media], salt: str) -> None:
    """vLLM's media caches ignore the salt, and go by this id in place of the content's hash."""
    for item in media:
        if item.part is not None:
            # What is behind a URL can change, so it is never the same twice.
            content = os.urandom(16) if item.fetched else item.source.read().encode()
            item.part["uuid"] = _derived(salt, b"media", content)


def _derived(salt: str, *parts: bytes) -> str:
    return mac(salt.encode(), *parts)[:16].hex()
