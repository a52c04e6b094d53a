"""What the plugin does when it cannot work, and what it says."""

import random
from dataclasses import replace

import pytest
from stub_engine.engine import Ask, Engine, partition_of, salt_of
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue

from kvfence_vllm.adapter.pool import HashTable
from kvfence_vllm.core import CorePlugin
from kvfence_vllm.ledger import BlockLedger
from kvfence_vllm.shares import Shares

A, B = salt_of("a"), salt_of("b")
PREFIX = Ask(A, 140, "prefix")


def assert_serves(engine):
    assert engine.run(replace(PREFIX)) + engine.run(replace(PREFIX)) == [0, 128]
    engine.run(*(Ask(B, 150, answer=30) for _ in range(20)))
    assert engine.pool.get_num_free_blocks() == len(engine.pool.blocks) - 1


def without_the_hooks(method):
    """Stands for a release that reaches its free queue in a way that the plugin does not see."""

    def bypassing(pool, *args, **options):
        hooks = {name: vars(pool.free_block_queue).pop(name, None) for name in ("append_n", "prepend_n")}
        method(pool, *args, **options)
        vars(pool.free_block_queue).update({name: hook for name, hook in hooks.items() if hook})

    return bypassing


def from_the_back(queue, count):
    blocks = queue.get_all_free_blocks()[::-1][:count]
    for block in blocks:
        queue.remove(block)
    return blocks


@pytest.mark.parametrize(
    ("owner", "name", "change", "reason"),
    [
        (BlockPool, "free_blocks", without_the_hooks, "a prompt was not cached and counted"),
        (BlockPool, "evict_blocks", lambda _: lambda *_: None, "an expiry freed nothing"),
        (BlockPool, "evict_blocks", lambda _: None, "does not know this vLLM's internals (TypeError)"),
        (FreeKVCacheBlockQueue, "popleft_n", lambda _: from_the_back, "self-test failed"),
        (Shares, "withheld", lambda _: lambda _: 0, "a flood evicted a quiet tenant"),
    ],
)
def test_a_failed_self_test_leaves_the_pool_alone(layout, monkeypatch, owner, name, change, reason):
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, change(getattr(owner, name)))
        engine = Engine(layout)
    status = engine.plugin.status()
    assert (status["active"], reason in status["reason"], "Upgrade" in status["remedy"]) == (False, True, True)
    assert not {"get_new_blocks", "allocate_slots", "schedule"} & {
        name for part in (engine.pool, engine.manager, engine.scheduler) for name in vars(part)
    }
    assert engine.plugin.erase(partition_of("a"))["erased"] is False
    assert_serves(engine)
    assert engine.run(Ask(None, 70, "secret")) + engine.run(Ask(None, 70, "secret")) == [0, 0]


def test_without_prefix_caching_it_names_the_flag():
    status = Engine(enable_prefix_caching=False).plugin.status()
    assert (status["reason"], "--enable-prefix-caching" in status["remedy"]) == ("prefix caching is off", True)


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        *[(BlockLedger, name) for name in ("admit", "allocate", "on_hit", "on_released", "trim", "expire", "erase")],
        *[(Shares, name) for name in ("withheld", "rule_on", "largest")],
        (HashTable, "tokens_of"),
    ],
)
def test_after_a_fault_it_says_so_and_the_engine_goes_on(monkeypatch, owner, method):
    engine = Engine("window")
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    assert_serves(engine)
    engine.plugin.sweep()
    assert engine.plugin.erase(partition_of("a"))["erased"] is False
    status = engine.plugin.status()
    assert (status["active"], "ZeroDivisionError" in status["reason"], "Restart" in status["remedy"]) == (0, 1, 1)


@pytest.mark.parametrize("method", ["allocate", "take_expired"])
@pytest.mark.parametrize("seed", range(3))
def test_a_ledger_that_names_the_wrong_blocks_costs_only_hits(monkeypatch, method, seed):
    engine, draws = Engine("window"), random.Random(seed)
    monkeypatch.setattr(BlockLedger, method, lambda *_: draws.choices(range(97), k=4))
    for _ in range(100):
        engine.add(Ask(A, draws.randint(1, 150), str(draws.randrange(3)), draws.randint(1, 9)))
        engine.step()
        engine.plugin.sweep()
    engine.run()
    assert len(engine.pool.free_block_queue.get_all_free_blocks()) == engine.pool.get_num_free_blocks() == 96


def test_blocks_that_vllm_has_reset_are_not_resident_and_are_still_zeroed(layout):
    engine = Engine(layout)
    engine.run(replace(PREFIX))
    assert (engine.core.reset_prefix_cache(), engine.resident("a")) == (True, 0)
    engine.plugin.erase(partition_of("a"))
    assert engine.blocks_marked_by("a") == []


def test_a_sleeping_engines_blocks_are_zeroed_once_it_wakes(monkeypatch):
    engine = Engine()
    engine.run(replace(PREFIX))
    with monkeypatch.context() as patches:
        patches.setattr(engine.core, "is_sleeping", lambda: True)
        assert (engine.plugin.erase(partition_of("a"))["zeroed"], len(engine.blocks_marked_by("a"))) == (False, 9)
    engine.plugin.sweep()
    assert engine.blocks_marked_by("a") == []


def test_memory_that_is_not_indexed_by_block_is_left_alone_and_the_erase_says_so():
    engine = Engine()
    engine.run(replace(PREFIX))
    engine.worker.model_runner.kv_caches += [engine.worker.model_runner.kv_caches[0].flatten()]
    erased = engine.plugin.erase(partition_of("a"))
    assert (erased["erased"], erased["zeroed"], len(engine.blocks_marked_by("a"))) == (True, False, 9)


def test_an_unknown_way_of_compiling_grammars_is_reported_and_the_pool_is_still_shared_out():
    engine = Engine(has_plugin=False)
    engine.core.structured_output_manager._create_grammar = lambda request, tokenizer: None
    status = CorePlugin(engine.core).status()
    assert (status["active"], list(status["unfenced"])) == (True, ["grammars"])
