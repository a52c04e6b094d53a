"""A time limit for each of a task's many waits, on one timer: `asyncio.timeout` would set one for every token."""

import asyncio
from types import TracebackType


class Patience:
    """Raises `TimeoutError` from a `with` block that waits too long. Time between blocks is not counted."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop = task, task.get_loop()
        self._due: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = 0.0
        self._ran_out = False

    def within(self, seconds: float) -> "Patience":
        self._due = self._loop.time() + seconds
        if self._timer is None or self._due < self._rings_at:
            self._ring_at(self._due)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        self._due = None
        if self._ran_out:
            self._ran_out = False
            if self._task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise TimeoutError

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _ring_at(self, moment: float) -> None:
        self.close()
        self._timer, self._rings_at = self._loop.call_at(moment, self._ring), moment

    def _ring(self) -> None:
        self._timer = None
        if self._due is None:
            return
        if self._due > self._rings_at:
            self._ring_at(self._due)
        else:
            self._ran_out = True
            self._task.cancel()
