"""Keeps what is built from the policy in step with its files."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from structlog.typing import FilteringBoundLogger

from kvfence.errors import ConfigError, KvfenceError
from kvfence.policy.files import PolicyFile, read_files
from kvfence.policy.loader import policy_from
from kvfence.policy.models import Policy

T = TypeVar("T")
_Snapshot = tuple[PolicyFile, ...] | str
"""The files, or why they could not be read."""


class LivePolicy(Generic[T]):
    """Compares content, not times or inodes, so it works alike for an editor, a ConfigMap and a network mount."""

    def __init__(
        self, path: Path, build: Callable[[Policy], T], log: FilteringBoundLogger, poll_seconds: float = 0.4
    ) -> None:
        self._path = path
        self._build = build
        self._log = log
        self._poll_seconds = poll_seconds
        self._reload_requested = False
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        files = read_files(path)
        self._last_seen: _Snapshot = files
        self._last_tried: _Snapshot = files
        self.current = build(policy_from(files))

    def start(self, on_change: Callable[[T], None]) -> None:
        """`on_change` runs on the watching thread, after `current` is replaced."""
        self._thread = threading.Thread(target=self._watch, args=(on_change,), name="kvfence-policy", daemon=True)
        self._thread.start()

    def request_reload(self) -> None:
        """Rebuilds at the next poll, changed or not. It takes no lock, so a signal handler may call it."""
        self._reload_requested = True

    def stop(self) -> None:
        self._stopped.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def poll(self) -> bool:
        """Looks at the files once, and says whether `current` was replaced."""
        previous, self._last_seen = self._last_seen, self._snapshot()
        still_being_written = self._last_seen != previous
        if still_being_written or (self._last_seen == self._last_tried and not self._reload_requested):
            return False
        self._reload_requested = False
        self._last_tried = self._last_seen
        try:
            if isinstance(self._last_seen, str):
                raise ConfigError(self._last_seen)
            self.current = self._build(policy_from(self._last_seen))
        except Exception as error:
            self._log.error("policy_rejected", reason=_reason(error), outcome="the previous policy stays in force")
            return False
        return True

    def _snapshot(self) -> _Snapshot:
        try:
            return read_files(self._path)
        except ConfigError as error:
            return str(error)

    def _watch(self, on_change: Callable[[T], None]) -> None:
        while not self._stopped.wait(self._poll_seconds):
            # Whatever fails, the thread must live: a later edit may revoke a key.
            try:
                if self.poll():
                    on_change(self.current)
            except Exception as error:
                self._log.error("policy_watch_failed", reason=_reason(error))


def _reason(error: Exception) -> str:
    """Only this package's messages are known to hold no secret."""
    return str(error) if isinstance(error, KvfenceError) else f"unexpected {type(error).__name__}"
