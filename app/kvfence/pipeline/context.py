"""One authenticated request, as the server hands it to the pipeline."""

from collections.abc import Awaitable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from kvfence.auth.identity import Identity
from kvfence.auth.tenant import Tenant
from kvfence.limits.quota import QuotaLease
from kvfence.pipeline.results import StepResults
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.resources.memory import MemoryLease


class Responder(Protocol):
    def keep_alive(self) -> None:
        """From now on, a stream's silences are filled with comments. The first one commits the reply to status 200."""

    async def send_json(self, body: bytes) -> None:
        """Returns once the client has taken nearly all of it."""

    async def send_json_part(self, part: bytes, last: bool = False) -> None:
        """Sends a piece of a relayed reply, whose edits have been turned back already."""

    def send_events(self, events: bytes, last: bool = False) -> Awaitable[None]:
        """Takes whole events, and waits while the client is behind."""


class RequestBody(Protocol):
    size: int | None
    """The Content-Length, or None for a chunked or compressed body."""

    async def read(self, memory: MemoryLease) -> bytes:
        """Reserves more memory as it goes, if its size was not known."""


class Admitted(Struct, frozen=True):
    """What admission has granted to one request. All of it is given back when the request ends."""

    body: RequestBody
    memory: MemoryLease
    quota: QuotaLease


class RequestContext(Struct, frozen=True):
    snapshot: PolicySnapshot
    identity: Identity
    headers: Mapping[str, str]
    request_id: str
    results: StepResults
    responder: Responder
    client: AbstractContextManager[None]
    """Cancels its block when the client hangs up."""

    @property
    def tenant(self) -> Tenant:
        return self.identity.tenant
