"""Sums up the records of one period and tenant as one page. What must be joined or sorted goes to a temporary file."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader

from kvfence.cli.audit.prefixes import public_spans
from kvfence.cli.audit.proof import ProofRow, proof_times
from kvfence.cli.audit.verifier import Integrity, is_chained, seconds_of

MAX_ROWS = 1000
"""Each table lists this many rows. Its totals are of all of them."""
_BATCH = 10_000
_SKEW_SECONDS = 1
_CHANGES = ("tenant_created", "tenant_changed", "tenant_removed", "key_issued", "key_revoked")
_TABLES = {
    "stores": "id, tenant, began, ended, chained",
    "hits": "id, tenant, time, stored_by, chained",
    "canaries": "time, upstream, url, channel, target, verdict, interval",
    "prefixes": "time, is_published, name, digest, model, upstream, url",
}

Record = dict[str, Any]


class Period(NamedTuple):
    first: date = date.min
    last: date = date.max

    def clipped(self, start: float, end: float) -> tuple[float, float]:
        first, last = datetime.combine(self.first, time.min, UTC), datetime.combine(self.last, time.max, UTC)
        return max(start, first.timestamp()), min(end, last.timestamp())


@dataclass
class CountedRows:
    rows: list[Any] = field(default_factory=list)
    count: int = 0

    def add(self, row: object) -> None:
        self.count += 1
        if len(self.rows) < MAX_ROWS:
            self.rows.append(row)


class HitTrace(NamedTuple):
    request_id: str
    tenant: str
    time: float
    stored_by: str
    stored_at: float | None
    fault: str = ""


@dataclass
class RetentionSpan:
    first: str
    last: str
    requests: int = 0


class Evidence:
    def __init__(self, tenant: str | None, period: Period) -> None:
        self.tenant, self.period = tenant, period
        self.outcomes: Counter[str] = Counter()
        self.traced, self.untraced, self.misattributed = CountedRows(), CountedRows(), CountedRows()
        self.erases, self.changes, self.public = CountedRows(), CountedRows(), CountedRows()
        self.retention: dict[tuple[str, str], RetentionSpan] = {}
        self.upstreams: Counter[str] = Counter()
        self.proofs: list[ProofRow] = []
        self.malformed = self.traced_unchained = 0
        self._days = period.first.isoformat(), period.last.isoformat()
        self._span = ["9", ""]
        self._rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._file = sqlite3.connect("")

    def gather(self, records: Iterable[Record]) -> None:
        with closing(self._file):
            self._file.execute("PRAGMA journal_mode=OFF")
            for table, columns in _TABLES.items():
                self._file.execute(f"CREATE TABLE {table} ({columns})")
            for record in records:
                try:
                    self._add(record)
                except (LookupError, TypeError, ValueError):
                    self.malformed += 1
            for table in _TABLES:
                self._flush(table)
            self._trace_hits()
            self._time_proofs()
            self._time_prefixes()

    def _add(self, record: Record) -> None:
        event, when = record["event"], record["time"]
        self._span = [min(self._span[0], when), max(self._span[1], when)]
        if event == "canary":
            return self._add_canary(record)
        if event in ("prefix_published", "prefix_withdrawn"):
            return self._add_prefix(record)
        if event == "request" and record.get("cache") in ("miss", "request"):
            ended, who = seconds_of(when), (str(record["request_id"]), str(record["tenant"]))
            self._keep("stores", *who, ended - record["duration_ms"] / 1000, ended, is_chained(record))
        if not (self._days[0] <= when[:10] <= self._days[1] and self.tenant in (None, record.get("tenant"))):
            return None
        if event == "request":
            self._add_request(record)
        elif event in ("erase", "erase_failed"):
            self.erases.add(record)
        elif event in _CHANGES:
            self.changes.add(record)

    def _add_request(self, record: Record) -> None:
        outcome, tenant, when = record.get("cache"), str(record["tenant"]), record["time"]
        self.outcomes[str(outcome or "other")] += 1
        if outcome == "hit":
            who = str(record["request_id"]), tenant
            self._keep("hits", *who, seconds_of(when), str(record["stored_by"]), is_chained(record))
        elif outcome and record.get("upstream"):
            self.upstreams[str(record["upstream"])] += 1
        if ttl := record.get("ttl_seconds"):
            key = f"{ttl:,}", str(record["scope"])
            span = self.retention.get(key) or self.retention.setdefault(key, RetentionSpan(when, when))
            span.first, span.last, span.requests = min(span.first, when), max(span.last, when), span.requests + 1

    def _add_canary(self, record: Record) -> None:
        # An earlier release logged only the changes of a verdict, which do not show for how long it stood.
        if is_chained(record):
            where = (str(record[name]) for name in ("upstream", "url", "channel"))
            target, interval = f"{record['model']} {record['route']}", float(record["interval_seconds"])
            self._keep("canaries", seconds_of(record["time"]), *where, target, str(record["verdict"]), interval)

    def _add_prefix(self, record: Record) -> None:
        if is_chained(record):
            what = (str(record[name]) for name in ("name", "digest", "model", "upstream", "url"))
            self._keep("prefixes", seconds_of(record["time"]), record["event"] == "prefix_published", *what)

    def _keep(self, table: str, *row: object) -> None:
        self._rows[table].append(row)
        if len(self._rows[table]) >= _BATCH:
            self._flush(table)

    def _flush(self, table: str) -> None:
        marks = ", ".join("?" * len(_TABLES[table].split()))
        self._file.executemany(f"INSERT INTO {table} VALUES ({marks})", self._rows.pop(table, ()))

    def _trace_hits(self) -> None:
        self._file.execute("CREATE INDEX by_id ON stores (id, tenant, began, ended, chained)")
        joined = (
            "SELECT h.*, s.tenant, s.began, s.ended, s.chained FROM hits h LEFT JOIN stores s ON s.id = h.stored_by"
        )
        for request_id, tenant, when, stored_by, chained, owner, began, ended, owner_chained in self._file.execute(
            joined
        ):
            hit = HitTrace(request_id, tenant, when, stored_by, ended)
            if owner is None:
                self.untraced.add(hit)
            elif owner != tenant:
                self.misattributed.add(hit._replace(fault="stored by another tenant"))
            elif began > when + _SKEW_SECONDS:
                self.misattributed.add(hit._replace(fault="stored by a later request"))
            else:
                self.traced.add(hit)
                self.traced_unchained += not (chained and owner_chained)

    def _time_proofs(self) -> None:
        start, end = self.period.clipped(*map(seconds_of, self._span))
        rows = proof_times(self._file.execute("SELECT * FROM canaries ORDER BY time"), start, end)
        # One tenant's auditor learns nothing of the upstreams that only others use.
        self.proofs = [row for row in rows if self.tenant is None or row.upstream in self.upstreams]

    def _time_prefixes(self) -> None:
        events = self._file.execute("SELECT * FROM prefixes ORDER BY time")
        for span in public_spans(events, *self.period.clipped(-math.inf, math.inf)):
            if self.tenant is None or span.upstream in self.upstreams:
                self.public.add(span)


def report_page(evidence: Evidence, integrity: Integrity, paths: Collection[Path], keys: Collection[str]) -> str:
    """The page loads nothing."""
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(
        moment=_moment, duration=lambda seconds: timedelta(seconds=round(seconds)), count="{:,}".format
    )
    first, last = evidence.period
    return templates.get_template("report.html").render(
        found=evidence,
        integrity=integrity,
        first=first if first > date.min else "the start of the log",
        last=last if last < date.max else "the end of the log",
        files=[path.name for path in paths],
        keys=keys,
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC by kvfence {version('kvfence')}",
    )


def _moment(when: float | str) -> str:
    return when[:19].replace("T", " ") if isinstance(when, str) else f"{datetime.fromtimestamp(when, UTC):%F %T}"
