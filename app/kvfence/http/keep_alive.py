"""Keeps a silent stream from looking dead to the proxies on its way."""

import asyncio
from collections.abc import Callable, Coroutine

SILENCE_SECONDS = 15
COMMENT = b": keep-alive\n\n"


class KeepAlive:
    """Calls `send_comment` after each stretch of silence. It has one timer, however many events pass."""

    def __init__(self, send_comment: Callable[[], Coroutine[None, None, None]]) -> None:
        self._send_comment = send_comment
        self._loop = asyncio.get_running_loop()
        self._last_write = self._loop.time()
        self._sending: asyncio.Task[None] | None = None
        self._timer = self._loop.call_at(self._last_write + SILENCE_SECONDS, self._ring)

    async def before_write(self, last: bool) -> None:
        """Lets a comment that is on its way go first, since it may carry the reply's head."""
        self._last_write = self._loop.time()
        if last:
            self.stop()
        if self._sending:
            sending, self._sending = self._sending, None
            await sending

    def stop(self) -> None:
        self._timer.cancel()

    def _ring(self) -> None:
        now = self._loop.time()
        if now - self._last_write >= SILENCE_SECONDS * 0.99:  # A timer may ring a little early.
            self._last_write = now
            if self._sending is None or self._sending.done():
                self._sending = self._loop.create_task(self._send_comment())
        self._timer = self._loop.call_at(self._last_write + SILENCE_SECONDS, self._ring)
