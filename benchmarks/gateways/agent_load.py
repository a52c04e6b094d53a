"""Runs many agents at once. Each sends its next request when the reply to its last has ended."""

import asyncio
import secrets
import time
from typing import NamedTuple

import aiohttp

from benchmarks.gateways.canned import SERIAL, TOKEN


class Rates(NamedTuple):
    first: float
    later: float


async def requests_per_second(contender, route, bodies, seconds, agents):
    """All the agents open a conversation, and then all go on with it, so that the two are timed apart."""
    spent, conversations = [0, 0], 0
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        while sum(spent) < seconds:
            crowd = [_Agent(session, contender, route, number) for number in range(agents)]
            for phase, some in enumerate((bodies[:1], bodies[1:])):
                began = time.perf_counter()
                await asyncio.gather(*(agent.send(some) for agent in crowd))
                spent[phase] += time.perf_counter() - began
            conversations += agents
    return Rates(conversations / spent[0], conversations * (len(bodies) - 1) / spent[1])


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
                if TOKEN.encode() not in (answer := await reply.read()) or reply.status != 200:
                    raise RuntimeError(f"{self._url} did not answer an agent: {reply.status} {answer[:500]}")
