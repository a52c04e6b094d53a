"""Asks Redis about itself, for `kvfence check`."""

from typing import Any

from redis.exceptions import RedisError

from kvfence.errors import ConfigError
from kvfence.store.redis.client import client_for


async def memory_of_each_primary(url: str) -> list[dict[str, Any]]:
    """From INFO, which managed services allow where they forbid CONFIG."""
    client = client_for(url)
    try:
        await client.eval("return 1", 1, "kvf:1:check")
        return [await client.info("memory")]
    except (RedisError, OSError) as error:
        # The library's message can quote the URL.
        raise ConfigError(f"It cannot be used ({type(error).__name__}).") from None
    finally:
        await client.aclose()
