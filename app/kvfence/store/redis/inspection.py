"""Asks Redis about itself, for `kvfence check`."""

from contextlib import suppress
from typing import Any

from redis.exceptions import AskError, RedisError

from kvfence.errors import ConfigError
from kvfence.store.redis.client import client_for


async def memory_of_each_primary(url: str) -> list[dict[str, Any]]:
    """From INFO, which managed services allow where they forbid CONFIG."""
    topology = client_for(url)
    try:
        memory = []
        for address in filter(None, dict.fromkeys(await topology.routes())):
            async with topology.connect(address) as client:
                with suppress(AskError):  # Another shard has the key; the user's rights were checked first.
                    await client.eval("return 1", 1, "kvf:1:check")
                memory.append(await client.info("memory"))
    except (RedisError, OSError) as error:
        # The library's message can quote the URL.
        raise ConfigError(f"It cannot be used ({type(error).__name__}).") from None
    finally:
        await topology.close()
    return memory
