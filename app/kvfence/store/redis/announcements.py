"""Listens for new generations, so that a gateway learns of an erase though it has no request of that tenant."""

import asyncio
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kvfence.store.redis.link import Link
from kvfence.store.redis.topology import Address

CHANNEL = "kvf:1:generations"
QUIET_SECONDS = 1.0
RETRY_SECONDS = 0.25
_MESSAGE = re.compile(rb"([0-9a-f]{32}) ([0-9a-f]{32})")

OnGeneration = Callable[[str, bytes], None]
"""Takes a tenant's namespace and its generation, neither of which has been verified."""


async def listen(link: Link, on_generation: OnGeneration) -> None:
    """Any one primary will do, since a Cluster passes each message to all of its nodes."""
    while not link.is_closed:
        # Whatever the client raises, it tries again. The lanes report an outage, and `kvfence check` a refusal.
        with suppress(Exception):
            await _receive(link, random.choice(await link.primaries()), on_generation)
        await asyncio.sleep(RETRY_SECONDS)


async def _receive(link: Link, address: Address, on_generation: OnGeneration) -> None:
    """It subscribes again after each quiet spell, since only a missing reply shows that a connection has died."""
    async with link.connect(address) as client:
        connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        while address in await link.primaries():
            await connection.send_command("SUBSCRIBE", CHANNEL)
            reply = await connection.read_response()
            while reply is not None:
                _deliver(reply, on_generation)
                reply = await connection.read_response(timeout=QUIET_SECONDS)


def _deliver(reply: Any, on_generation: OnGeneration) -> None:
    kind, _, payload = reply
    if kind == b"message" and (message := _MESSAGE.fullmatch(payload)):
        on_generation(message[1].decode(), bytes.fromhex(message[2].decode()))
