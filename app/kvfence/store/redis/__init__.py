"""The Redis store, which all gateway replicas share."""

from kvfence.store.redis.store import RedisStore

__all__ = ["RedisStore"]
