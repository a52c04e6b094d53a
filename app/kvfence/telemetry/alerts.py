"""Posts alerts to the operator's webhook, grouped, from a thread of their own."""

import html
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum

import httpx

from kvfence.telemetry.logs import Log

GATHER_SECONDS = 1.0
QUIET_SECONDS = 60.0
MAX_WAITING = 1000
SEND_SECONDS = 5
TRIES = 10
"""Some alerts are raised only once, such as a budget's, so one that the hook misses is sent again."""
_EXAMPLES = 5


class Alert(StrEnum):
    FINDINGS = "findings"
    STALE_POLICY = "stale_policy"
    BROKEN_SEAL = "broken_seal"
    UNPROVEN = "unproven"
    LEAK = "leak"
    PARTITIONS_UNMET = "partitions_unmet"
    PLUGIN_PROBLEM = "plugin_problem"
    DATABASE_RESTORED = "database_restored"
    BUDGET_LOW = "budget_low"
    BUDGET_SPENT = "budget_spent"


_HEADLINES = {
    Alert.FINDINGS: "the sanitizer matched requests of tenant",
    Alert.UNPROVEN: "isolation is no longer proven, so requests are marked or refused, on upstream",
    Alert.STALE_POLICY: "an edit of the policy was rejected, and the one in force is",
    Alert.BROKEN_SEAL: "entries in Redis were tampered with, for tenant",
    Alert.PARTITIONS_UNMET: "engine_tokens cannot be honoured, for want of the vLLM plugin or of room, on upstream",
    Alert.PLUGIN_PROBLEM: "the vLLM plugin reports a problem on upstream",
    Alert.DATABASE_RESTORED: "changes were lost, as in a restore, and the known withdrawals written back to the",
    Alert.BUDGET_LOW: "a budget is running low, in tenant",
    Alert.BUDGET_SPENT: "a budget is spent, in tenant",
    Alert.LEAK: "requests are being refused, since tenants are not isolated on upstream",
}


@dataclass
class _Group:
    count: int = 0
    details: Counter[str] = field(default_factory=Counter)
    request_ids: list[str] = field(default_factory=list)
    failures: int = 0
    """Since its latest alert."""

    def __add__(self, later: "_Group") -> "_Group":
        examples = [*self.request_ids, *later.request_ids][:_EXAMPLES]
        return _Group(self.count + later.count, self.details + later.details, examples)


class Alerts:
    """Sends at most one message per kind and subject in `QUIET_SECONDS`. Alerts in between are summed in the next."""

    def __init__(self, webhook_url: Callable[[], str | None], log: Log) -> None:
        self._webhook_url = webhook_url
        self._log = log
        self._waiting: dict[tuple[Alert, str], _Group] = {}
        self._quiet_until: dict[tuple[Alert, str], float] = {}
        self._dropped = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._run, name="kvfence-alerts", daemon=True)
        self._sender.start()

    def add(self, kind: Alert, subject: str, details: Iterable[str] = (), request_id: str | None = None) -> None:
        if self._webhook_url() is None:
            return
        with self._lock:
            if (kind, subject) not in self._waiting and len(self._waiting) >= MAX_WAITING:
                self._dropped += 1
                return
            group = self._waiting.setdefault((kind, subject), _Group())
            group.count, group.failures = group.count + 1, 0
            group.details.update(details)
            if request_id and len(group.request_ids) < _EXAMPLES:
                group.request_ids.append(request_id)

    def close(self) -> None:
        self._closing.set()
        self._sender.join(SEND_SECONDS)

    def _run(self) -> None:
        while not self._closing.wait(GATHER_SECONDS):
            self._send_due(time.monotonic())
        self._send_due(float("inf"))

    def _send_due(self, now: float) -> None:
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if until > now}
        with self._lock:
            due = [key for key in self._waiting if key not in self._quiet_until]
            dropped, self._dropped = self._dropped, 0
        if dropped:
            self._log.warning("alerts_dropped", count=dropped)
        for key in due:
            with self._lock:
                group = self._waiting.pop(key)
            self._quiet_until[key] = time.monotonic() + QUIET_SECONDS
            if not self._post(_message(*key, group)):
                self._keep_for_retry(key, group)

    def _keep_for_retry(self, key: tuple[Alert, str], group: _Group) -> None:
        """Half of the room is left to new alerts."""
        group.failures += 1
        with self._lock:
            if key in self._waiting:
                self._waiting[key] = group + self._waiting[key]
            elif group.failures < TRIES and len(self._waiting) < MAX_WAITING // 2:
                self._waiting[key] = group

    def _post(self, message: dict[str, object]) -> bool:
        """Returns False if another try may fare better."""
        if (url := self._webhook_url()) is None:
            return True
        # The URL is the hook's secret, and an exception's text would quote it.
        try:
            with httpx.stream("POST", url, json=message, timeout=SEND_SECONDS) as reply:
                if not reply.is_success:
                    self._log.warning("alert_failed", cause=f"status {reply.status_code}")
                return not (reply.is_server_error or reply.status_code == 429)
        except Exception as error:
            self._log.warning("alert_failed", cause=type(error).__name__)
            return False


def _message(kind: Alert, subject: str, group: _Group) -> dict[str, object]:
    details = "".join(f"\n• {detail}: {count}" for detail, count in group.details.most_common(20))
    text = f"kvfence: {_HEADLINES[kind]} {subject} ({group.count}×){details}"
    return {
        "text": html.escape(text, quote=False),
        "kind": kind,
        "subject": subject,
        "count": group.count,
        "details": group.details,
        "request_ids": group.request_ids,
    }
