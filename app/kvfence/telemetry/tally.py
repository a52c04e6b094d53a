"""Sums a batch of records once. The metrics, the ledger and the tenants' counts are all made from those sums."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from itertools import islice

from msgspec import Struct

from kvfence.telemetry.audit import CLIENT_LEFT, AuditRecord
from kvfence.telemetry.refusals import OTHER, REFUSALS

COUNTS = (
    *("requests", "hits", "misses", "bypasses", "findings", "refusals", "evictions"),
    *("tokens_used", "tokens_saved", "tokens_cached"),
)
"""There is also a count for each `cache:OUTCOME:REASON`, `refusal:CODE` and `rule:RULE`."""
_OUTCOMES = {"hit": "hits", "miss": "misses", "request": "misses", "bypass": "bypasses"}


class RequestKind(Struct, frozen=True, gc=False):
    """All that any reader of the sums tells requests apart by."""

    day: date
    tenant: str | None
    subject: str
    key_id: str | None
    model: str | None
    route: str | None
    status: int
    error: str | None
    cache: str | None
    cache_reason: str | None
    rules: frozenset[str] | None
    has_prompt_tokens: bool
    has_cached_tokens: bool
    alias_of: str | None
    key_name: str | None
    user: str | None


class RequestSums(Struct, gc=False):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    evictions: int = 0
    priced: int = 0
    """How many of the requests had a price."""
    cost: int = 0


Tally = Mapping[RequestKind, RequestSums]


def tally_of(records: Iterable[AuditRecord]) -> Tally:
    tally: defaultdict[RequestKind, RequestSums] = defaultdict(RequestSums)
    for record in records:
        measured = record.measurements
        kind = RequestKind(
            measured.ended.date(),
            record.tenant,
            measured.subject,
            record.key_id,
            record.model,
            record.route,
            record.status,
            record.error,
            record.cache,
            record.cache_reason,
            frozenset(found.rule for found in record.findings) if record.findings else None,
            record.prompt_tokens is not None,
            record.cached_tokens is not None,
            measured.alias_of,
            measured.key_name,
            measured.user,
        )
        sums = tally[kind]
        sums.requests += 1
        sums.prompt_tokens += record.prompt_tokens or 0
        sums.cached_tokens += record.cached_tokens or 0
        sums.completion_tokens += record.completion_tokens or 0
        sums.evictions += measured.evicted
        if measured.cost is not None:
            sums.priced += 1
            sums.cost += measured.cost
    return tally


class TenantCounts:
    """The counts, by subject, that this process has not yet added to the totals in the store."""

    def __init__(self, catch_up: Callable[[], None]) -> None:
        self._catch_up = catch_up
        self._pending: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._lock = threading.Lock()

    def add(self, tally: Tally) -> None:
        with self._lock:
            for kind, sums in tally.items():
                if kind.tenant is not None and (kind.model or _is_refusal(kind)):
                    _count(self._pending[kind.subject], kind, sums)

    def subjects(self, most: int | None) -> list[str]:
        """The tenant that has waited longest comes first."""
        self._catch_up()
        with self._lock:
            return list(islice(self._pending, most))

    def take(self, subject: str) -> dict[str, int]:
        self._catch_up()
        with self._lock:
            return dict(self._pending.pop(subject, ()))

    def put_back(self, subject: str, counts: Mapping[str, int]) -> None:
        with self._lock:
            for name, amount in counts.items():
                self._pending[subject][name] += amount


def _is_refusal(kind: RequestKind) -> bool:
    return 400 <= kind.status < CLIENT_LEFT


def _count(counts: defaultdict[str, int], kind: RequestKind, sums: RequestSums) -> None:
    counts["requests"] += sums.requests
    if _is_refusal(kind):
        counts["refusals"] += sums.requests
        counts[f"refusal:{kind.error if kind.error in REFUSALS else OTHER}"] += sums.requests
    if kind.rules:
        for name in ("findings", *(f"rule:{rule}" for rule in kind.rules)):
            counts[name] += sums.requests
    if kind.cache:
        counts[_OUTCOMES[kind.cache]] += sums.requests
        counts["tokens_saved" if kind.cache == "hit" else "tokens_used"] += sums.prompt_tokens + sums.completion_tokens
        counts[f"cache:{kind.cache}:{kind.cache_reason or ''}"] += sums.requests
        counts["tokens_cached"] += sums.cached_tokens
        counts["evictions"] += sums.evictions


def hit_rate(hits: int, misses: int, bypasses: int) -> float | None:
    """Bypasses count, so that it is the share of requests that the cache answered. The dashboard has the same."""
    return hits / (hits + misses + bypasses) if hits or misses or bypasses else None
