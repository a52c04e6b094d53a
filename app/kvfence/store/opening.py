"""Chooses the store."""

from kvfence.store.contract import Clock, Store
from kvfence.store.memory import DEFAULT_CAPACITY, MemoryStore
from kvfence.store.redis import RedisStore
from kvfence.telemetry.logs import Log


def open_store(redis_url: str | None, log: Log, clock: Clock, memory_bytes: int = DEFAULT_CAPACITY) -> Store:
    """`memory_bytes` is the capacity of the in-memory store. Redis's capacity comes from its own `maxmemory`."""
    return RedisStore(redis_url, log, clock) if redis_url else MemoryStore(clock, memory_bytes)
