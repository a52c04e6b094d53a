"""Keeps what is built from the policy in step with its files."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from structlog.typing import FilteringBoundLogger

from kvfence.errors import ConfigError, KvfenceError
from kvfence.policy.files import NamedFiles, PolicyContents, read_contents, read_files
from kvfence.policy.loader import policy_and_places
from kvfence.policy.models import Policy
from kvfence.policy.places import naming_the_place
from kvfence.policy.withdrawal import withdraw, withdrawn

T = TypeVar("T")
MAX_LISTED = 100


class Rejection(NamedTuple):
    """Why the policy in force is not the one in the files."""

    reason: str
    since: str
    """When the files were first rejected after the last good policy."""
    withdrawn: list[str]
    """The access that was withdrawn despite the rejection, up to `MAX_LISTED` items."""


class LivePolicy(Generic[T]):
    """Polls the policy's files by content, not by times or inodes, to suit editors, ConfigMaps and network mounts."""

    def __init__(
        self,
        path: Path,
        build: Callable[[Policy], T],
        log: FilteringBoundLogger,
        poll_seconds: float = 0.4,
        narrow: Callable[[T, Policy], T] | None = None,
    ) -> None:
        """`narrow` changes only the tenants and operators of what was built, so it works where `build` would fail."""
        self._path = path
        self._build = build
        self._narrow = narrow or (lambda _, policy: build(policy))
        self._log = log
        self._poll_seconds = poll_seconds
        self._reload_requested = False
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_seen = self._last_tried = PolicyContents(read_files(path))
        self._named, self._named_changes = NamedFiles(), dict[Path, bytes | str]()
        self._accepted, self.tenant_files = policy_and_places(self._last_seen.files, self._named)
        self._in_force = self._accepted
        with naming_the_place(path, self._last_seen.files):
            self.current = build(self._accepted)
        self.rejection: Rejection | None = None
        self.on_replaced: Callable[[Policy, Policy], None] = lambda before, after: None
        """It is called whenever another policy comes into force, even one that was only narrowed."""

    def start(self, on_change: Callable[[T], None], on_rejection: Callable[[Rejection], None] = lambda _: None) -> None:
        """Starts watching. The callbacks run on the watching thread, after `current` and `rejection` are set."""
        callbacks = (on_change, on_rejection)
        self._thread = threading.Thread(target=self._watch, args=callbacks, name="kvfence-policy", daemon=True)
        self._thread.start()

    def request_reload(self) -> None:
        """Rebuilds at the next poll, changed or not. It takes no lock, so a signal handler may call it."""
        self._reload_requested = True

    def stop(self) -> None:
        self._stopped.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=5)

    def poll(self) -> bool:
        """Looks at the files once, and says whether their policy was adopted."""
        previous, self._last_seen = self._last_seen, read_contents(self._path)
        previous_changes, self._named_changes = self._named_changes, self._named.changes()
        still_being_written = self._last_seen != previous or self._named_changes != previous_changes
        has_changed = self._last_seen != self._last_tried or self._named_changes
        if still_being_written or not (has_changed or self._reload_requested):
            return False
        self._reload_requested = False
        self._last_tried, self._named, self._named_changes = self._last_seen, NamedFiles(), {}
        try:
            self._adopt(self._last_seen)
        except Exception as error:
            self._reject(self._last_seen, _reason(error))
        return self.rejection is None

    def _adopt(self, contents: PolicyContents) -> None:
        if contents.fault:
            raise ConfigError(contents.fault)
        policy, tenant_files = policy_and_places(contents.files, self._named)
        with naming_the_place(self._path, contents.files):
            self.current, self.tenant_files = self._build(policy), tenant_files
        self._accepted = self._in_force = policy
        self.rejection = None

    def _reject(self, contents: PolicyContents, reason: str) -> None:
        """Applies only the withdrawals of a rejected policy. They add up, so a later mistake cannot restore a key."""
        self._log.error("policy_rejected", reason=reason, outcome="the previous policy stays in force")
        since = self.rejection.since if self.rejection else f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        try:
            narrowed = withdraw(self._in_force, self.tenant_files, contents)
            if (narrowed.tenants, narrowed.operators) != (self._in_force.tenants, self._in_force.operators):
                self.current, self._in_force = self._narrow(self.current, narrowed), narrowed
        except Exception as error:
            self._log.error("policy_withdrawal_failed", reason=_reason(error))
        self.rejection = Rejection(reason, since, list(withdrawn(self._accepted, self._in_force))[:MAX_LISTED])

    def _watch(self, on_change: Callable[[T], None], on_rejection: Callable[[Rejection], None]) -> None:
        while not self._stopped.wait(self._poll_seconds):
            # Whatever fails, the thread must live: a later edit may revoke a key.
            try:
                reported, before = self.rejection, self._in_force
                if self.poll():
                    on_change(self.current)
                elif self.rejection and self.rejection is not reported:
                    on_rejection(self.rejection)
                if self._in_force is not before:
                    self.on_replaced(before, self._in_force)
            except Exception as error:
                self._log.error("policy_watch_failed", reason=_reason(error))


def _reason(error: Exception) -> str:
    """Describes an error for the log. Only kvfence's own messages are known to hold no secret."""
    return str(error) if isinstance(error, KvfenceError) else f"unexpected {type(error).__name__}"
