"""Writes lines from a thread of its own, so that a slow disk or a full pipe never holds up a request."""

import os
import sys
import threading
from pathlib import Path

from kvfence.errors import ConfigError
from kvfence.telemetry.logs import Log

MAX_BACKLOG_BYTES = 16 * 2**20
_GATHER_SECONDS = 0.02
_CLOSE_SECONDS = 5
# Up to this size, a write to a pipe is not interleaved with another worker's.
_ATOMIC_PIPE_BYTES = 4096


class LineSink:
    """Appends to a file, or to stdout. Lines beyond the backlog are dropped, counted and reported."""

    def __init__(self, path: Path | None, log: Log) -> None:
        self._path = path
        self._log = log
        self._lines: list[bytes] = []
        self._backlog = 0
        self._lock = threading.Lock()
        self._waiting = threading.Event()
        self._closing = threading.Event()
        self._failing = False
        self.dropped = 0
        try:
            self._descriptor = self._open()
        except OSError as error:
            fix = "Set KVFENCE_AUDIT_LOG to a file in a writable folder."
            raise ConfigError(f"The audit log {path} cannot be opened: {error.strerror}. {fix}") from None
        self._writer = threading.Thread(target=self._run, name="kvfence-audit", daemon=True)
        self._writer.start()

    def msg(self, line: bytes) -> None:
        with self._lock:
            fits = self._backlog + len(line) <= MAX_BACKLOG_BYTES
            if fits:
                self._lines.append(line)
                self._backlog += len(line)
        if not fits:
            self._lose(1, "the audit log is not being read fast enough")
        elif not self._waiting.is_set():
            self._waiting.set()

    def close(self) -> None:
        self._closing.set()
        self._waiting.set()
        self._writer.join(_CLOSE_SECONDS)

    def _open(self) -> int:
        if self._path is None:
            return os.dup(sys.stdout.fileno())
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _run(self) -> None:
        closing = False
        while not closing:
            self._waiting.wait()
            closing = self._closing.wait(_GATHER_SECONDS)
            self._waiting.clear()
            self._flush()
            if self._closing.is_set():
                self._waiting.set()
        os.close(self._descriptor)

    def _flush(self) -> None:
        with self._lock:
            lines, self._lines = self._lines, []
        try:
            self._follow_rotation()
            for batch in [b"".join(lines)] if self._path else _batches(lines):
                view = memoryview(batch)
                while view:
                    view = view[os.write(self._descriptor, view) :]
            self._failing = False
        except OSError as error:
            self._lose(len(lines), error.strerror)
        with self._lock:
            self._backlog -= sum(map(len, lines))

    def _follow_rotation(self) -> None:
        if self._path and not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._descriptor))):
            old, self._descriptor = self._descriptor, self._open()
            os.close(old)

    def _lose(self, count: int, reason: str | None) -> None:
        self.dropped += count
        if not self._failing:
            self._failing = True
            self._log.error("audit_records_lost", reason=reason, lost_so_far=self.dropped)


def _batches(lines: list[bytes]) -> list[bytes]:
    batches = [b""]
    for line in lines:
        if len(batches[-1]) + len(line) > _ATOMIC_PIPE_BYTES:
            batches.append(line)
        else:
            batches[-1] += line
    return batches
