"""What the steps of one request returned. The reply's headers and the audit record are both made from it."""

import time
from collections.abc import Callable, Mapping
from urllib.parse import quote

from msgspec import Struct, field

from kvfence.apis.base import Usage
from kvfence.auth.identity import Identity
from kvfence.cache.lookup import Lookup, cache_status
from kvfence.errors import RequestError, UpstreamError
from kvfence.pipeline.plan import Remarks
from kvfence.telemetry.audit import AuditRecord
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import Delivery

_MAX_NAME_BYTES = 128


def add_caller(record: AuditRecord, identity: Identity) -> None:
    record.tenant, record.key_id, measured = identity.tenant.id, identity.key_id, record.measurements
    measured.subject, measured.user = identity.tenant.subject, identity.user
    measured.key_name = identity.key.name if identity.key else None


class UpstreamCall(Struct):
    """The queue and forward steps fill this in as they go, since a call that fails has still used time and tokens."""

    estimated_prompt_tokens: int
    queued_at: float = field(default_factory=time.perf_counter)
    ended_at: float = 0
    queue_seconds: float | None = None
    first_event_at: float | None = None
    status: int | None = None
    delivery: Delivery = field(default_factory=Delivery)
    counted: Usage = field(default_factory=Usage)
    """What the engine has reported so far."""
    is_count_final: bool = False
    written_tokens: int = 0
    """An estimate of the output that has been seen."""
    has_failed: bool = False
    """The engine refused the request, or said that it failed."""
    is_read: bool = False
    """The whole reply has come."""
    hold_record: Callable[[AuditRecord], None] | None = None
    """It is set if the call could read a public prefix."""

    @property
    def usage(self) -> Usage:
        """The billing rule: the engine's counts if it gave any, nothing if it did no work, and otherwise an estimate.

        The audit record, the ledger and the limits all take their tokens from here.
        """
        counted = self.counted
        has_output = self.written_tokens or counted.completion_tokens
        # Some engines write zeros where they have no count, and no output comes of an empty prompt.
        if self.is_count_final and (counted.prompt_tokens or (counted.prompt_tokens == 0 and not has_output)):
            return counted
        may_have_worked = (self.delivery.is_sent or self.status) and not self.has_failed
        if not (has_output or counted.prompt_tokens or may_have_worked):
            return Usage()
        is_output_counted = self.is_count_final and counted.completion_tokens
        return counted.or_estimate(self.estimated_prompt_tokens, 0 if is_output_counted else self.written_tokens)

    @property
    def is_abandoned(self) -> bool:
        """Whether the call was broken off, so that the engine may have done more than was seen."""
        return self.usage.estimated and not (self.is_read or self.has_failed)

    def on_error(self, error: RequestError) -> None:
        if self.status is None and isinstance(error, UpstreamError):
            self.status = error.upstream_status
            # An engine that has not answered in time may be at work.
            self.has_failed = error.status != 504


class Rendered(Struct, frozen=True):
    body: bytes
    is_ending: bool = False
    """The rest of the reply has been relayed already."""
    usage: Usage = Usage()
    age_seconds: float = 0


class StepResults(Struct):
    """A field stays None if the request ends before its step returns. Moments are those of `perf_counter`."""

    body_read_at: float | None = None
    model: str | None = None
    upstream: Upstream | None = None
    remarks: Remarks = field(default_factory=Remarks)
    lookup: Lookup | None = None
    limit_headers: Mapping[str, str] | None = None
    upstream_call: UpstreamCall | None = None
    rendered: Rendered | None = None
    cost: int | None = None

    def headers(self) -> dict[str, str]:
        headers = dict(self.limit_headers or ())
        if dropped := self.remarks.dropped:
            headers["x-kvfence-dropped"] = ", ".join(quote(name, safe="[]=")[:_MAX_NAME_BYTES] for name in dropped)
        if (report := self.remarks.report) and report.rules:
            headers["x-kvfence-findings"] = ", ".join(report.rules)
        if self.lookup:
            headers["cache-status"] = cache_status(self.lookup.outcome, self.lookup.reason)
        if self.lookup and self.lookup.is_hit and self.rendered:
            headers["age"] = str(int(self.rendered.age_seconds))
        return headers

    def add_to(self, record: AuditRecord) -> None:
        measured = record.measurements
        measured.cost = self.cost
        if self.body_read_at:
            measured.waiting_seconds += self.body_read_at - measured.started
        if self.model is not None:
            record.model = self.model
        if self.upstream:
            record.upstream = self.upstream.name
            measured.alias_of = self.upstream.policy.aliases.get(self.model or "")
        if report := self.remarks.report:
            record.findings = report.findings
        if lookup := self.lookup:
            record.cache, record.cache_reason, record.stored_by = lookup.outcome, lookup.reason, lookup.stored_by
            record.ttl_seconds = lookup.scope.policy.ttl_seconds
            record.scope = "user" if lookup.scope.by_user else "tenant"
            measured.evicted, measured.met_broken_seal = lookup.evicted, lookup.met_broken_seal
            measured.waiting_seconds += lookup.waited_seconds
        if sent := self.upstream_call:
            record.upstream_status = sent.status
            record.prompt_tokens, record.completion_tokens, record.cached_tokens, record.estimated = sent.usage
            measured.queue_wait, measured.first_event = sent.queue_seconds, sent.first_event_at
            measured.forwarded, measured.hold = (sent.queued_at, sent.ended_at), sent.hold_record
            measured.waiting_seconds += sent.ended_at - sent.queued_at
        elif self.rendered:
            record.prompt_tokens, record.completion_tokens, *_ = self.rendered.usage
