"""What an engine says of its prefix cache. It guides the canary's choice of prompts, and proves nothing."""

import asyncio
import re
from contextlib import suppress
from typing import NamedTuple

from kvfence.apis.base import count
from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.catalog import LIST_SECONDS, models_at
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.plugin.calls import plugin_status
from kvfence.upstream.plugin.status import PluginStatus

_MAX_METRICS_BYTES = 16 * 2**20
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{.*", re.MULTILINE)


class CacheFacts(NamedTuple):
    """A number that the engine does not give is zero."""

    block_tokens: int
    max_tokens: int
    plugin: PluginStatus
    caching_is_off: bool


async def facts_of(caller: CanaryClient) -> CacheFacts:
    client, upstream, url = caller.client, caller.upstream, caller.url
    config, models = b"", []
    if upstream.engine.has_plugin:
        with suppress(UpstreamError, TimeoutError):
            config = await despite_shedding(lambda: _cache_config(caller))
    plugin = await plugin_behind(caller)
    with suppress(UpstreamError):
        models = await despite_shedding(lambda: models_at(client, upstream, url))
    return CacheFacts(
        block_tokens=max([plugin.block_tokens, *map(int, re.findall(rb'\bblock_size="(\d{1,6})"', config))]),
        max_tokens=next((count(one.get("max_model_len")) or 0 for one in models if one["id"] == caller.model), 0),
        plugin=plugin,
        caching_is_off=set(re.findall(rb'\benable_prefix_caching="(\w+)"', config)) == {b"False"},
    )


async def plugin_behind(caller: CanaryClient) -> PluginStatus:
    with suppress(UpstreamError):
        return await plugin_status(caller.client, caller.upstream, caller.url)
    return PluginStatus("it did not answer")


async def _cache_config(caller: CanaryClient) -> bytes:
    async with asyncio.timeout(LIST_SECONDS), caller.client.open(caller.upstream, caller.url + "/metrics") as reply:
        return b"\n".join(_CACHE_CONFIG.findall(await reply.read(_MAX_METRICS_BYTES)))
