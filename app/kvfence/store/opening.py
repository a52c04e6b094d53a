"""Chooses the store."""

from kvfence.store.contract import Clock, Store
from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from kvfence.telemetry.logs import Log


def open_store(redis_url: str | None, log: Log, clock: Clock) -> Store:
    return RedisStore(redis_url, log, clock) if redis_url else MemoryStore(clock)
