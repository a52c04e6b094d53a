"""The operator's log, on stderr: readable on a terminal, JSON anywhere else."""

import sys
import traceback

import structlog
from structlog.typing import FilteringBoundLogger, Processor

Log = FilteringBoundLogger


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
    """Where it happened, without the exception's message, which could quote a prompt."""
    frames = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    return {"error": type(error).__name__, "stack": frames}
