"""The audit log: one JSON line for each request, and for each change that an auditor would ask about."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import orjson
from msgspec import Struct, field
from msgspec.structs import astuple

from kvfence.sanitize.sanitizer import Finding
from kvfence.telemetry.chain import AuditChain
from kvfence.telemetry.logs import Log, describe_crash
from kvfence.telemetry.sink import LineSink

FORMAT_VERSION = 1
MAX_FINDINGS = 32
MAX_CLIENT_ID_CHARS = 128
CLIENT_LEFT = 499


class Measurements(Struct):
    """What the ledger, metrics and traces need, and the audit log lacks. Timestamps are from `perf_counter`."""

    started: float = field(default_factory=time.perf_counter)
    first_event: float | None = None
    queue_wait: float | None = None
    waiting_seconds: float = 0
    """Seconds spent waiting for the client, an identical request, the queue and the engine."""
    forwarded: tuple[float, float] | None = None
    evicted: int = 0
    met_broken_seal: bool = False
    traceparent: str = ""
    subject: str = ""
    """The tenant's name and incarnation."""
    alias_of: str | None = None
    """The engine's name for the model, if the request gave an alias."""
    key_name: str | None = None
    user: str | None = None
    """The person, only if the credential names one. It stays out of the audit log, which no erase can change."""
    cost: int | None = None
    """In units of 10^-12 of the currency. It is 0 for a hit, and None if the model has no price."""
    hold: "Callable[[AuditRecord], None] | None" = None
    """Takes the record for as long as its `public_tokens` are not known."""
    public_prefix: str = ""
    ended: datetime = datetime.min
    """The record's `time`. It is set when the record is reported, and so is `seconds`."""
    seconds: float = 0


class AuditRecord(Struct):
    """The server fills in who asked and how it ended, and `StepResults.add_to` the rest."""

    request_id: str = field(default_factory=lambda: "req_" + os.urandom(12).hex())
    client_request_id: str | None = None
    client_address: str | None = None
    tenant: str | None = None
    key_id: str | None = None
    route: str | None = None
    model: str | None = None
    upstream: str | None = None
    status: int = CLIENT_LEFT
    upstream_status: int | None = None
    grpc_status: str | None = None
    error: str | None = None
    cache: str | None = None
    cache_reason: str | None = None
    stored_by: str | None = None
    findings: Sequence[Finding] = ()
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    public_tokens: int | None = None
    estimated: bool = False
    ttl_seconds: int | None = None
    scope: str | None = None
    policy: str | None = None
    measurements: Measurements = field(default_factory=Measurements)


_RequestLine = msgspec.defstruct(
    "_RequestLine", ["event", "v", "time", "replica", *AuditRecord.__struct_fields__[:-1], "duration_ms"], gc=False
)
"""A record as the log has it. `duration_ms` takes the place of its last field, the measurements."""


class AuditLog:
    def __init__(
        self, path: Path | None, log: Log, signing_seeds: Sequence[bytes], catch_up: Callable[[], None] = lambda: None
    ) -> None:
        """`catch_up` writes the requests that have ended, so that no event comes before one of them."""
        self._log = log
        self._catch_up = catch_up
        self._encode = msgspec.json.Encoder().encode
        self._replica = f"{socket.gethostname()}:{os.getpid()}"
        self._sink = LineSink(path, log, AuditChain(signing_seeds, self._event_line))

    @property
    def dropped(self) -> int:
        return self._sink.dropped

    @property
    def is_failing(self) -> bool:
        return self._sink.is_failing

    def requests(self, records: Iterable[AuditRecord]) -> list[AuditRecord]:
        """Returns the records that could be encoded. One that cannot be must not take other tenants' with it."""
        lines, encoded = [], []
        for record in records:
            try:
                lines.append(self._request_line(record))
                encoded.append(record)
            except (TypeError, ValueError) as error:
                self._log.error("request_crashed", request_id=record.request_id, **describe_crash(error))
        self._sink.write(*lines)
        return encoded

    def event(self, name: str, /, **fields: object) -> None:
        """Any thread may call this."""
        self._catch_up()
        self._sink.write(self._event_line(name, **fields))

    def _request_line(self, record: AuditRecord) -> bytes:
        measured = record.measurements
        line: Any = _RequestLine("request", FORMAT_VERSION, measured.ended, self._replica, *astuple(record))
        line.findings = record.findings[:MAX_FINDINGS]
        line.duration_ms = round(measured.seconds * 100_000) / 100
        return self._encode(line) + b"\n"

    def _event_line(self, name: str, /, **fields: object) -> bytes:
        head = {"event": name, "v": FORMAT_VERSION, "time": datetime.now(UTC), "replica": self._replica}
        return orjson.dumps(head | fields, option=orjson.OPT_UTC_Z) + b"\n"

    def close(self) -> None:
        self._sink.close()
