"""A public prefix as it is sent to an engine, and the salts that publish and read it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvfence.apis.base import Api, Usage
from kvfence.apis.call import ApiCall
from kvfence.apis.content import Json, RequestContent
from kvfence.auth.scope import labelled_salt
from kvfence.errors import UpstreamError
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.fence import fence
from kvfence.upstream.routing import Upstream

OWN_PARTITION = "0" * 16
"""To the vLLM plugin, the gateway's own calls are those of one more tenant."""
FAILURE_FIX = "See the engine's log. Check that the prefix fits --max-model-len, and that the engine takes its request."
ROOM_FIX = "Publish fewer or shorter prefixes, give the KV cache more memory, or lower vLLM's --max-model-len."
LENGTH_FIX = "Publish a longer opening, or remove the entry."
_CALL_ID_CHARS = 9


@dataclass(frozen=True, slots=True)
class PreparedPrefix:
    """One entry of `public_prefixes`, for one model of an engine."""

    name: str
    api: Api
    model: str
    id: str = ""
    """A digest of the route and the body, which every gateway arrives at."""
    body: Json = field(default_factory=dict, repr=False, compare=False)
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)
    refusal: str | None = None
    """Why it cannot be published here. It then has no id."""

    def call_with(self, body: Json) -> ApiCall:
        """The body has been prepared, and is not checked again."""
        return ApiCall(self.api, body, RequestContent(), self.headers, 0)


def new_ticket() -> str:
    """Returns a salt that publishes a prefix once it has been announced with it, and until then is like any other."""
    return labelled_salt(secrets.token_bytes(32), OWN_PARTITION, 0)


def new_call_id() -> str:
    return secrets.token_urlsafe(_CALL_ID_CHARS)[:_CALL_ID_CHARS]


async def send_prefix(
    client: UpstreamClient, upstream: Upstream, url: str, prefix: PreparedPrefix, salt: str, rank: int | None = None
) -> Usage:
    sent = fence(prefix.call_with(prefix.body), [0], upstream.engine, salt, marked=False)
    headers = sent.headers if rank is None else {**sent.headers, "x-data-parallel-rank": str(rank)}
    async with client.open(upstream, url + sent.route, sent.payload, sent.secrets, headers) as reply:
        answer = await reply.json()
    with ShapeChecked():
        return prefix.api.usage(answer)


def failure_of(error: UpstreamError) -> str:
    """Leaves out the engine's own words, which may quote the prompt."""
    return f"its call failed with status {error.upstream_status or error.status}"
