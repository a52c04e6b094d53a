"""What the engine runs in each of its workers, which hold the KV cache's memory."""

import logging
from typing import Any

from kvfence_vllm.guard import LOGGER


def zero_blocks(worker: Any, blocks: list[int]) -> bool:
    """Returns whether that worked. vLLM's own zeroing would leave recurrent state, and on a CPU windows too."""
    try:
        _zero(worker.model_runner, blocks)
    except Exception as error:
        logging.getLogger(LOGGER).warning("The kvfence plugin cannot zero blocks here: %r.", error)
        return False
    return True


def _zero(runner: Any, blocks: list[int]) -> None:
    """Each layer's tensor is indexed by block first, which vLLM relies on too when it copies a block."""
    import torch

    count = runner.kv_cache_config.num_blocks
    # Layers of different groups are views of the same memory.
    views = {(one.data_ptr(), one.shape, one.stride(), one.dtype): one for one in runner.kv_caches}.values()
    if not views or any(view.ndim < 2 or len(view) % count for view in views):
        raise ValueError("The KV cache is not indexed by block")
    with torch.inference_mode():
        indexes = {device: torch.tensor(blocks, device=device) for device in {view.device for view in views}}
        for view in views:
            # Few operations take 8-bit floats, and their zero is that of a byte.
            filled = view.view(torch.uint8) if view.element_size() == 1 else view
            # A kernel may split each block into several.
            filled.unflatten(0, (count, -1)).index_fill_(0, indexes[view.device], 0)
