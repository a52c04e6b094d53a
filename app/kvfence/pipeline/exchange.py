"""One authenticated request, as the door hands it to the pipeline."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from kvfence.pipeline.snapshot import Snapshot
from kvfence.telemetry.audit import AuditRecord
from kvfence.tenancy.identity import Identity
from kvfence.tenancy.memory import Reservation
from kvfence.tenancy.tenant import Tenant


class Responder(Protocol):
    headers: dict[str, str]
    """Sent with whatever comes first: an answer, a stream or an error."""

    def keep_alive(self) -> None:
        """From now on, a stream's silences are filled with comments. The first one commits the reply to status 200."""

    async def send_json(self, body: bytes) -> None:
        """Returns once the client has taken nearly all of it."""

    async def send_json_part(self, part: bytes, last: bool = False) -> None:
        """Sends it as it is."""

    async def send_events(self, events: bytes, last: bool = False) -> None:
        """Waits while the client is behind."""


class RequestBody(Protocol):
    size: int | None
    """As its head declares it."""

    async def read(self, memory: Reservation) -> bytearray:
        """Reserves memory for it first."""


class Exchange(NamedTuple):
    snapshot: Snapshot
    identity: Identity
    headers: Mapping[str, str]
    record: AuditRecord
    responder: Responder

    @property
    def tenant(self) -> Tenant:
        return self.identity.tenant
