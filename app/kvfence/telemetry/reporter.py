"""A single entry point to the audit log, metrics, counts, traces and alerts."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from kvfence.policy.live import Rejection
from kvfence.policy.models import Policy
from kvfence.policy.withdrawal import tombstone_of
from kvfence.sanitize.boundaries import EVERYDAY_TOKEN
from kvfence.telemetry.alerts import Alert, Alerts
from kvfence.telemetry.audit import AuditLog, AuditRecord
from kvfence.telemetry.batches import RecordBatches
from kvfence.telemetry.logs import Log
from kvfence.telemetry.metrics import Metrics
from kvfence.telemetry.tally import Tally, TenantCounts, tally_of
from kvfence.telemetry.traces import Traces


class Reporter:
    def __init__(
        self, log: Log, audit_log: Path | None, webhook_url: Callable[[], str | None], signing_seeds: Sequence[bytes]
    ) -> None:
        self.log = log
        self.audit = AuditLog(audit_log, log, signing_seeds, self.catch_up)
        self.count_usage: Callable[[Tally], None] | None = None
        self.metrics = Metrics(self.catch_up)
        self.counts = TenantCounts(self.catch_up)
        self._traces = Traces.if_configured(log)
        self.alerts = Alerts(webhook_url, log)
        self._batches = RecordBatches(self._fold, log)

    def request(self, record: AuditRecord) -> None:
        """Any thread may call this. The record is read later, so the caller must not change it any more."""
        measurements = record.measurements
        measurements.ended = datetime.now(UTC)
        measurements.seconds = time.perf_counter() - measurements.started
        (measurements.hold or self._batches.add)(record)

    def release(self, record: AuditRecord) -> None:
        """Takes back a record that was held."""
        self._batches.add(record)

    def catch_up(self) -> None:
        """Whatever reads figures calls this first, and so sees every request that has ended."""
        self._batches.catch_up()

    def _fold(self, records: list[AuditRecord]) -> None:
        records = self.audit.requests(records)
        tally = tally_of(records)
        if self.count_usage:
            self.count_usage(tally)
        self.metrics.add(records, tally)
        self.counts.add(tally)
        for record in records:
            if record.measurements.met_broken_seal:
                self._broken_seal(record)
            if record.findings and (rules := {found.rule for found in record.findings} - {EVERYDAY_TOKEN}):
                self.alerts.add(Alert.FINDINGS, str(record.tenant), rules, record.request_id)
        if self._traces:
            for record in records:
                self._traces.add(record)

    def policy_reload(self, fingerprint: str) -> None:
        self.metrics.policy_stale.set(0)
        self.audit.event("policy_reload", policy=fingerprint)

    def policy_rejected(self, fingerprint: str, rejection: Rejection) -> None:
        """The reason names files and tenants, so it stays out of the alert, which leaves the host."""
        self.metrics.policy_stale.set(1)
        self.audit.event("policy_rejected", policy=fingerprint, **rejection._asdict())
        self.alerts.add(Alert.STALE_POLICY, fingerprint)

    def access_changed(self, before: Policy, after: Policy) -> None:
        self._keys_changed(before, after)
        self._operators_changed(before, after)

    def _keys_changed(self, before: Policy, after: Policy) -> None:
        """Audits the keys that an edit of the files has added or taken away."""
        old, new = (
            {(name, key.digest): key for name, tenant in policy.tenants.items() for key in tenant.keys}
            for policy in (before, after)
        )
        for place in old.keys() - new.keys():
            self.audit.event("key_revoked", tenant=place[0], key_id=old[place].id, by="policy")
        for place in new.keys() - old.keys():
            if (key := new[place]).digest != tombstone_of(key.digest):
                self.audit.event("key_issued", tenant=place[0], key_id=key.id, expires=key.expires, by="policy")

    def _operators_changed(self, before: Policy, after: Policy) -> None:
        for name in before.operators.keys() - after.operators.keys():
            self.audit.event("operator_removed", operator=name, by="policy")
        for name, entry in after.operators.items():
            if name not in before.operators or before.operators[name].model_dump() != entry.model_dump():
                self.audit.event("operator_changed", operator=name, **entry.described(), by="policy")

    def usage_unsaved(self, rows: Sequence[Mapping[str, object]]) -> None:
        """The database was away at the shutdown, so the audit log takes the rows."""
        for row in rows:
            self.audit.event("usage_unsaved", **row)
        if rows:
            self.log.error("usage_unsaved", rows=len(rows), fix="bill them from the audit log's usage_unsaved events")

    def database_restored(self, tenants: int, erases: int) -> None:
        self.audit.event("database_restored", tenants=tenants, erases=erases)
        self.alerts.add(Alert.DATABASE_RESTORED, "database")

    def _broken_seal(self, record: AuditRecord) -> None:
        self.metrics.broken_seals.add(1)
        self.log.error("broken_seal", tenant=record.tenant, request_id=record.request_id)
        self.alerts.add(Alert.BROKEN_SEAL, str(record.tenant), (), record.request_id)

    def canary(self, upstream: str, verdict: str, reason: str, where: Mapping[str, str], was_isolated: bool) -> None:
        """Reports that a canary verdict has changed."""
        fields = {"upstream": upstream, **where, "verdict": verdict, "reason": reason}
        {"leaking": self.log.error, "unverified": self.log.warning}.get(verdict, self.log.info)("canary", **fields)
        if verdict == "leaking" or was_isolated:
            self.alerts.add(
                Alert.LEAK if verdict == "leaking" else Alert.UNPROVEN, upstream, [" ".join(where.values())]
            )

    def partitions_unmet(self, upstream: str, url: str, reason: str) -> None:
        self.log.error("partitions_unmet", upstream=upstream, url=url, reason=reason)
        self.alerts.add(Alert.PARTITIONS_UNMET, upstream, [url])

    def plugin_problem(self, upstream: str, url: str, kind: str, reason: str, remedy: str) -> None:
        self.log.error("plugin_problem", upstream=upstream, url=url, kind=kind, reason=reason, fix=remedy)
        self.alerts.add(Alert.PLUGIN_PROBLEM, upstream, [f"At {url}, {reason}. {remedy}"])

    def prefix_unshared(self, upstream: str, url: str, name: str, reason: str | None, remedy: str | None) -> None:
        self.log.warning("prefix_unshared", upstream=upstream, url=url, prefix=name, reason=reason, fix=remedy)

    def close(self) -> None:
        self._batches.close()
        if self._traces:
            self._traces.close()
        self.alerts.close()
        self.audit.close()
