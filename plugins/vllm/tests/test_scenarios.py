"""The plugin's promises, on each layout of the KV cache, and with each way of scheduling."""

import random
from dataclasses import replace

import pytest
from stub_engine.engine import Ask, Engine, partition_of, salt_of

from kvfence_vllm.core import OFFLOAD_SECONDS
from kvfence_vllm.holdings import LEAST_WARM_SECONDS

A, B = salt_of("a"), salt_of("b")
PREFIX = Ask(A, 330, "prefix")


@pytest.fixture
def engine(layout, setup, clock):
    return Engine(layout, **setup)


def flood(engine, at_once, salt=B, tokens=150, answer=1):
    for _ in range(32 // at_once):
        engine.run(*(Ask(salt, tokens, answer=answer) for _ in range(at_once)))


@pytest.mark.parametrize("shape", [{"at_once": 1}, {"at_once": 16}, {"at_once": 32, "tokens": 20, "answer": 100}])
def test_a_flood_takes_a_quiet_tenants_prefix_only_without_the_plugin(layout, setup, shape):
    kept = []
    for engine in (Engine(layout, has_plugin=False, **setup), Engine(layout, **setup)):
        engine.run(replace(PREFIX))
        flood(engine, **shape)
        kept.append(engine.cached(PREFIX))
    assert kept == [0, 320]


def test_a_tenant_over_its_share_loses_its_oldest_prompts_and_all_that_it_keeps_can_be_hit(engine):
    prompts = [Ask(A, 161) for _ in range(8)]
    for prompt in prompts:
        engine.run(prompt)
    flood(engine, 4)
    kept = [engine.cached(prompt) for prompt in prompts]
    assert (kept == sorted(kept), kept[0], kept[-3:], engine.resident("a")) == (True, 0, [160] * 3, sum(kept))


def test_a_long_answers_checkpoint_is_as_new_as_its_last_block(engine):
    """The prompt's window or state is freed long before the request ends, and before the tenant's other prompts."""
    engine.add(long := Ask(A, 129, answer=130))
    engine.step(85)
    for _ in range(5):
        engine.add(Ask(A, 129))
        engine.step(4)
    engine.run()
    flood(engine, 1)
    assert engine.cached(long) == 128


def test_a_conversation_keeps_its_newest_turn_through_floods(engine):
    for tokens in (100, 200, 300, 400):
        turn = Ask(A, tokens, "chat", answer=20)
        assert engine.cached(turn) >= (tokens - 100) // 32 * 32
        engine.run(turn)
        flood(engine, 8)


def test_a_quiet_tenant_passes_a_flood_that_waits_for_blocks(engine):
    engine.run(replace(PREFIX))
    engine.add(*(flooding := [Ask(B, 150, answer=8) for _ in range(40)]), quiet := replace(PREFIX))
    while quiet.hits is None:
        engine.step()
    assert (quiet.hits, sum(ask.hits is not None for ask in flooding) <= 16) == (320, True)


def test_the_heavy_tenant_is_preempted_and_not_the_newest(engine):
    engine.run(*(heavy := [Ask(B, 40, answer=400) for _ in range(8)]), light := Ask(A, 40, answer=400))
    assert (sum(ask.preemptions for ask in heavy) > 0, light.preemptions) == (True, 0)


def test_a_flood_uses_the_room_of_prefixes_that_have_long_been_unused(layout, setup, clock):
    def most_running(engine, idle_seconds):
        for number in range(10):
            engine.run(Ask(salt_of(str(number)), 65))  # Within its share, or a hybrid would keep none of it.
        clock.now += idle_seconds
        if engine.plugin:
            engine.plugin.sweep()
        engine.add(*(Ask(B, 60, answer=60) for _ in range(60)))
        return max(engine.step() or len(engine.scheduler.running) for _ in range(40))

    stock = most_running(Engine(layout, has_plugin=False, **setup), 0)
    assert most_running(Engine(layout, **setup), LEAST_WARM_SECONDS) == stock
    assert stock // 3 <= most_running(Engine(layout, **setup), LEAST_WARM_SECONDS - 1) < stock


@pytest.mark.parametrize(("reserved", "is_same"), [(192, True), (0, False)])
def test_a_hard_partitions_hits_do_not_depend_on_others(layout, setup, reserved, is_same):
    def pattern(others):
        engine, draws, hits = Engine(layout, 72, max_model_len=256, **setup), random.Random(1), []
        for _ in range(30):
            own = Ask(salt_of("a", reserved_tokens=reserved), 70, str(draws.randrange(8)), draws.choice([1, 40]))
            hits.append(engine.cached(own))
            engine.run(*(Ask(B, 70, answer=20) for _ in range(others)), own, *(Ask(B, 150) for _ in range(others)))
            assert not reserved or engine.resident("a") <= reserved
        return hits

    alone = pattern(0)
    assert (len(set(alone)) > 1, alone == pattern(6)) == (True, is_same)


@pytest.mark.parametrize("prompts", [1, 2, 8])
def test_a_hard_partition_keeps_its_tokens_in_prompts_of_any_length_and_no_more(engine, clock, prompts):
    asks = [Ask(salt_of("a", reserved_tokens=256), 256 // prompts + 1) for _ in range(prompts + 1)]
    for ask in asks:
        engine.run(ask)
    clock.now += 10 * LEAST_WARM_SECONDS
    engine.plugin.sweep()
    flood(engine, 16)
    assert ([engine.cached(ask) for ask in asks], engine.resident("a")) == ([0, *[256 // prompts] * prompts], 256)


def test_a_prompt_that_fills_its_hard_partition_is_kept_and_its_answer_is_not(engine):
    engine.run(ask := Ask(salt_of("a", reserved_tokens=256), 260, answer=100))
    assert (engine.resident("a"), engine.cached(ask)) == (256, 256)


@pytest.mark.parametrize("tokens", [280, 300, 400])
def test_all_that_a_hard_partition_keeps_after_a_longer_prompt_can_be_hit(engine, tokens):
    asks = [Ask(salt_of("a", reserved_tokens=256), length) for length in (100, tokens)]
    for ask in asks:
        engine.run(ask)
    assert engine.resident("a") == sum(map(engine.cached, asks)) > 0


def test_an_expired_salts_blocks_are_freed_and_zeroed(engine, clock):
    engine.run(brief := Ask(salt_of("a", expires=clock.now + 60), 200), other := Ask(B, 200))
    engine.plugin.sweep()
    assert (engine.resident("a"), engine.cached(brief), bool(engine.blocks_marked_by("a"))) == (192, 192, True)
    clock.now += 60
    engine.plugin.sweep()
    assert (engine.resident("a"), engine.cached(brief), engine.blocks_marked_by("a")) == (0, 0, [])
    assert engine.run(replace(other, hits=None)) == [192]


def test_an_erase_takes_the_blocks_of_unfinished_requests_as_they_end(engine, clock):
    engine.run(done := Ask(A, 200), other := Ask(B, 200))
    engine.add(Ask(A, 96, answer=100))
    engine.step(3)
    engine.add(Ask(A, 50))
    erased = engine.plugin.erase(partition_of("a"))
    assert (erased["erased"], erased["freed_tokens"], erased["zeroed"], engine.cached(done)) == (True, 192, True, 0)
    assert 96 <= erased["running_tokens"] < 100
    engine.run()
    clock.now += OFFLOAD_SECONDS
    engine.plugin.sweep()
    assert (engine.resident("a"), engine.blocks_marked_by("a"), engine.cached(other)) == (0, [], 192)
    again = Ask(salt_of("a", generation=1), 70)
    assert engine.run(again) + engine.run(replace(again, hits=None)) == [0, 64]


def test_a_request_with_no_salt_reuses_nothing_once_a_labelled_one_has_come(engine):
    def repeat_hits(salt):
        return engine.run(Ask(salt, 70, "secret")) + engine.run(Ask(salt, 70, "secret"))

    assert (repeat_hits(None), repeat_hits("mine"), engine.plugin.status()["unsalted_requests"]) == (
        [0, 64],
        [0, 64],
        0,
    )
    engine.run(Ask(A, 20))
    assert (repeat_hits(None), repeat_hits(""), repeat_hits("mine")) == ([0, 0], [0, 0], [64, 64])
    status = engine.plugin.status()
    assert (status["unsalted_requests"], status["unsalted_seconds_ago"]) == (4, 0)
