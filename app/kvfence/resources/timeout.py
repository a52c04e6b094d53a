"""Time limits on waits."""

import asyncio
from contextlib import suppress
from types import TracebackType


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    """Returns when the event is set or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class ReusableTimeout:
    """Raises `TimeoutError` from a `with` block that waits too long. Time between blocks is not counted.

    It serves a task's many waits with one timer, where `asyncio.timeout` would set one for every token.
    """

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
