"""Per-tenant usage counts that this process has not yet added to the totals in the store."""

from collections import defaultdict

from kvfence.telemetry.audit import CLIENT_LEFT, AuditRecord

COUNTS = (
    *("requests", "hits", "misses", "bypasses", "findings", "refusals", "evictions"),
    *("tokens_used", "tokens_saved", "tokens_cached"),
)
"""There is also a count for each `cache:OUTCOME:REASON`, and for each `rule:RULE`."""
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
            for name in {"findings", *(f"rule:{found.rule}" for found in record.findings)}:
                counts[name] += 1
        if record.cache:
            counts[_OUTCOMES[record.cache]] += 1
            tokens = (record.prompt_tokens or 0) + (record.completion_tokens or 0)
            counts["tokens_saved" if record.cache == "hit" else "tokens_used"] += tokens
            counts[f"cache:{record.cache}:{record.cache_reason or ''}"] += 1
            counts["tokens_cached"] += record.cached_tokens or 0
            counts["evictions"] += record.measurements.evicted


def hit_rate(hits: int, misses: int, bypasses: int) -> float | None:
    """Bypasses count, so that it is the share of requests that the cache answered. The dashboard has the same."""
    return hits / (hits + misses + bypasses) if hits or misses or bypasses else None
