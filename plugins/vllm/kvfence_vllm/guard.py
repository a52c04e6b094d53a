"""Keeps the plugin's own faults from the engine."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")
LOGGER = "vllm.kvfence"
OTHER_RELEASE = "Upgrade the plugin, or use a vLLM release that its page lists. vLLM's log has the details."


class Obstacle(NamedTuple):
    """Why a part of the plugin is off."""

    reason: str
    remedy: str | None
    """None if the engine has no use for that part."""


class UnsupportedError(Exception):
    def __init__(self, reason: str, remedy: str | None = OTHER_RELEASE) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(reason, remedy)


class Guard:
    """Runs one part's code. After one fault it runs none again, and vLLM goes on as it would alone."""

    def __init__(self, part: str) -> None:
        self.obstacle: Obstacle | None = None
        self._part = part

    def set_up(self, work: Callable[..., Result], *args: Any) -> Result | None:
        try:
            return work(*args)
        except Exception as error:
            self._stop(error, "it does not know this vLLM's internals", OTHER_RELEASE)
            return None

    def run(self, work: Callable[..., Result], *args: Any) -> Result | None:
        if self.obstacle:
            return None
        try:
            return work(*args)
        except Exception as error:
            self._stop(
                error, "it has stopped after a fault of its own", "Restart vLLM, and report the trace in its log."
            )
            return None

    def _stop(self, error: Exception, reason: str, remedy: str) -> None:
        is_known = isinstance(error, UnsupportedError)
        # An exception's text may quote a salt, so the reason has only its type.
        unknown = Obstacle(f"{reason} ({type(error).__name__})", remedy)
        self.obstacle = error.obstacle if isinstance(error, UnsupportedError) else unknown
        message = "The kvfence plugin leaves %s alone, since %s."
        logging.getLogger(LOGGER).warning(message, self._part, self.obstacle.reason, exc_info=not is_known)
