"""The audit log: one JSON line for each request, and for each change that an auditor would ask about."""

import os
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import orjson

from kvfence.sanitize.sanitizer import Finding
from kvfence.telemetry.chain import AuditChain
from kvfence.telemetry.logs import Log
from kvfence.telemetry.sink import LineSink

FORMAT_VERSION = 1
MAX_FINDINGS = 32
MAX_CLIENT_ID_CHARS = 128
CLIENT_LEFT = 499


@dataclass(slots=True)
class Measurements:
    """Per-request data for metrics and traces that is not in the audit log. Timestamps are from `perf_counter`."""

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
    ended: datetime = datetime.min
    """The record's `time`, once it has been written."""


@dataclass
class AuditRecord:
    """The server fills in who asked and how it ended, and `StepResults.add_to` the rest."""

    request_id: str = field(default_factory=lambda: "req_" + secrets.token_hex(12))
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
    estimated: bool = False
    ttl_seconds: int | None = None
    scope: str | None = None
    policy: str | None = None
    measurements: Measurements = field(default_factory=Measurements)


class AuditLog:
    def __init__(self, path: Path | None, log: Log, signing_seeds: Sequence[bytes]) -> None:
        self._replica = f"{socket.gethostname()}:{os.getpid()}"
        self._sink = LineSink(path, log, AuditChain(signing_seeds, self._event_line))

    @property
    def dropped(self) -> int:
        return self._sink.dropped

    @property
    def is_failing(self) -> bool:
        return self._sink.is_failing

    def request(self, record: AuditRecord) -> None:
        record.measurements.ended = now = datetime.now(UTC)
        line = {**self._head("request", now), **vars(record), "findings": record.findings[:MAX_FINDINGS]}
        line["duration_ms"] = round((time.perf_counter() - line.pop("measurements").started) * 1000, 2)
        self._sink.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z))

    def event(self, name: str, /, **fields: object) -> None:
        """Any thread may call this."""
        self._sink.write(self._event_line(name, **fields) + b"\n")

    def _event_line(self, name: str, /, **fields: object) -> bytes:
        return orjson.dumps(self._head(name, datetime.now(UTC)) | fields, option=orjson.OPT_UTC_Z)

    def _head(self, event: str, now: datetime) -> dict[str, object]:
        return {"event": event, "v": FORMAT_VERSION, "time": now, "replica": self._replica}

    def close(self) -> None:
        self._sink.close()
