"""Whether Redis stores and returns an entry, and whether its memory settings let one tenant push out another."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvfence.check.result import Result
from kvfence.errors import ConfigError
from kvfence.policy.models import CachePolicy
from kvfence.store.redis.inspection import TrialError, memory_of_each_primary, missing_rights, try_each_primary

_BOOKKEEPING_BYTES = 700
"""Per entry: its key, its record and its places in two sorted sets."""
_ALLOCATOR_SLACK = 1.25


async def check_redis(url: str | None, quotas: Iterable[CachePolicy]) -> list[Result]:
    needed = sum(
        quota.max_bytes * _ALLOCATOR_SLACK + quota.max_entries * _BOOKKEEPING_BYTES
        for quota in quotas
        if quota.max_entries
    )
    if url is None:
        return [Result("store", "ok", f"In this process, where the quotas could take {_mib(needed)}.")]
    try:
        primaries = await memory_of_each_primary(url)
        await try_each_primary(url)
        missing = await missing_rights(url)
    except TrialError as error:
        fix = "Name a primary that has room, and give its user the rights that docs/storage.md lists."
        return [Result("redis", "fault", str(error), fix)]
    except ConfigError as error:
        return [
            Result(
                "redis", "fault", str(error), "Check KVFENCE_REDIS_URL, its user's rights, and that Redis is running."
            )
        ]
    return [*(_judge(memory, needed / len(primaries)) for memory in primaries), *map(_lacking, missing)]


def _lacking(rights: str) -> Result:
    finding = "Its user lacks a right that guards an erase against a restart or a failover of Redis."
    return Result("redis", "warning", finding, f"Grant {rights}.")


def _judge(memory: Mapping[str, Any], needed: float) -> Result:
    limit, policy = int(memory.get("maxmemory", 0)), memory.get("maxmemory_policy", "noeviction")
    room = limit or int(memory.get("total_system_memory", 0))
    sizes = f"The quotas need up to {_mib(needed)}, and it has {_mib(room)}"
    evicts = limit and policy != "noeviction"
    if room and needed > room:
        harm = f"{policy} lets one tenant evict another" if evicts else "some tenants can fill it for the others"
        fix = f"Give it a maxmemory of {_mib(needed)} and noeviction, or lower max_bytes in cache_policy."
        return Result("redis", "fault" if limit else "warning", f"{sizes}, so {harm}.", fix)
    if evicts:
        finding = f"{sizes}. If other data fills it, {policy} evicts across tenants."
        return Result("redis", "warning", finding, "Set maxmemory-policy to noeviction.")
    return Result("redis", "ok", f"Reachable, and a trial entry was written, read and erased. {sizes}.")


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
