"""The store that replicas share."""

from kvfence.store.redis.store import RedisStore

__all__ = ["RedisStore"]
