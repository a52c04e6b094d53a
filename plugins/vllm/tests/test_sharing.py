"""The rules of sharing, one at a time, on a pool of 48 blocks with full attention."""

import random
from dataclasses import replace

import pytest
from stub_engine.engine import Ask, Engine, salt_of
from stub_engine.model import BLOCK_TOKENS

from kvfence_vllm.holdings import LEAST_WARM_SECONDS, MOST_WARM_SECONDS

A, B = salt_of("a"), salt_of("b")


def new_engine(blocks=48, **options):
    return Engine("full", blocks, **{"max_model_len": 768, "max_num_batched_tokens": 2048, **options})


@pytest.fixture(params=["fcfs", "priority"])
def engine(request, clock):
    return new_engine(scheduling_policy=request.param)


def ask(salt, blocks, text=None, growth=0, **options):
    """It holds so many blocks, of which the last is not full, and takes `growth` more as it answers."""
    made = Ask(salt, (blocks - 1) * BLOCK_TOKENS + 8, answer=1 + growth * BLOCK_TOKENS, **options)
    return replace(made, text=text or made.text)


def reserved(tenant, blocks, **options):
    return salt_of(tenant, reserved_tokens=blocks * BLOCK_TOKENS, **options)


def flood(engine, at_once, salt=B, blocks=9):
    for _ in range(32 // at_once):
        engine.run(*(ask(salt, blocks) for _ in range(at_once)))


def cached_blocks(engine, *args):
    return engine.cached(ask(*args)) // BLOCK_TOKENS


def test_a_lone_tenant_uses_the_whole_pool_and_gives_way_by_weight(engine):
    flood(engine, 1, A)
    assert engine.resident("a") == 47 * BLOCK_TOKENS
    flood(engine, 1, salt_of("b", weight=3), blocks=3)
    assert (engine.resident("a"), engine.resident("b")) == (12 * BLOCK_TOKENS, 35 * BLOCK_TOKENS)


def test_a_prefix_that_is_larger_than_its_share_is_cut_from_its_end(engine):
    engine.run(ask(A, 41, "prefix"))
    flood(engine, 4)
    assert cached_blocks(engine, A, 41, "prefix") == 24


def test_a_start_that_requests_shared_outlasts_all_of_their_ends(engine):
    engine.run(ask(A, 13, "shared", growth=8), ask(A, 13, "shared", growth=4), ask(A, 13, "shared", growth=6))
    flood(engine, 4, salt_of("b", weight=3))
    assert (engine.resident("a"), cached_blocks(engine, A, 13, "shared")) == (12 * BLOCK_TOKENS, 12)


def test_warm_prefixes_leave_half_of_the_pool_to_run_in(engine):
    for number in range(16):
        engine.run(ask(salt_of(str(number)), 4))
    engine.add(*(ask(B, 4, growth=1) for _ in range(16)))
    engine.step()
    assert len(engine.scheduler.running) == 6


def test_a_cold_prefix_goes_before_any_warm_one_and_is_warm_again_once_it_is_hit(engine, clock):
    engine.run(ask(A, 9, "left"), ask(A, 9, "used again"), ask(salt_of("c"), 9, "left"))
    clock.now += LEAST_WARM_SECONDS
    engine.plugin.sweep()
    assert engine.run(ask(A, 9, "used again")) == [8 * BLOCK_TOKENS]
    flood(engine, 1)
    assert (engine.resident("a"), engine.resident("c")) == (8 * BLOCK_TOKENS, 0)


@pytest.mark.parametrize(
    ("seen", "pause", "is_kept"),
    [(0, 299, True), (0, 300, False), (600, 1199, True), (600, 1200, False), (7200, MOST_WARM_SECONDS, False)],
)
def test_a_prefix_is_protected_for_twice_the_pause_after_which_its_tenant_was_seen_to_return(
    engine, clock, seen, pause, is_kept
):
    for seconds in (seen, pause):
        engine.run(ask(A, 9, "prefix"))
        clock.now += seconds
        engine.plugin.sweep()
    flood(engine, 16)
    assert cached_blocks(engine, A, 9, "prefix") == 8 * is_kept


def test_tenants_that_have_left_do_not_shrink_the_shares_of_the_rest(engine, clock):
    for number in range(20):
        engine.run(ask(salt_of(str(number)), 2))
    clock.now += LEAST_WARM_SECONDS
    engine.plugin.sweep()
    engine.run(ask(A, 21, "prefix"))
    flood(engine, 16)
    assert cached_blocks(engine, A, 21, "prefix") == 20


def test_a_request_as_large_as_the_pool_still_runs(engine):
    engine.run(ask(A, 21), ask(reserved("c", 10), 11))
    assert engine.run(ask(B, 4, growth=2), ask(B, 40, growth=8)) == [0, 0]


def test_a_tenant_within_its_share_runs_beside_a_flood_and_keeps_its_prefix(engine):
    engine.run(ask(A, 11, "prefix"))
    engine.add(*(flooding := [ask(B, 3, growth=4) for _ in range(60)]))
    engine.step(3 * BLOCK_TOKENS)
    engine.add(*(own := [ask(A, 2, growth=4), ask(A, 2, growth=4)]))
    engine.step(15 * BLOCK_TOKENS)
    assert [(one.request.is_finished(), one.preemptions) for one in own] == [(True, 0), (True, 0)]
    assert (flooding[-1].hits, cached_blocks(engine, A, 11, "prefix")) == (None, 10)


def test_tenants_with_one_request_each_run_as_many_at_once_as_without_the_plugin():
    def running(engine):
        for number in range(16):
            engine.run(ask(salt_of(str(number)), 4))
        engine.add(*(ask(salt_of(str(number)), 4, growth=1) for number in range(16)))
        engine.step()
        return len(engine.scheduler.running)

    assert running(new_engine()) == running(new_engine(has_plugin=False)) == 12


def test_a_large_request_does_not_hold_the_queue_until_the_engine_drains(engine):
    engine.run(ask(A, 17))
    engine.add(ask(salt_of("c"), 1, growth=9), ask(B, 36), last := ask(salt_of("d"), 1))
    engine.step()
    assert last.hits == 0


def test_a_newcomer_among_many_tenants_has_its_share_at_once():
    engine = new_engine(1030, max_num_seqs=1024, marks_memory=False)
    engine.run(*(ask(salt_of(str(number)), 1) for number in range(99)), ask(B, 1), ask(reserved("c", 1), 1))
    engine.run(ask(A, 11, "prefix"))
    engine.run(*(ask(B, 2, growth=1) for _ in range(600)))
    assert cached_blocks(engine, A, 11, "prefix") == 10


def test_a_hard_partitions_hits_need_no_room_in_the_rest_of_the_pool(engine):
    engine.run(ask(salt := reserved("a", 20), 21, "prefix"))
    engine.add(ask(B, 25, growth=2), own := ask(salt, 21, "prefix"))
    engine.step()
    assert own.hits == 20 * BLOCK_TOKENS


@pytest.mark.parametrize(("blocks", "waits"), [(28, True), (35, False)])
def test_a_large_request_waits_only_if_a_flood_can_make_room_and_lets_others_pass(engine, blocks, waits):
    engine.run(ask(A, 17))
    streams = [ask(salt_of("c", weight=0.01), 6, growth=4) for _ in range(2)]
    engine.add(*streams, large := ask(B, blocks), last := ask(salt_of("d"), 1))
    engine.step(2)
    assert (large.hits is None, last.hits) == (waits, 0)


def test_a_hard_partitions_requests_keep_their_place_in_the_queue_within_its_weight(engine):
    own = [ask(reserved("a", 4, weight=8), 4, growth=1) for _ in range(2)]
    engine.add(*(ask(salt_of(str(number)), 7, growth=1) for number in range(6)), *own, ask(B, 7))
    engine.step()
    assert engine.scheduler.waiting.peek_request() is own[1].request


def test_a_lowered_partition_is_trimmed_from_the_next_request_on(engine):
    flood(engine, 1, reserved("a", 20))
    engine.run(ask(reserved("a", 5), 2))
    assert engine.resident("a") == 5 * BLOCK_TOKENS


def test_a_floods_higher_priority_is_honoured_and_still_evicts_no_share():
    engine = new_engine(scheduling_policy="priority")
    engine.run(ask(A, 21, "prefix"))
    engine.add(lowly := ask(salt_of("c"), 1, priority=1), *(ask(B, 9, growth=1) for _ in range(8)))
    engine.step(BLOCK_TOKENS)
    assert lowly.hits is None
    engine.run()
    assert cached_blocks(engine, A, 21, "prefix") >= 16


def test_unlabelled_requests_hit_and_are_preempted_as_without_the_plugin():
    def history(engine):
        draws, asks = random.Random(2), []
        for _ in range(20):
            drawn = [(draws.choice([None, "mine"]), draws.randint(2, 12), str(draws.randrange(6))) for _ in range(6)]
            asks += (batch := [ask(*one, growth=draws.randrange(4)) for one in drawn])
            engine.run(*batch)
        return sum(one.hits for one in asks), sum(one.preemptions for one in asks)

    assert history(new_engine()) == pytest.approx(history(new_engine(has_plugin=False)), rel=0.05)


def test_a_request_that_gives_way_to_a_higher_priority_does_not_hit_blocks_that_it_never_computed():
    engine = new_engine(13, max_model_len=208, long_prefill_token_threshold=32, scheduling_policy="priority")
    engine.run(ask(B, 13))
    engine.add(Ask(B, 1, answer=9), lowly := ask(A, 10, priority=1))
    engine.step(3)
    engine.run(urgent := Ask(salt_of("c"), 2 * BLOCK_TOKENS, answer=9))
    assert (lowly.preemptions, urgent.preemptions) == (1, 0)
