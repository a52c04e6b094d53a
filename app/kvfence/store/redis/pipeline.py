"""One round trip to Redis. The client's own pipeline encodes in Python and sets a timer for every reply."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import hiredis
from redis.asyncio import Connection, ConnectionPool
from redis.exceptions import ResponseError

from kvfence.patience import Patience

Argument = bytes | str | int
Command = tuple[Argument, ...]


async def run_pipeline(pool: ConnectionPool, commands: Sequence[Command]) -> list[Any]:
    """A command that Redis refuses has that error for its reply."""
    connection = await pool.get_connection()  # type: ignore[no-untyped-call]
    try:
        await connection.send_packed_command(b"".join(map(hiredis.pack_command, commands)))  # type: ignore[arg-type]
        with closing(Patience()) as patience:
            return [await _reply(connection, patience) for _ in commands]
    except BaseException:
        # The replies that were not read must not reach the connection's next user.
        await connection.disconnect(nowait=True)
        raise
    finally:
        await pool.release(connection)


async def _reply(connection: Connection, patience: Patience) -> Any:
    try:
        with patience.within(connection.socket_timeout or math.inf):
            return await connection.read_response(timeout=math.inf)
    except ResponseError as refusal:
        return refusal
