"""The operator's log, on stderr: readable on a terminal, JSON anywhere else."""

import io
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr

import structlog
from structlog.typing import FilteringBoundLogger, Processor

from kvfence.telemetry.sink import LineWriter

Log = FilteringBoundLogger

MAX_LOG_BACKLOG_BYTES = 2**20
_CLOSE_SECONDS = 1
_STDERR = 2


class _QueuedStream(io.TextIOBase):
    """A text stream that never waits. When it can write again after dropping lines, it logs how many it dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reported = 0
        self._writer = LineWriter(os.dup(descriptor), MAX_LOG_BACKLOG_BYTES, _CLOSE_SECONDS, self._report_losses)

    def write(self, text: str) -> int:
        self._writer.write(text.encode(errors="backslashreplace"))
        return len(text)

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def close(self) -> None:
        if not self.closed:
            self._writer.close()
        super().close()

    def _report_losses(self) -> None:
        if self._writer.dropped > self._reported:
            self._reported = self._writer.dropped
            open_log().error("log_lines_lost", lost_so_far=self._reported)


@contextmanager
def queued_stderr() -> Iterator[None]:
    """Puts a queue in front of `sys.stderr`, so that neither the log nor a library's warning can block its caller."""
    stream = _QueuedStream(_STDERR)
    with redirect_stderr(stream), closing(stream):
        yield


def open_log() -> Log:
    renderer: Processor = (
        structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    )
    stamp = structlog.processors.TimeStamper("iso", key="time")
    processors: list[Processor] = [structlog.processors.add_log_level, stamp, renderer]
    wrapper = structlog.make_filtering_bound_logger("info")
    log: Log = structlog.wrap_logger(structlog.WriteLogger(sys.stderr), processors, wrapper).bind()
    return log


def describe_crash(error: BaseException) -> dict[str, object]:
    """Returns the error's type and stack, without its message, which could quote a prompt."""
    frames = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    return {"error": type(error).__name__, "stack": frames}
