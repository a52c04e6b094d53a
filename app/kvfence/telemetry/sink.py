"""Writes lines from a thread of its own, so that a slow disk or a full pipe never holds up a request."""

import errno
import fcntl
import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from structlog.typing import FilteringBoundLogger

from kvfence.errors import ConfigError
from kvfence.telemetry.chain import AuditChain, last_record
from kvfence.telemetry.shared_file import AppendLock, require_room, tail_of, take_back

MAX_BACKLOG_BYTES = 16 * 2**20
_GATHER_SECONDS = 0.02
_IDLE_SECONDS = 1
_CLOSE_SECONDS = 5
# Up to this size, a write to a pipe is not interleaved with another worker's.
_ATOMIC_PIPE_BYTES = 4096


class LineWriter:
    """Owns a descriptor and a bounded queue for it. It retries a failed write, and counts the lines that do not fit."""

    def __init__(
        self, descriptor: int, max_backlog: int, close_seconds: float, on_written: Callable[[], None] = lambda: None
    ) -> None:
        self._descriptor = descriptor
        self._max_backlog = max_backlog
        self._close_seconds = close_seconds
        self._on_written = on_written
        self._queued: list[bytes] = []
        self._unwritten = b""
        self._backlog = self._taken = self._taken_lines = 0
        self._append_lock = AppendLock()
        # A signal handler or a finalizer may log while its thread holds the lock.
        self._lock = threading.RLock()
        self._waiting = threading.Event()
        self._closing = threading.Event()
        self.dropped = 0
        self._thread = threading.Thread(target=self._run, name="kvfence-log", daemon=True)
        self._thread.start()

    def write(self, *lines: bytes) -> None:
        lost = 0
        with self._lock:
            for line in lines:
                if (backlog := self._backlog + len(line)) <= self._max_backlog:
                    self._backlog = backlog
                    self._queued.append(line)
                else:
                    lost += 1
        if lost:
            self._lose(lost)
        if not self._waiting.is_set():
            self._waiting.set()

    def close(self) -> None:
        """Waits a limited time for the queue to be written, and counts what is left as dropped."""
        self._closing.set()
        self._waiting.set()
        self._thread.join(self._close_seconds)
        with self._lock:
            self.dropped += self._taken_lines + len(self._queued)
            self._queued = []
            self._taken_lines = 0

    def _run(self) -> None:
        while not self._closing.is_set():
            self._flush(is_last=False)
            self._waiting.wait(_IDLE_SECONDS)
            self._closing.wait(_GATHER_SECONDS)
            self._waiting.clear()
        self._flush(is_last=True)
        os.close(self._descriptor)

    def _flush(self, is_last: bool) -> None:
        if not (self._unwritten or self._queued or is_last or self._is_due()):
            return
        try:
            self._prepare()
            is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
            with self._append_lock.held(self._descriptor) if is_file else nullcontext():
                self._write_unwritten(is_file)
                with self._lock:
                    lines, self._queued = self._queued, []
                    self._taken = sum(map(len, lines))
                    self._taken_lines = len(lines)
                self._unwritten = self._finished(lines, is_last)
                self._write_unwritten(is_file)
        except OSError as error:
            self._on_failure(error.strerror or type(error).__name__)

    def _write_unwritten(self, is_file: bool) -> None:
        if not self._unwritten:
            return
        if is_file:
            self._append_whole()
        else:
            self._write_in_pieces()
        with self._lock:
            self._backlog -= self._taken
            self._taken_lines = 0
        self._on_written()

    def _append_whole(self) -> None:
        """Writes all or nothing, since another process would append its line to half of ours."""
        lines, written = self._separator() + self._unwritten, 0
        require_room(self._descriptor, len(lines))
        start = os.fstat(self._descriptor).st_size
        try:
            while written < len(lines):
                written += self._write_some(memoryview(lines)[written:])
        except OSError:
            if written and not take_back(self._descriptor, start, written):
                # The torn line stays, and is written again whole, unless it lacks only its line end.
                self._unwritten = lines[lines.rfind(b"\n", 0, written + 1) + 1 :]
            raise
        self._unwritten = b""

    def _write_in_pieces(self) -> None:
        lines, written = self._unwritten, 0
        try:
            while written < len(lines):
                written += self._write_some(memoryview(lines)[written : _end_of_batch(lines, written)])
        finally:
            self._unwritten = lines[written:]

    def _write_some(self, data: memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            # Another process that shares the pipe has made it non-blocking.
            time.sleep(_GATHER_SECONDS)
            return 0

    def _prepare(self) -> None:
        """Runs in the thread, before each batch."""

    def _is_due(self) -> bool:
        """Runs in the thread, at least once in `_IDLE_SECONDS`, and says whether to write with an empty queue."""
        return False

    def _separator(self) -> bytes:
        """Runs in the thread, and returns what must come between the file's end and a batch."""
        return b""

    def _finished(self, lines: list[bytes], is_last: bool) -> bytes:
        """Runs in the thread, and returns what to write for the queued lines."""
        return b"".join(lines)

    def _on_failure(self, reason: str) -> None:
        """Runs in the thread, after a write has failed."""

    def _lose(self, count: int) -> None:
        with self._lock:
            self.dropped += count


class LineSink(LineWriter):
    """Appends audit records to a file, or to stdout, and tells the log when it cannot."""

    def __init__(self, path: Path | None, log: FilteringBoundLogger, chain: AuditChain | None = None) -> None:
        self._path = path
        self._log = log
        self._chain = chain
        self._is_losing = self.is_failing = False
        self._reader: int | None = None
        try:
            descriptor = self._open()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                fix = "Set KVFENCE_AUDIT_LOG to a file in a writable folder."
                raise ConfigError(f"The audit log {path} cannot be opened: {error.strerror}. {fix}") from None
            # Nothing is written to this stand-in, since `_prepare` fails until it can create the file.
            descriptor = os.open(os.devnull, os.O_RDONLY)
        super().__init__(descriptor, MAX_BACKLOG_BYTES, _CLOSE_SECONDS, self._recover)

    def close(self) -> None:
        before = self.dropped
        super().close()
        if self.dropped > before or self._is_losing:
            self._log.error("audit_records_lost", reason="unwritten at the shutdown", lost_so_far=self.dropped)

    def _run(self) -> None:
        super()._run()
        self._close_reader()

    def _open(self) -> int:
        if self._path is None:
            descriptor = os.dup(sys.stdout.fileno())
        else:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
            # By this lock, `kvfence audit verify` tells a log that is still being written from one that was cut short.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._close_reader()
        # The reader stays open, since closing any descriptor of a file releases the process's `AppendLock` on it.
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            with suppress(OSError):
                self._reader = os.open(self._path or f"/dev/fd/{descriptor}", os.O_RDONLY)
        return descriptor

    def _close_reader(self) -> None:
        if self._reader is not None:
            os.close(self._reader)
            self._reader = None

    def _tail(self, size: int) -> bytes:
        """Empty for a pipe, and for a file that cannot be read."""
        with suppress(OSError):
            if self._reader is not None:
                return tail_of(self._reader, size)
        return b""

    def _prepare(self) -> None:
        """Opens the file again if it has been rotated."""
        if self._path and not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._descriptor))):
            old, self._descriptor = self._descriptor, self._open()
            os.close(old)

    def _is_due(self) -> bool:
        return self._chain is not None and self._chain.is_due(self.dropped)

    def _separator(self) -> bytes:
        """Ends a line that a crash or another writer left torn."""
        return b"" if self._tail(1) in (b"", b"\n") else b"\n"

    def _finished(self, lines: list[bytes], is_last: bool) -> bytes:
        if self._chain is None:
            return super()._finished(lines, is_last)
        return self._chain.extend(lines, self.dropped, is_last, last_record(self._tail))

    def _recover(self) -> None:
        self._is_losing = self.is_failing = False

    def _on_failure(self, reason: str) -> None:
        if not self.is_failing:
            self.is_failing = True
            self._log.error("audit_write_failed", reason=reason)

    def _lose(self, count: int) -> None:
        super()._lose(count)
        if not self._is_losing:
            self._is_losing = True
            self._log.error("audit_records_lost", reason="they cannot be written fast enough", lost_so_far=self.dropped)


def _end_of_batch(lines: bytes, start: int) -> int:
    """A batch is as many whole lines as a pipe takes at once, or one line that is longer."""
    return lines.rfind(b"\n", start, start + _ATOMIC_PIPE_BYTES) + 1 or lines.find(b"\n", start) + 1 or len(lines)
