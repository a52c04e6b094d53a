"""vLLM's own connectors, as its scheduler sees them. The scenarios also run with native offload."""

from dataclasses import replace

import pytest
from stub_engine.engine import Ask, Engine, partition_of, salt_of
from vllm.config import KVTransferConfig

from kvfence_vllm.core import OFFLOAD_SECONDS

A, B = salt_of("a"), salt_of("b")
PREFIX = Ask(A, 330, "prefix")
REMOTE = {"remote_engine_id": "p", "remote_request_id": "r", "remote_host": "127.0.0.1", "remote_port": 1}
NIXL_ROLES = {
    "prefill": {"do_remote_decode": True},
    "decode": {"do_remote_prefill": True, "remote_block_ids": [[1]] * 4, **REMOTE},
}


def with_nixl(layout="full", **options):
    config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    return Engine(layout, kv_transfer_config=config, disable_hybrid_kv_cache_manager=False, **options)


def transferred(role, salt=B):
    return Ask(salt, 150, options={"extra_args": {"kv_transfer_params": dict(NIXL_ROLES[role])}})


@pytest.mark.parametrize("role", NIXL_ROLES)
@pytest.mark.parametrize("layout", ["full", "window", "state"])
def test_a_flood_of_nixl_transfers_takes_a_quiet_tenants_prefix_only_without_the_plugin(layout, role):
    kept = []
    for engine in (with_nixl(layout, has_plugin=False), with_nixl(layout)):
        engine.run(replace(PREFIX))
        engine.worker.has_slow_reader = True
        engine.add(*(flood := [transferred(role) for _ in range(30)]))
        engine.step(50)
        engine.worker.has_slow_reader = False
        engine.run()
        assert all(ask.request.is_finished() and bool(ask.hits) == (role == "decode") for ask in flood)
        kept.append(engine.cached(PREFIX))
    assert (kept, engine.plugin.status()["connectors"]) == ([0, 320], ["NixlConnector"])


def test_blocks_that_a_decoder_has_yet_to_read_are_zeroed_only_after_that(clock):
    engine = with_nixl()
    engine.worker.has_slow_reader = True
    engine.add(transferred("prefill", A))
    engine.step(3)
    assert engine.plugin.erase(partition_of("a"))["running_tokens"] == 150
    for has_slow_reader, marked in ((True, 10), (False, 0)):
        engine.worker.has_slow_reader = has_slow_reader
        engine.step(3)
        clock.now += OFFLOAD_SECONDS
        engine.plugin.sweep()
        assert len(engine.blocks_marked_by("a")) == marked


def test_an_offloaded_copy_serves_its_owner_and_is_not_wiped(clock):
    engine = Engine(kv_offloading_size=0.01)
    engine.run(replace(PREFIX))
    erased = engine.plugin.erase(partition_of("a"))
    assert (erased["connectors"], engine.cached(PREFIX)) == (["OffloadingConnector"], 0)
    assert engine.blocks_marked_by("a"), "Blocks were zeroed while they might still be being copied."
    assert engine.run(replace(PREFIX, salt=salt_of("a", generation=1)), replace(PREFIX)) == [0, 320]


def test_each_connector_of_a_multi_connector_is_named():
    parts = [
        {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
        {"kv_connector": "ExampleConnector", "kv_role": "kv_both"},
    ]
    config = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": parts}
    )
    status = Engine(kv_transfer_config=config).plugin.status()
    assert (status["active"], status["connectors"]) == (True, ["NixlConnector", "ExampleConnector"])


def test_a_connector_may_take_hold_of_blocks_that_have_been_zeroed():
    """LMCache's lazy offload does, before it looks at their hashes."""
    engine = Engine()
    engine.run(replace(PREFIX))
    blocks = engine.blocks_marked_by("a")
    engine.plugin.erase(partition_of("a"))
    engine.pool.touch(blocks)
    engine.pool.free_blocks(blocks)
    engine.run(*(Ask(B, 150) for _ in range(20)))
    assert (engine.resident("a"), engine.resident("b") > 0) == (0, True)


@pytest.mark.parametrize("is_erased", [False, True])
def test_cached_blocks_that_a_connector_puts_first_in_the_queue_are_counted_once_and_erased(is_erased):
    engine = Engine()
    engine.run(replace(PREFIX))
    blocks, queue = [block for block in engine.blocks_marked_by("a") if block.block_hash], engine.pool.free_block_queue
    for block in blocks:
        queue.remove(block)
    queue.prepend_n(blocks)
    engine.pool.touch(blocks)
    if is_erased:
        engine.plugin.erase(partition_of("a"))
    for block in blocks:
        block.ref_cnt -= 1
    queue.prepend_n(blocks)
    engine.plugin.sweep()
    kept = (engine.resident("a"), engine.cached(PREFIX), bool(engine.blocks_marked_by("a")))
    assert kept == ((0, 0, False) if is_erased else (320, 320, True))
