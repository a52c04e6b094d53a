"""What ASGI does not tell an app of its connection, or tells it only at the cost of a task or a packet."""

import asyncio
from types import TracebackType

from starlette.types import Scope

from kvfence.errors import KvfenceError
from kvfence.server.client_socket import ClientSocket

SCOPE_KEY = "kvfence.connection"


class ClientLeftError(KvfenceError):
    """The client has hung up, so there is nobody to answer."""


class ClientConnection:
    """Stands for the connection during one request. The reply is written through it.

    As a context manager, it cancels the block and raises `ClientLeftError` when the client hangs up.
    """

    def __init__(self, transport: ClientSocket) -> None:
        self._transport = transport
        self._holds_next = self._hung_up = False
        self._held = b""
        self.is_authenticated = False
        self._serving: asyncio.Task[object] | None = None
        self.close, self.is_closing = transport.close, transport.is_closing

    def authenticate(self, owner: str) -> None:
        """Moves the connection from the keyless ones, which are shed first, to its owner's share."""
        self.is_authenticated = True
        self._transport.owner = owner
        self._transport.wake()

    def hold_head(self) -> None:
        """Keeps the next write for the one after it, so that a reply's head goes out with the start of its body."""
        self._holds_next = True

    def write(self, data: bytes) -> None:
        if self._holds_next:
            self._holds_next, self._held = False, data
        elif self._held:
            self._transport.writelines((self._held, data))
            self._held = b""
        else:
            self._transport.write(data)

    def hang_up(self) -> None:
        self._hung_up = True
        if self._serving:
            self._serving.cancel()

    def __enter__(self) -> None:
        if self._hung_up:
            raise ClientLeftError
        self._serving = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        task, self._serving = self._serving, None
        if self._hung_up and task and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise ClientLeftError


def connection_of(scope: Scope) -> ClientConnection | None:
    """Returns None under another ASGI server, where the app works without these aids."""
    return scope.get(SCOPE_KEY)
