"""Background tasks that are restarted after a crash."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from kvfence.telemetry.logs import Log, describe_crash

FIRST_RESTART_SECONDS = 1.0
LONGEST_RESTART_SECONDS = 30.0


def start_supervised(name: str, work: Callable[[], Awaitable[None]], log: Log) -> asyncio.Task[None]:
    """Runs `work` until it returns or is cancelled. Each crash is logged, and followed by a new start."""

    async def supervise() -> None:
        delay = FIRST_RESTART_SECONDS
        while True:
            try:
                return await work()
            except Exception as error:
                log.error("task_crashed", task=name, restart_seconds=delay, **describe_crash(error))
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RESTART_SECONDS)

    # The task gets an empty context, so that it keeps nothing of the request that happened to start it.
    return asyncio.create_task(supervise(), name=name, context=contextvars.Context())
