"""A worker extension for vLLM, through which the tests read the KV cache's memory. CONTRIBUTING.md has its flags."""

import zlib


class MemoryReader:
    def block_checksums(self):
        """Returns one for each block, over all layers. It is 0 for a block that holds only zeros."""
        import torch

        count = self.model_runner.kv_cache_config.num_blocks
        layers = [layer.unflatten(0, (count, -1)) for layer in self.model_runner.kv_caches]

        def checksum(block):
            memory = torch.cat([layer[block].contiguous().view(torch.uint8).flatten() for layer in layers]).cpu()
            return zlib.crc32(memory.numpy()) if memory.any() else 0

        return {"checksums": [checksum(block) for block in range(count)]}
