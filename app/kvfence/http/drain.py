"""Lets the requests in flight finish, and turns new ones away."""

import asyncio
from contextlib import suppress

from kvfence.errors import RequestError


def shutting_down() -> RequestError:
    headers = {"retry-after": "1", "connection": "close"}
    return RequestError(503, "shutting_down", "The gateway is shutting down. Send the request again.", headers=headers)


class Drain:
    """A context manager, to be held for the length of each request."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._draining = False
        self._drained = asyncio.Event()

    def require_open(self) -> None:
        if self._draining:
            raise shutting_down()

    def __enter__(self) -> None:
        self.require_open()
        self._in_flight += 1

    def __exit__(self, *error: object) -> None:
        self._in_flight -= 1
        if self._draining and not self._in_flight:
            self._drained.set()

    async def wait(self, seconds: float) -> None:
        self._draining = True
        if self._in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
