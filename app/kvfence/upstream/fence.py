"""Keeps each tenant's prompts apart from other tenants' in the engine's caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from kvfence.apis.call import ApiCall
from kvfence.apis.content import Json
from kvfence.apis.engines import Engine, Fence
from kvfence.apis.jsontext import dump
from kvfence.auth.keys import mac
from kvfence.errors import BadRequestError
from kvfence.upstream.media import name_media


@dataclass(slots=True)
class IsolatedRequest:
    """A fenced request, as it is sent to the upstream."""

    route: str
    body: Json
    payload: bytes
    secrets: Sequence[str]
    """What the gateway added, which an error must not quote to the client."""
    headers: Mapping[str, str] = field(default_factory=dict)
    marker: str | None = field(default=None, repr=False)
    """The marker's digits, if the model may repeat them."""
    call_id: str = field(default="", repr=False)
    """It is set if the request may read public prefixes."""

    def with_secret_header(self, name: str, value: str) -> Self:
        return replace(self, secrets=[*self.secrets, value], headers={**self.headers, name: value})

    def with_body(self, body: Json) -> Self:
        return replace(self, body=body, payload=dump(body))


def fence(
    call: ApiCall, wanted: Sequence[int], engine: Engine, salt: str, marked: bool, call_id: str = ""
) -> IsolatedRequest:
    """Applies the engine's own fence, if it has one on this route, and a marker too if asked.

    With `call_id`, the salt gets a suffix by which the vLLM plugin lets it read public prefixes. That is not hashed.
    """
    if engine.takes_media_ids:
        name_media(call.content.media, salt)
    body, secrets, headers = call.api.outbound(call.body, wanted), [salt, *call.added_text], call.headers
    match engine.fence_for(call.api.fenced_as):
        case Fence.SALT:
            body["cache_salt"] = f"{salt}-p{call_id}" if call_id else salt
            if engine.salt_header:
                headers = {**headers, engine.salt_header: salt}
        case Fence.NO_CACHE:
            body["cache_prompt"] = False
    if marker := _marker(salt) if marked else None:
        secrets.append(marker)
        call.api.mark(body, f"[{marker}]\n")
    if engine.routing_field and call.api.generates:
        body[engine.routing_field] = _derived(salt, b"routing")
    repeatable = marker if call.api.generates else None
    return IsolatedRequest(call.api.route, body, dump(body), secrets, headers, repeatable, call_id)


def why_no_marker_fits(call: ApiCall) -> str | None:
    if call.api.verbatim:
        return "A marker would change this result."
    try:
        call.api.mark(dict(call.body), "")
    except BadRequestError as refusal:
        return f"No marker fits beside '{refusal.param}'."
    return None


def _marker(salt: str) -> str:
    """The model can repeat the marker, so it is a one-way function of the salt, and tells nothing of it.

    No JSON number or escape starts with `c`, so taking a repeat out of a tool's arguments leaves them valid.
    """
    return "c" + _derived(salt, b"marker")[1:]


def _derived(salt: str, *parts: bytes) -> str:
    return mac(salt.encode(), *parts)[:16].hex()
