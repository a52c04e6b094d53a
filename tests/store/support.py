import secrets
import time

from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.policy.models import CachePolicy, Policy, TenantPolicy
from kvfence.store.memory import MemoryStore


class FakeClock:
    """Stands still until it is moved, or told to follow real time."""

    def __init__(self):
        self.now = 1_800_000_000.0
        self.real = False

    def __call__(self):
        return time.time() if self.real else self.now


class Tenants:
    """Under a secret of their own, so that tests share a Redis without meeting."""

    def __init__(self):
        self._keyring = Keyring(secrets.token_hex(32))

    def scope(self, name="a", **cache_policy):
        policy = Policy(tenants={name: TenantPolicy()}, cache_policy={name: CachePolicy(**cache_policy)})
        return Scope(Tenant(name, policy, self._keyring))


def many(count, value=b"v"):
    return {f"id{number}": value for number in range(count)}


async def put(store, scope, entries):
    return await store.finish(scope, (await store.begin(scope, [])).generation, entries)


async def present(store, scope, ids):
    ids = list(ids)
    found = await store.begin(scope, ids)
    assert found.reachable
    return [entry_id for entry_id, value in zip(ids, found.values, strict=True) if value is not None]


def root_of(scope):
    return f"kvf:1:{{{scope.namespace}}}:"


def keys_of(redis, scope):
    return {key.decode().removeprefix(root_of(scope)) for key in redis.keys(root_of(scope) + "*")}


def only_generation_left(store, redis, scope):
    """Looks without calling the store, which would tidy."""
    if isinstance(store, MemoryStore):
        return scope.namespace not in {*store._partitions, *store._timers}
    return keys_of(redis, scope) == {"generation"}
