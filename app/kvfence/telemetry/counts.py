"""Per-tenant usage counts that this process has not yet added to the totals in the store."""

from collections import defaultdict

from kvfence.telemetry.audit import CLIENT_LEFT, AuditRecord

COUNTS = ("requests", "hits", "misses", "bypasses", "tokens_used", "tokens_saved", "findings", "refusals")
_OUTCOMES = {"hit": "hits", "miss": "misses", "request": "misses", "bypass": "bypasses"}


class TenantCounts:
    def __init__(self) -> None:
        self.pending: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        """By subject. The tenant that has waited longest comes first."""

    def add(self, record: AuditRecord) -> None:
        refused = 400 <= record.status < CLIENT_LEFT
        if record.tenant is None or not (record.model or refused):
            return
        counts = self.pending[record.measurements.subject]
        counts["requests"] += 1
        if refused:
            counts["refusals"] += 1
        if record.findings:
            counts["findings"] += 1
        if record.cache:
            counts[_OUTCOMES[record.cache]] += 1
            tokens = (record.prompt_tokens or 0) + (record.completion_tokens or 0)
            counts["tokens_saved" if record.cache == "hit" else "tokens_used"] += tokens
