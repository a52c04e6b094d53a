"""A time limit for each of a task's many waits, on one timer: `asyncio.timeout` would set one for every token."""

import asyncio
from types import TracebackType


class ReusableTimeout:
    """Raises `TimeoutError` from a `with` block that waits too long. Time between blocks is not counted."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop = task, task.get_loop()
        self._due: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._fires_at = 0.0
        self._expired = False

    def within(self, seconds: float) -> "ReusableTimeout":
        self._due = self._loop.time() + seconds
        if self._timer is None or self._due < self._fires_at:
            self._schedule(self._due)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self._due = None
        if self._expired:
            self._expired = False
            if self._task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise TimeoutError

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _schedule(self, moment: float) -> None:
        self.close()
        self._timer, self._fires_at = self._loop.call_at(moment, self._on_timer), moment

    def _on_timer(self) -> None:
        self._timer = None
        if self._due is None:
            return
        if self._due > self._fires_at:
            self._schedule(self._due)
        else:
            self._expired = True
            self._task.cancel()
