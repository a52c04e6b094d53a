"""Runs many agents at once. Each sends its next request when the reply to its last has ended."""

import asyncio
import secrets
import time
from typing import NamedTuple

import aiohttp

from benchmarks.gateways.canned import SERIAL, STREAM_ENDING, TOKEN


class Rates(NamedTuple):
    first: float
    later: float


async def requests_per_second(contender, route, bodies, seconds, agents):
    """Times first requests of the full size. Then it opens shorter conversations, and times their growth to that."""
    spent, conversations = [0, 0], 0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        while sum(spent) < seconds:
            new, growing = ([_Agent(session, contender, route, n) for n in range(agents)] for _ in range(2))
            spent[0] += await _seconds_for(new, bodies[-1:])
            await _seconds_for(growing, bodies[:1])
            spent[1] += await _seconds_for(growing, bodies[1:])
            conversations += agents
    return Rates(conversations / spent[0], conversations * (len(bodies) - 1) / spent[1])


async def _seconds_for(agents, bodies):
    began = time.perf_counter()
    await asyncio.gather(*(agent.send(bodies) for agent in agents))
    return time.perf_counter() - began


class _Agent:
    def __init__(self, session, contender, route, number):
        self._session, self._url, self._serial = session, contender.url + route, secrets.token_hex(4).encode()
        key = contender.keys[number % len(contender.keys)]
        self._headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        self._headers |= contender.headers | contender.route_headers.get(route, {})

    async def send(self, bodies):
        for body in bodies:
            data = body.replace(SERIAL.encode(), self._serial)
            async with self._session.post(self._url, data=aiohttp.BytesPayload(data), headers=self._headers) as reply:
                answer = await reply.read()
                if reply.status != 200 or TOKEN.encode() not in answer or not STREAM_ENDING.search(answer):
                    raise RuntimeError(f"{self._url} did not answer an agent: {reply.status} {answer[:500]}")
