"""Accepts connections at a pace that lets each be heard before newer ones can push it out."""

import asyncio
import socket
from collections.abc import Callable

from kvfence.http.client_socket import NEW_CONNECTIONS, ClientSocket, Connections

# asyncio would take the whole backlog in one pass of the loop, past any limit on files, and uvloop only one.
_ACCEPTS_PER_PASS = 16
_RETRY_SECONDS = 0.1


class Acceptor:
    def __init__(self, listener: socket.socket, new_socket: Callable[[], ClientSocket], shared: Connections) -> None:
        self._listener = listener
        self._new_socket = new_socket
        self._scheduler = shared.scheduler
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        if self._opening:
            await asyncio.wait(self._opening)

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(0 if self._scheduler.is_backlogged(NEW_CONNECTIONS) else _ACCEPTS_PER_PASS):
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # The system is out of files or memory. The listener stays readable, and would spin the loop.
                self._loop.remove_reader(self._listener.fileno())
                self._retry = self._loop.call_later(_RETRY_SECONDS, self._watch)
                return
            task = self._loop.create_task(self._open(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._new_socket, client)
        except OSError:
            client.close()
