"""Checks Redis's memory settings, permissions and scripts, for `kvfence check`."""

import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog
from redis.exceptions import NoPermissionError, RedisError

from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.errors import ConfigError, StoreUnavailableError
from kvfence.policy.models import CachePolicy, LimitPolicy, Policy
from kvfence.store.contract import VectorRecord
from kvfence.store.limits import LimitRequest, Settlement
from kvfence.store.redis.calls import key_of
from kvfence.store.redis.generations import CHANNEL
from kvfence.store.redis.store import RedisStore
from kvfence.store.redis.topology import NodeAddress, Routes, Topology, topology_of

_LIMITS = LimitPolicy(requests_per_minute=10, tokens_per_minute=10, max_concurrency=1)
_KEYS_LEFT_AFTER_ERASE = ("generation", "requests", "tokens", "tally")


class TrialError(ConfigError):
    """Redis answers, but does not do what the gateway needs."""


async def memory_of_each_primary(url: str) -> list[dict[str, Any]]:
    memory = []
    async with _connected(url) as (topology, routes):
        for address in routes.primaries:
            async with topology.connect(address) as client:
                memory.append(await topology.memory_of(client))
    return memory


async def try_each_primary(url: str) -> None:
    """Runs the gateway's scripts for a temporary tenant on each primary, then cleans up. Raises `TrialError`."""
    async with _connected(url) as (topology, routes):
        for address in routes.primaries:
            scope = _temporary_tenant(routes, address)
            try:
                await _try(url, scope)
            finally:
                with suppress(RedisError, OSError):
                    async with topology.connect(address) as client:
                        await client.unlink(*(key_of(scope, name) for name in _KEYS_LEFT_AFTER_ERASE))


async def missing_permissions(url: str) -> list[str]:
    """Returns the optional ACL rules that the user lacks. Without them the cache works, but an erase is less sure."""
    missing = []
    async with _connected(url) as (topology, routes), topology.connect(routes.primaries[0]) as client:
        try:
            await topology.registered_replicas(client)
        except NoPermissionError:
            missing.append(topology.replica_list_permission)
        try:
            await client.publish(CHANNEL, "")
            await client.execute_command("SUBSCRIBE", CHANNEL)  # type: ignore[no-untyped-call]
        except NoPermissionError:
            missing.append("&kvf:* +publish +subscribe")
    return missing


@asynccontextmanager
async def _connected(url: str) -> AsyncIterator[tuple[Topology, Routes]]:
    topology = topology_of(url)
    try:
        yield topology, await topology.routes()
    except (RedisError, OSError) as error:
        # The library's message can quote the URL.
        raise ConfigError(f"It cannot be used ({type(error).__name__}).") from None
    finally:
        await topology.close()


def _temporary_tenant(routes: Routes, address: NodeAddress) -> Scope:
    """Returns a tenant that hashes to this primary. Its secret is random, so it shares no key with a real tenant."""
    policy = Policy(cache_policy={"default": CachePolicy(ttl_seconds=60)}, limit_policy={"default": _LIMITS})
    keyring = Keyring(secrets.token_hex(32))
    scopes = (Scope(Tenant(str(number), policy, keyring)) for number in itertools.count())
    return next(scope for scope in scopes if routes.primary_of(key_of(scope)) == address)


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
    accounts, value = scope.tenant.accounts, secrets.token_bytes(16)
    request = LimitRequest("check", True, "always", 2, "lease", accounts=accounts)
    generation = (await store.begin(scope, ["entry"], request)).generation
    await store.renew(scope, request)
    await store.finish(
        scope,
        generation,
        {"entry": value},
        VectorRecord("feed", value),
        Settlement(request.id, request.lease, 1, accounts=accounts),
    )
    found, page = await store.begin(scope, ["entry"]), await store.vectors(scope, generation, "feed", 0)
    counts = await store.add_counts(scope, {"requests": 1})
    # A lowered TTL makes the scripts scan what is stored.
    scope.policy = CachePolicy(ttl_seconds=59)
    held, erased = await store.tidy(scope), await store.erase(scope)
    await store.replicate(scope)
    was_read = list(found.values) == [value] and list(page.vectors) == [("entry", value)]
    return was_read and counts == {"requests": 1} and held.entries == erased.entries == 1
