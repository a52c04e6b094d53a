"""A Redis, and the things that happen to it. Each fault lasts while its `with` block does."""

import asyncio
import signal
from contextlib import asynccontextmanager

from redis.asyncio import Redis

from tests.support.redis import redis_server


class FaultyRedis:
    def __init__(self, stack):
        self._stack = stack
        self._server = stack.enter_context(redis_server())
        self.url = self._server.url
        self.faults = [self.paused, self.killed, self.flushed, self.scripts_flushed]

    @asynccontextmanager
    async def paused(self):
        self._server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.process.send_signal(signal.SIGCONT)

    @asynccontextmanager
    async def killed(self):
        self._server.process.kill()
        self._server.process.wait()
        yield
        self._server = await asyncio.to_thread(self._stack.enter_context, redis_server(port=self._server.port))

    @asynccontextmanager
    async def flushed(self):
        async with Redis.from_url(self.url) as redis:
            await redis.flushall()
        yield

    @asynccontextmanager
    async def scripts_flushed(self):
        async with Redis.from_url(self.url) as redis:
            await redis.script_flush()
        yield
