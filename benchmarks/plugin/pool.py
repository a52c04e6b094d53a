"""Times vLLM's own block pool with and without the plugin. Run it from the checkout, with the Python that has both:

python -m benchmarks.plugin.pool
"""

import gc
import random
import statistics
import sys
import time
from types import SimpleNamespace

from vllm.v1.core.block_pool import BlockPool

from kvfence_vllm.label import label_of
from kvfence_vllm.pool import PartitionedPool

SIZES = ((1000, 10), (10_000, 100), (100_000, 1000), (100_000, 10_000))
"""Blocks and tenants."""
BLOCK_TOKENS, BLOCKS_PER_ROUND, ROUNDS, MAX_RATIO = 16, 300_000, 9, 2


def traffic(tenants, seed):
    """Some tenants are far busier than others. Half of the requests go on from their tenant's last one."""
    draws, requests, last, total = random.Random(seed), [], {}, 0
    while total < BLOCKS_PER_ROUND:
        tenant = int(tenants * draws.random() ** 2)
        start = last.get(tenant, [])[:100] if draws.random() < 0.5 else []
        last[tenant] = hashes = start + [draws.randbytes(32) for _ in range(draws.randint(2, 60))]
        salt = f"{'0' * 64}-kvf1-{tenant:016x}-{1000 * (1 + tenant % 3)}-0-{10**10}"
        requests.append(SimpleNamespace(block_hashes=hashes, cache_salt=salt))
        total += len(hashes)
    return requests, total


def serve(pool, plugin, request):
    """Makes the calls that vLLM's cache manager makes over one request's life."""
    blocks = []
    for block_hash in request.block_hashes:
        if not (found := pool.get_cached_block(block_hash, [0])):
            break
        blocks += found
    hits, full = len(blocks), len(request.block_hashes)
    if plugin:
        plugin.asker = plugin.ledger.period_of(label_of(request.cache_salt), 0)
        plugin.withheld = plugin.ledger.withheld_from(plugin.asker, full + 1, hits)
    assert full + 1 <= pool.get_num_free_blocks()
    pool.touch(blocks)
    blocks += pool.get_new_blocks(full + 1 - hits)
    pool.cache_full_blocks(request, blocks, hits, full, BLOCK_TOKENS, 0)
    pool.free_blocks(reversed(blocks))


def measure(blocks, tenants):
    """Returns each round's microseconds for a block, without the plugin and with it. The first round fills the pool."""
    stock, ours = (BlockPool(blocks + 1, True, BLOCK_TOKENS) for _ in range(2))
    plugin, rounds = PartitionedPool(ours, BLOCK_TOKENS), []
    for seed in range(1 + ROUNDS):
        requests, total = traffic(tenants, seed)
        gc.freeze()  # As vLLM does once it has started.
        rounds.append([_seconds(*one, requests) / total * 1e6 for one in ((stock, None), (ours, plugin))])
    assert plugin.fault is None
    return rounds[1:]


def _seconds(pool, plugin, requests):
    began = time.process_time()
    for request in requests:
        serve(pool, plugin, request)
    return time.process_time() - began


def main():
    print("| Blocks | Tenants | Stock, µs a block | With the plugin | Ratio |\n|---|---|---|---|---|")
    ratios = {}
    for size in SIZES:
        rounds = measure(*size)
        stock, ours = map(statistics.median, zip(*rounds, strict=True))
        ratios[size] = statistics.median(with_it / without for without, with_it in rounds)
        print(f"| {size[0]:,} | {size[1]:,} | {stock:.1f} | {ours:.1f} | {ratios[size]:.2f} |", flush=True)
    return int(ratios[100_000, 1000] > MAX_RATIO)


sys.exit(main())
