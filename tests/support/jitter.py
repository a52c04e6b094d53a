"""A pytest plugin that finds races, by delaying the upstream's replies, Redis calls and threads at random."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from redis.asyncio.connection import Connection

from tests.support.upstream import Upstream

CHANCE, LONGEST_SECONDS, SECONDS_FOR_A_TEST = 0.4, 0.3, 4


class Delays:
    def __init__(self):
        self._draws, self._left = Random(), SECONDS_FOR_A_TEST

    def next(self, scale=1):
        if self._left <= 0 or self._draws.random() > CHANCE * scale:
            return 0
        seconds = self._draws.random() ** 2 * LONGEST_SECONDS * scale
        self._left -= seconds
        return seconds


@pytest.fixture(autouse=True)
def _jitter(monkeypatch):
    delays = Delays()
    answer, send_command, submit = Upstream.__call__, Connection.send_packed_command, ThreadPoolExecutor.submit

    async def answer_late(upstream, scope, receive, send):
        async def send_late(message):
            if message["type"] == "http.response.start":
                await asyncio.sleep(delays.next())
            await send(message)

        await asyncio.sleep(delays.next())
        await answer(upstream, scope, receive, send_late)

    async def send_command_late(*args, **options):
        # A longer delay would make the gateway take Redis for down.
        await asyncio.sleep(delays.next(scale=1 / 3))
        await send_command(*args, **options)

    def run_late(work, /, *args, **options):
        time.sleep(delays.next())
        return work(*args, **options)

    monkeypatch.setattr(Upstream, "__call__", answer_late)
    monkeypatch.setattr(Connection, "send_packed_command", send_command_late)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda pool, /, *job, **kw: submit(pool, run_late, *job, **kw))
