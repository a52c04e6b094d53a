"""Decides whether this vLLM and this model are ones whose internals the plugin knows."""

from collections import deque
from typing import Any

VERSIONS = ("0.32",)
_SCHEDULERS = ("Scheduler", "AsyncScheduler")


def why_unknown_version(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in VERSIONS:
        return None
    return f"it knows vLLM {', '.join(VERSIONS)}, and this is {version}"


def why_unknown_engine(scheduler: Any) -> str | None:
    if type(scheduler).__name__ not in _SCHEDULERS or not type(scheduler).__module__.startswith("vllm."):
        return f"it does not know the scheduler {type(scheduler).__name__}"
    if not isinstance(scheduler.waiting, deque):
        return "requests are scheduled by priority"
    manager = scheduler.kv_cache_manager
    if not manager.enable_caching:
        return "prefix caching is off"
    groups = manager.coordinator.single_type_managers
    if [type(group).__name__ for group in groups] != ["FullAttentionManager"]:
        kinds = ", ".join(sorted({type(group).__name__ for group in groups}))
        return f"it knows only models with one group of full-attention layers, and this has {len(groups)} ({kinds})"
    if groups[0].block_size != manager.block_pool.hash_block_size:
        return "parts of blocks are cached"
    if scheduler.connector is not None:
        return "a KV connector keeps copies of blocks that it cannot reach"
    return None
