"""The vet step: splits the engine's answer into the units that the cache stores, and asks whether it may be stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.json_pieces import dump_to_keep
from kvfence.cache.lookup import CacheReason, why_not_stored
from kvfence.pipeline.context import Responder
from kvfence.pipeline.intake import PreparedRequest
from kvfence.pipeline.results import UpstreamCall
from kvfence.upstream.client import UpstreamReply

REPLY_WAIT_SECONDS = 60
"""A reply may wait longer for memory than a request, since the engine's work is done."""
REPLY_COPIES = 3
"""A reply that is held whole is in memory as it came, as it is stored, and as it is sent."""


class Answer(NamedTuple):
    units: tuple[bytes, ...] = ()
    """The answer to each unit that was asked for, if it was assembled."""
    flaw: CacheReason | None = None
    """Why it cannot be stored."""
    ending: bytes | None = None
    """The end of a relayed reply, held back until the answer is stored, so that an immediate repeat is a hit."""


def vet(request: PreparedRequest, whole: Json | None, sent: Json, will_store: bool, is_lossy: bool = False) -> Answer:
    units = () if whole is None else tuple(map(dump_to_keep, request.call.api.split(whole, sent)))
    sanitizer = request.sanitizer if will_store else None
    return Answer(units, why_not_stored(request.call, sanitizer, whole, sent, is_lossy))


@dataclass(eq=False)
class ReplyReader(ABC):
    """Reads one reply of the upstream, and keeps `result` up to date with the tokens that it has used."""

    reply: UpstreamReply
    responder: Responder
    request: PreparedRequest
    sent: Json
    will_store: bool
    result: UpstreamCall

    @abstractmethod
    def __post_init__(self) -> None: ...

    @abstractmethod
    async def read(self) -> Answer: ...
