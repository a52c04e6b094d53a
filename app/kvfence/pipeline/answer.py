"""The vet step: splits the engine's answer into the units that the cache stores, and asks whether it may be stored."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.jsontext import dump
from kvfence.cache.lookup import CacheReason, why_not_stored
from kvfence.pipeline.context import Responder
from kvfence.pipeline.marker_removal import MarkerRemover
from kvfence.pipeline.plan import PreparedRequest
from kvfence.pipeline.results import UpstreamCall
from kvfence.resources.memory import MemoryLease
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


NO_ANSWER = Answer()


class Exchange(NamedTuple):
    """One request's side of a call to the engine."""

    request: PreparedRequest
    memory: MemoryLease
    responder: Responder
    will_store: bool
    upstream_call: UpstreamCall


class ReplyReader(ABC):
    """Reads one reply of the upstream, and keeps `upstream_call` up to date with the tokens that it has used."""

    def __init__(
        self, exchange: Exchange, reply: UpstreamReply, sent_body: Json, marker_remover: MarkerRemover | None
    ) -> None:
        self.request, self.memory, self.responder, self.will_store, self.upstream_call = exchange
        self.reply = reply
        self.sent_body = sent_body
        self.marker_remover = marker_remover

    @abstractmethod
    async def read(self) -> Answer: ...

    def vet(self, whole: Json) -> Answer:
        units = self._units(whole)
        if self.marker_remover and any(map(self.marker_remover.is_in, units)):
            whole = self.marker_remover.restored(whole)
            units = self._units(whole)
        sanitizer = self.request.plan.sanitizer
        return Answer(units, why_not_stored(self.request.call, sanitizer, whole, self.sent_body, self.will_store))

    def _units(self, whole: Json) -> tuple[bytes, ...]:
        return tuple(map(dump, self.request.call.api.split(whole, self.sent_body)))
