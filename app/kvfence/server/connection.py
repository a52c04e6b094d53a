"""What ASGI does not tell an app of its connection, or tells it only at the cost of a task or a packet."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Protocol

from starlette.types import Scope

from kvfence.errors import KvfenceError

SCOPE_KEY = "kvfence.connection"


class ClientLeftError(KvfenceError):
    """The client has hung up, so there is nobody to answer."""


class _HttpProtocol(Protocol):
    def authenticate(self, owner: str) -> None: ...
    def close(self) -> None: ...
    def is_closing(self) -> bool: ...


class ClientConnection:
    """Stands for the connection during one request. uvicorn writes the reply through it, as its transport.

    As a context manager, it cancels the block and raises `ClientLeftError` when the client hangs up. It may be
    entered again and again. A hang-up between two blocks cancels nothing, and entering the next one raises.
    """

    def __init__(self, protocol: _HttpProtocol, write: Callable[[bytes], None]) -> None:
        self.is_authenticated = False
        self.has_whole_body = False
        self._protocol = protocol
        self._write = write
        self._holds_next = self._hung_up = False
        self._held = b""
        self._serving: asyncio.Task[object] | None = None

    def authenticate(self, owner: str) -> None:
        """Moves the connection from the keyless ones, which are shed first, to its owner's share."""
        self.is_authenticated = True
        self._protocol.authenticate(owner)

    def hold_head(self) -> None:
        """Keeps the next write for the one after it, so that a reply's head goes out with the start of its body."""
        self._holds_next = True

    def write(self, data: bytes) -> None:
        if self._holds_next:
            self._holds_next = False
            self._held = data
        else:
            self._write(self._held + data)
            self._held = b""

    def close(self) -> None:
        self._protocol.close()

    def is_closing(self) -> bool:
        return self._protocol.is_closing()

    def hang_up(self) -> None:
        if self._serving and not self._hung_up:
            self._serving.cancel()
        self._hung_up = True

    def __enter__(self) -> None:
        if self._hung_up:
            raise ClientLeftError
        self._serving = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        task = self._serving
        self._serving = None
        if self._hung_up and task and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise ClientLeftError


def connection_of(scope: Scope) -> ClientConnection | None:
    """Returns None under another ASGI server, where the app works without these aids."""
    return scope.get(SCOPE_KEY)
