"""A single entry point to the audit log, metrics, counts, traces and alerts."""

from collections.abc import Callable, Mapping
from pathlib import Path

from kvfence.policy.live import Rejection
from kvfence.sanitize.boundaries import EVERYDAY_TOKEN
from kvfence.telemetry.alerts import Alert, Alerts
from kvfence.telemetry.audit import AuditLog, AuditRecord
from kvfence.telemetry.counts import TenantCounts
from kvfence.telemetry.logs import Log
from kvfence.telemetry.metrics import Metrics
from kvfence.telemetry.traces import Traces


class Reporter:
    def __init__(self, log: Log, audit_log: Path | None, webhook_url: Callable[[], str | None]) -> None:
        self.log = log
        self.audit = AuditLog(audit_log, log)
        self.metrics = Metrics()
        self.counts = TenantCounts()
        self._traces = Traces.if_configured(log)
        self.alerts = Alerts(webhook_url, log)

    def request(self, record: AuditRecord) -> None:
        self.audit.request(record)
        self.metrics.observe(record)
        self.counts.add(record)
        if self._traces:
            self._traces.add(record)
        if record.measurements.met_broken_seal:
            self._broken_seal(record)
        if record.findings and (rules := {found.rule for found in record.findings} - {EVERYDAY_TOKEN}):
            self.alerts.add(Alert.FINDINGS, str(record.tenant), rules, record.request_id)

    def policy_reload(self, fingerprint: str) -> None:
        self.metrics.policy_stale.set(0)
        self.audit.event("policy_reload", policy=fingerprint)

    def policy_rejected(self, fingerprint: str, rejection: Rejection) -> None:
        """The reason names files and tenants, so it stays out of the alert, which leaves the host."""
        self.metrics.policy_stale.set(1)
        self.audit.event("policy_rejected", policy=fingerprint, **rejection._asdict())
        self.alerts.add(Alert.STALE_POLICY, fingerprint)

    def _broken_seal(self, record: AuditRecord) -> None:
        self.metrics.broken_seals.inc()
        self.log.error("broken_seal", tenant=record.tenant, request_id=record.request_id)
        self.alerts.add(Alert.BROKEN_SEAL, str(record.tenant), (), record.request_id)

    def canary(self, upstream: str, verdict: str, reason: str, where: Mapping[str, str], was_isolated: bool) -> None:
        """Reports that a canary verdict has changed."""
        fields = {"upstream": upstream, **where, "verdict": verdict, "reason": reason}
        self.audit.event("canary", **fields)
        {"leaking": self.log.error, "unverified": self.log.warning}.get(verdict, self.log.info)("canary", **fields)
        if verdict == "leaking" or was_isolated:
            self.alerts.add(
                Alert.LEAK if verdict == "leaking" else Alert.UNPROVEN, upstream, [" ".join(where.values())]
            )

    def partitions_unmet(self, upstream: str, url: str, reason: str) -> None:
        self.log.error("partitions_unmet", upstream=upstream, url=url, reason=reason)
        self.alerts.add(Alert.PARTITIONS_UNMET, upstream, [url])

    def close(self) -> None:
        if self._traces:
            self._traces.close()
        self.alerts.close()
        self.audit.close()
