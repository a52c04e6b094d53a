"""What the steps of one request returned. The reply's headers and the audit record are both made from it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from kvfence.apis.base import Usage
from kvfence.apis.call import ApiCall
from kvfence.cache.lookup import Lookup, cache_status
from kvfence.errors import RequestError, UpstreamError
from kvfence.sanitize.sanitizer import Sanitizer, SanitizerReport
from kvfence.telemetry.audit import AuditRecord
from kvfence.upstream.routing import Upstream

_MAX_NAME_BYTES = 128


class Sanitized(NamedTuple):
    report: SanitizerReport
    sanitizer: Sanitizer
    fingerprint: bytes
    """It stands for the sanitizer's rules in cache keys."""
    spare_bytes: int
    """So much of the body's memory is no longer needed."""


@dataclass(slots=True)
class UpstreamCall:
    """The queue and forward steps fill this in as they go, since a call that fails has still used time and tokens."""

    estimated_prompt_tokens: int
    queued_at: float = field(default_factory=time.perf_counter)
    ended_at: float = 0
    queue_seconds: float | None = None
    first_event_at: float | None = None
    status: int | None = None
    usage: Usage = field(default_factory=Usage)

    def on_progress(self, estimated_tokens: int, counted: Usage | None = None) -> None:
        """The engine has written about so many tokens. This estimate stands if its final count never comes."""
        self.usage = (counted or Usage()).or_estimate(self.estimated_prompt_tokens, estimated_tokens)

    def on_final_count(self, usage: Usage) -> None:
        if usage.prompt_tokens is not None:
            self.usage = usage

    def on_error(self, error: RequestError) -> None:
        if self.status is None:
            self.status = error.upstream_status if isinstance(error, UpstreamError) else None
            # The engine did work for a call that timed out, and none for one that it never took.
            if error.status != 504 or (isinstance(error, UpstreamError) and error.never_sent):
                self.usage = Usage()


class Rendered(NamedTuple):
    body: bytes
    is_ending: bool = False
    """The rest of the reply has been relayed already."""
    usage: Usage = Usage()
    age_seconds: float = 0


@dataclass(slots=True)
class StepResults:
    """A field stays None if the request ends before its step returns. Moments are those of `perf_counter`."""

    body_read_at: float | None = None
    call: ApiCall | None = None
    upstream: Upstream | None = None
    sanitized: Sanitized | None = None
    lookup: Lookup | None = None
    limit_headers: Mapping[str, str] | None = None
    upstream_call: UpstreamCall | None = None
    rendered: Rendered | None = None

    def headers(self) -> dict[str, str]:
        headers = dict(self.limit_headers or ())
        if self.call and (dropped := self.call.content.dropped):
            headers["x-kvfence-dropped"] = ", ".join(quote(name, safe="[]=")[:_MAX_NAME_BYTES] for name in dropped)
        if self.sanitized and self.sanitized.report.rules:
            headers["x-kvfence-findings"] = ", ".join(self.sanitized.report.rules)
        if self.lookup:
            headers["cache-status"] = cache_status(self.lookup.outcome, self.lookup.reason)
        if self.lookup and self.lookup.is_hit and self.rendered:
            headers["age"] = str(int(self.rendered.age_seconds))
        return headers

    def add_to(self, record: AuditRecord) -> None:
        measured = record.measurements
        if self.body_read_at:
            measured.waiting_seconds += self.body_read_at - measured.started
        if self.call:
            record.model = self.call.alias or self.call.model
        if self.upstream:
            record.upstream = self.upstream.name
        if self.sanitized:
            record.findings = self.sanitized.report.findings
        if lookup := self.lookup:
            record.cache, record.cache_reason, record.stored_by = lookup.outcome, lookup.reason, lookup.stored_by
            record.ttl_seconds, record.scope = lookup.scope.policy.ttl_seconds, lookup.scope.policy.scope
            measured.evicted, measured.met_broken_seal = lookup.evicted, lookup.met_broken_seal
            measured.waiting_seconds += lookup.waited_seconds
        if sent := self.upstream_call:
            record.upstream_status = sent.status
            record.prompt_tokens, record.completion_tokens, record.cached_tokens, record.estimated = sent.usage
            measured.queue_wait, measured.first_event = sent.queue_seconds, sent.first_event_at
            measured.forwarded = sent.queued_at, sent.ended_at
            measured.waiting_seconds += sent.ended_at - sent.queued_at
        elif self.rendered:
            record.prompt_tokens, record.completion_tokens, *_ = self.rendered.usage
