"""The entry point, which vLLM calls once in each of its processes, whatever its release."""

import functools
from typing import Any

from kvfence_vllm.adapter.media import salt_media_hashes
from kvfence_vllm.adapter.scratch import remember_arguments
from kvfence_vllm.core import CorePlugin
from kvfence_vllm.guard import Guard


def install() -> None:
    """Each part is installed on its own, so that the status route can say which are missing."""
    Guard("the engine core").set_up(_install_in_core)
    Guard("suffix decoding").set_up(_end_shared_suffixes)
    Guard("the API server").set_up(_install_in_server)


def _install_in_core() -> None:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.engine.core import EngineCoreProc

    read_requests = EngineCoreProc.process_input_sockets

    # vLLM loads plugins from within the core's constructor, whose last act is to wait for this thread to be ready.
    @functools.wraps(read_requests)
    def attach_and_read(core: Any, *args: Any, **options: Any) -> Any:
        Guard("the engine core").set_up(_attach, core)
        return read_requests(core, *args, **options)

    remember_arguments(KVCacheManager)
    EngineCoreProc.process_input_sockets = attach_and_read


def _attach(core: Any) -> None:
    plugin = CorePlugin(core)
    plugin.sweep_regularly()
    core.kvfence_status, core.kvfence_erase = plugin.status, plugin.erase
    core.kvfence_announce, core.kvfence_reuse = plugin.announce, plugin.reuse


def _end_shared_suffixes() -> None:
    """A worker is not told a request's salt, so suffix decoding may draft only from each request's own text."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_speculative_config

    @functools.wraps(create)
    def without_past_answers(*args: Any, **options: Any) -> Any:
        config = create(*args, **options)
        if getattr(config, "method", None) == "suffix":
            config.suffix_decoding_max_cached_requests = 0
        return config

    EngineArgs.create_speculative_config = without_past_answers


def _install_in_server() -> None:
    """vLLM's group of endpoint plugins does not serve, since it loads only what VLLM_PLUGINS names."""
    from vllm.entrypoints.launchers import app as launcher

    from kvfence_vllm.routes import add_routes

    register_routers, media = launcher.register_api_routers, Guard("the media caches")

    def register_ours_too(args: Any, app: Any, *rest: Any, **options: Any) -> None:
        async def call_each_rank(method: str, *arguments: Any) -> Any:
            return await app.state.engine_client.engine_core.call_utility_all_async(method, *arguments)

        register_routers(args, app, *rest, **options)
        Guard("the API server").set_up(add_routes, app, call_each_rank, media)

    media.set_up(salt_media_hashes, media)
    launcher.register_api_routers = register_ours_too
