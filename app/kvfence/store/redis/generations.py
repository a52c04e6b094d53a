"""Remembers each tenant's newest generation, so that a rollback of Redis cannot undo an erase.

A generation is 16 bytes: a time in milliseconds (6 bytes, big-endian), 2 random bytes, and a MAC of those 8 under the
tenant's key. Generations therefore sort by age, and nobody without the secret can make one. Earlier releases wrote 16
random bytes. Such a generation is unsigned, and has no place in the order.
"""

import asyncio
import hmac
import random
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvfence.auth.scope import Scope
from kvfence.store.contract import Clock, now_ms
from kvfence.store.redis.shard_router import ShardRouter
from kvfence.store.redis.topology import NodeAddress

_TIME_END, _STAMP_END, _END = 6, 8, 16
CHANNEL = "kvf:1:generations"
QUIET_SECONDS = 1.0
RETRY_SECONDS = 0.25
_MESSAGE = re.compile(rb"([0-9a-f]{32}) ([0-9a-f]{32})")

OnGeneration = Callable[[str, bytes], None]
"""Takes a tenant's namespace and its generation, neither of which has been verified."""


@dataclass(slots=True)
class _KnownGeneration:
    scope: Scope
    generation: bytes
    is_proposal: bool = True
    """Whether this process created the generation in case the tenant had none. Any that Redis holds replaces it."""


class GenerationTracker:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._known: dict[str, _KnownGeneration] = {}

    @property
    def scopes(self) -> list[Scope]:
        return [known.scope for known in self._known.values()]

    def current(self, scope: Scope) -> bytes:
        return (self._known.get(scope.namespace) or self._of(scope)).generation

    def knows(self, scope: Scope) -> bool:
        return scope.namespace in self._known

    def forget(self, scope: Scope) -> None:
        self._known.pop(scope.namespace, None)

    def advance(self, scope: Scope) -> None:
        known = self._of(scope)
        known.generation, known.is_proposal = self._successor(scope, known.generation), False

    def confirm(self, scope: Scope, generation: bytes) -> None:
        """Records that a script ran in this generation. If it was a proposal, Redis has now accepted it."""
        known = self._known.get(scope.namespace)
        if known and known.generation == generation:
            known.is_proposal = False

    def observe(self, scope: Scope, stored: bytes) -> None:
        """Adopts the generation that Redis holds, or else keeps or creates a newer one to replace it with."""
        known = self._of(scope)
        if known.is_proposal or stored == known.generation:
            known.generation, known.is_proposal = stored, False
        elif not _is_signed(scope, stored):
            # This is a forgery, a rollback, or an earlier release's erase. Only a new generation is safe in all three.
            self.advance(scope)
        elif not _is_signed(scope, known.generation) or stored > known.generation:
            known.generation = stored

    def announced(self, namespace: str, generation: bytes) -> None:
        """Anyone who can reach Redis can announce, so only a signed generation counts."""
        known = self._known.get(namespace)
        if known and _is_signed(known.scope, generation):
            self.observe(known.scope, generation)

    def _of(self, scope: Scope) -> _KnownGeneration:
        known = self._known.get(scope.namespace)
        if known is None:
            known = self._known[scope.namespace] = _KnownGeneration(scope, self._successor(scope, b""))
        return known

    def _successor(self, scope: Scope, former: bytes) -> bytes:
        """Returns a generation newer than `former`, even if this process's clock is behind the one that stamped it."""
        earliest = int.from_bytes(former[:_TIME_END]) + 1 if _is_signed(scope, former) else 0
        stamp = max(now_ms(self._clock), earliest).to_bytes(_TIME_END) + secrets.token_bytes(_STAMP_END - _TIME_END)
        return _signed(scope, stamp)


def _signed(scope: Scope, stamp: bytes) -> bytes:
    return (stamp + scope.generation_mac(stamp))[:_END]


def _is_signed(scope: Scope, generation: bytes) -> bool:
    return hmac.compare_digest(generation, _signed(scope, generation[:_STAMP_END]))


async def listen(router: ShardRouter, on_generation: OnGeneration) -> None:
    """Subscribes on one random primary, since a Cluster passes each message to all of its nodes."""
    while not router.is_closed:
        # Every error is retried silently. The shard clients report outages, and `kvfence check` missing permissions.
        with suppress(Exception):
            await _receive(router, random.choice(await router.primaries()), on_generation)
        await asyncio.sleep(RETRY_SECONDS)


async def _receive(router: ShardRouter, address: NodeAddress, on_generation: OnGeneration) -> None:
    """Subscribes again after each quiet period, since only a missing reply shows that a connection has died."""
    async with router.topology.connect(address) as client:
        connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        while address in await router.primaries():
            await connection.send_command("SUBSCRIBE", CHANNEL)
            reply = await connection.read_response()
            while reply is not None:
                _deliver(reply, on_generation)
                reply = await connection.read_response(timeout=QUIET_SECONDS)


def _deliver(reply: Any, on_generation: OnGeneration) -> None:
    kind, _, payload = reply
    if kind == b"message" and (message := _MESSAGE.fullmatch(payload)):
        on_generation(message[1].decode(), bytes.fromhex(message[2].decode()))
