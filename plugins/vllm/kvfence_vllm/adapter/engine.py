"""Reads an engine core's configuration, and hooks its input."""

import threading
import time
from collections.abc import Callable
from typing import Any

from kvfence_vllm.adapter.pool import PartitionedPool, layout_of
from kvfence_vllm.adapter.scheduler import FairScheduling
from kvfence_vllm.guard import Guard, UnsupportedError
from kvfence_vllm.label import SaltWatch


def generates(core: Any) -> bool:
    return bool(core.vllm_config.model_config.runner_type == "generate")


def longest_request(core: Any) -> int:
    return int(core.vllm_config.model_config.max_model_len)


def connectors_of(core: Any) -> list[str]:
    config = core.vllm_config.kv_transfer_config
    return _connectors_in(vars(config)) if config and config.kv_connector else []


def _connectors_in(config: dict[str, Any]) -> list[str]:
    parts = config.get("kv_connector_extra_config", {}).get("connectors", ())
    return [name for part in parts for name in _connectors_in(part)] or [config["kv_connector"]]


def require_prefix_cache(core: Any) -> None:
    if not (core.vllm_config.cache_config.enable_prefix_caching and core.scheduler.kv_cache_config.kv_cache_groups):
        remedy = "Start vLLM with --enable-prefix-caching, or remove the plugin." if generates(core) else None
        raise UnsupportedError("prefix caching is off", remedy)


def require_no_shared_suffixes(core: Any) -> None:
    speculation = core.vllm_config.speculative_config
    if speculation and speculation.method == "suffix" and speculation.suffix_decoding_max_cached_requests:
        raise UnsupportedError("it could not turn them off", "Set suffix_decoding_max_cached_requests to 0.")


def partition_pool(core: Any, guard: Guard) -> tuple[PartitionedPool, FairScheduling]:
    manager = core.scheduler.kv_cache_manager
    pool = PartitionedPool(manager.block_pool, layout_of(manager, core.scheduler.max_num_scheduled_tokens), guard)
    return pool, FairScheduling(core.scheduler, pool)


def public_room(core: Any) -> int:
    """Returns the most blocks to pin: a quarter of the pool, unless the longest request would then never run."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    config = core.scheduler.kv_cache_config
    longest = round(config.num_blocks / get_max_concurrency_for_kv_cache_config(core.vllm_config, config))
    return int(min((config.num_blocks - 1) // 4, config.num_blocks - 1 - longest))


def salt_unsalted_requests(core: Any, watch: SaltWatch, guard: Guard) -> None:
    """It is done on the core's input thread, before a grammar is compiled or a connector hears of the request."""
    preprocess = core.preprocess_add_request

    def add_salt(request: Any) -> None:
        salt = watch.salt_for(request.cache_salt)
        if salt != request.cache_salt:
            request.cache_salt = salt
            if hasattr(request, "block_hashes"):
                request.block_hashes = None  # A front end may have hashed the prompt already.

    def salting(request: Any, *args: Any, **options: Any) -> Any:
        guard.run(add_salt, request)
        return preprocess(request, *args, **options)

    core.preprocess_add_request = salting


def call_regularly(core: Any, seconds: float, work: Callable[[], None]) -> None:
    """`work` runs on the core's own thread. An idle core blocks on its input queue, so it is woken through that."""
    from vllm.v1.engine import EngineCoreRequestType

    handle, queue, wakeup = core._handle_client_request, core.input_queue, EngineCoreRequestType.WAKEUP

    def handle_and_work(kind: object, *args: Any) -> None:
        handle(kind, *args)
        if kind is wakeup:
            work()

    def keep_waking() -> None:
        while True:
            time.sleep(seconds)
            queue.put_nowait((wakeup, None))

    core._handle_client_request = handle_and_work
    threading.Thread(target=keep_waking, name="kvfence-sweep", daemon=True).start()
