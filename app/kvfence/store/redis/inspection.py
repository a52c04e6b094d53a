"""Asks Redis about itself, and tries it out, for `kvfence check`."""

import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog
from redis.crc import key_slot
from redis.exceptions import NoPermissionError, RedisError

from kvfence.errors import ConfigError, StoreUnavailableError
from kvfence.policy.models import CachePolicy, LimitPolicy, Policy
from kvfence.store.claims import Claim, Settlement
from kvfence.store.contract import Note
from kvfence.store.redis.announcements import CHANNEL
from kvfence.store.redis.client import client_for
from kvfence.store.redis.store import RedisStore, key_of
from kvfence.store.redis.topology import Address, Routes, Topology
from kvfence.tenancy.keys import Keyring
from kvfence.tenancy.scope import Scope
from kvfence.tenancy.tenant import Tenant

_LIMITS = LimitPolicy(requests_per_minute=10, tokens_per_minute=10, max_concurrency=1)
_LEFT_BY_AN_ERASE = ("generation", "requests", "tokens", "tally")


class TrialError(ConfigError):
    """Redis answers, but does not do what the gateway needs."""


async def memory_of_each_primary(url: str) -> list[dict[str, Any]]:
    """From INFO, which managed services allow where they forbid CONFIG."""
    memory = []
    async with _connected(url) as (topology, routes):
        for address in _primaries(routes):
            async with topology.connect(address) as client:
                memory.append(await client.info("memory"))
    return memory


async def try_each_primary(url: str) -> None:
    """Takes a made-up tenant through the gateway's own scripts, and removes it again. Raises `TrialError`."""
    async with _connected(url) as (topology, routes):
        for address in _primaries(routes):
            scope = _made_up_tenant(routes, address)
            try:
                await _try(url, scope)
            finally:
                with suppress(RedisError, OSError):
                    async with topology.connect(address) as client:
                        await client.unlink(*(key_of(scope, name) for name in _LEFT_BY_AN_ERASE))


async def missing_rights(url: str) -> list[str]:
    """The ACL rules that the user lacks, of those without which the cache works but an erase is less sure."""
    missing = []
    async with _connected(url) as (topology, routes), topology.connect(_primaries(routes)[0]) as client:
        try:
            await topology.registered_replicas(client)
        except NoPermissionError:
            missing.append(topology.right_to_list_replicas)
        try:
            await client.publish(CHANNEL, "")
            await client.execute_command("SUBSCRIBE", CHANNEL)  # type: ignore[no-untyped-call]
        except NoPermissionError:
            missing.append("&kvf:* +publish +subscribe")
    return missing


@asynccontextmanager
async def _connected(url: str) -> AsyncIterator[tuple[Topology, Routes]]:
    topology = client_for(url)
    try:
        yield topology, await topology.routes()
    except (RedisError, OSError) as error:
        # The library's message can quote the URL.
        raise ConfigError(f"It cannot be used ({type(error).__name__}).") from None
    finally:
        await topology.close()


def _primaries(routes: Routes) -> list[Address]:
    return list(filter(None, dict.fromkeys(routes)))


def _made_up_tenant(routes: Routes, address: Address) -> Scope:
    """Its secret is random, so it shares no key with a real tenant. It lives on the given primary."""
    policy = Policy(cache_policy={"default": CachePolicy(ttl_seconds=60)}, limit_policy={"default": _LIMITS})
    keyring = Keyring(secrets.token_hex(32))
    scopes = (Scope(Tenant(str(number), policy, keyring)) for number in itertools.count())
    return next(scope for scope in scopes if routes[key_slot(key_of(scope).encode())] == address)


async def _try(url: str, scope: Scope) -> None:
    store = RedisStore(url, structlog.wrap_logger(structlog.ReturnLogger()))
    try:
        works = False
        with suppress(StoreUnavailableError):
            works = await _round_trip(store, scope)
        if not works or store.health.errors:
            cause = store.health.cause or "what was written did not come back, or could not be erased"
            raise TrialError(f"A trial write and read failed ({cause}).")
    finally:
        await store.close()


async def _round_trip(store: RedisStore, scope: Scope) -> bool:
    claim, value = Claim("check", True, "always", 2, "lease"), secrets.token_bytes(16)
    generation = (await store.begin(scope, ["entry"], claim)).generation
    await store.renew(scope, claim)
    await store.finish(scope, generation, {"entry": value}, Note("feed", value), Settlement(claim.id, claim.lease, 1))
    found, page = await store.begin(scope, ["entry"]), await store.notes(scope, generation, "feed", 0)
    counts = await store.tally(scope, {"requests": 1})
    # A lowered TTL makes the scripts scan what is stored.
    scope.policy = CachePolicy(ttl_seconds=59)
    held, erased = await store.tidy(scope), await store.erase(scope)
    await store.replicate(scope)
    was_read = list(found.values) == [value] and list(page.notes) == [("entry", value)]
    return was_read and counts == {"requests": 1} and held.entries == erased.entries == 1
