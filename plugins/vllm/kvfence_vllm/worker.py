"""Functions that the engine runs in each of its workers, which hold the KV cache's memory."""

import logging
from typing import Any

from kvfence_vllm.pool import LOGGER


def zero_blocks(worker: Any, blocks: list[int]) -> bool:
    """Uses the zeroing that vLLM has for hybrid models, and returns whether that worked."""
    runner = worker.model_runner
    try:
        if worker.device.type != "cpu" and not _zeroer_of(runner):
            runner._init_kv_zero_meta()
        if hasattr(runner, "_zero_block_ids"):
            runner._zero_block_ids(blocks)
        else:
            runner.kv_block_zeroer.zero_block_ids(blocks)
    except Exception as error:
        logging.getLogger(LOGGER).warning("The kvfence plugin cannot zero blocks here: %r.", error)
        return False
    return True


def _zeroer_of(runner: Any) -> Any:
    return getattr(runner, "kv_block_zeroer", None) or getattr(runner, "_kv_block_zeroer", None)


def end_shared_suffix_tree(worker: Any) -> None:
    """A worker is not told a request's salt, so suffix decoding keeps only each request's own tree."""
    drafter = getattr(worker.model_runner, "drafter", None)
    if drafter is not None:
        drafter.suffix_cache = type(drafter.suffix_cache)(max_tree_depth=drafter.max_tree_depth, max_cached_requests=0)
