"""Chooses the store."""

from kvfence.auth.keys import Keyring
from kvfence.settings import Settings
from kvfence.store.contract import Clock, Store
from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from kvfence.store.rotating import RotatingStore
from kvfence.telemetry.logs import Log


def open_store(settings: Settings, log: Log, clock: Clock) -> Store:
    if not settings.redis_url:
        return MemoryStore(clock, settings.store_memory)
    store = RedisStore(settings.redis_url, log, clock, witnesses=not settings.database_url)
    return RotatingStore(store) if Keyring.of(settings).previous else store
