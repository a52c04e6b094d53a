"""The plugin's rules, one at a time, on a pool of 48 blocks."""

import random
import time

import pytest

from kvfence.auth.scope import labelled_salt
from kvfence_vllm.label import UNLABELLED, Label, label_of
from kvfence_vllm.support import why_unknown_version
from tests.plugin.stand_in import Core, FullAttentionManager, Request, partition_of, salt_of

A, B = salt_of("a"), salt_of("b")


@pytest.fixture
def core():
    return Core().with_plugin()


def flood(core, at_once, salt=B, length=9, growth=0):
    for _ in range(32 // at_once):
        core.run(*(Request(salt, length, growth=growth) for _ in range(at_once)))


def test_the_gateways_label_is_read_back_and_fits_at_its_longest():
    salt = labelled_salt(bytes(32), "f" * 16, 10**10, 1000, 10**9)
    assert (label_of(salt), len(salt) <= 128) == (Label("f" * 16, 10**6, 10**9, 10**10), True)
    assert label_of(labelled_salt(bytes(32), "f" * 16, 0, 0.001)).weight == 1


@pytest.mark.parametrize("salt", [None, "", "f" * 64, A + "\n", A.replace("-1000-", "-0-"), A.replace("kvf1", "kvf2")])
def test_any_other_salt_is_unlabelled(salt):
    assert label_of(salt) is UNLABELLED


@pytest.mark.parametrize("shape", [{"at_once": 1}, {"at_once": 16}, {"at_once": 16, "length": 1, "growth": 12}])
def test_a_flood_takes_a_quiet_tenants_prefix_only_without_the_plugin(shape):
    kept = []
    for core in (Core(), Core().with_plugin()):
        core.run(Request(A, 21, "prefix"))
        flood(core, **shape)
        kept += core.run(Request(A, 21, "prefix"))
    assert kept == [0, 20]


def test_a_lone_tenant_uses_the_whole_pool_and_gives_way_by_weight(core):
    flood(core, 1, A)
    assert core.resident("a") == 47
    flood(core, 1, salt_of("b", weight=3), length=3)
    assert (core.resident("a"), core.resident("b")) == (12, 35)


def test_idle_tenants_leave_half_of_the_pool_to_run_in(core):
    for number in range(16):
        core.run(Request(salt_of(str(number)), 4))
    for _ in range(16):
        core.scheduler.add_request(Request(B, 4))
    core.scheduler.step()
    assert len(core.scheduler.running) == 6


def test_a_request_as_large_as_the_pool_still_runs(core):
    core.run(Request(A, 21), Request(salt_of("c", reserved_blocks=10), 11))
    assert core.run(Request(B, 4, growth=2), Request(B, 40, growth=8)) == [0, 0]


def test_a_quiet_tenant_passes_a_flood_that_waits_for_blocks(core):
    core.run(Request(A, 21, "prefix"))
    for request in (*(Request(B, 9, growth=1) for _ in range(30)), quiet := Request(A, 21, "prefix")):
        core.scheduler.add_request(request)
    core.scheduler.step()
    core.scheduler.step()
    core.scheduler.step()
    assert quiet.hits == 20


def test_the_heavy_tenant_is_preempted_and_not_the_newest(core):
    requests = [*(Request(B, 10, growth=6) for _ in range(4)), Request(A, 2, growth=6)]
    core.run(*requests)
    assert (sum(one.preemptions for one in requests[:-1]) > 0, requests[-1].preemptions) == (True, 0)


def keep_flooding(core, steps):
    for _ in range(steps):
        while sum(one.cache_salt == B for one in core.scheduler.waiting) < 16:
            core.scheduler.add_request(Request(B, 3, growth=4))
        core.scheduler.step()


def test_a_tenant_within_its_share_runs_beside_a_flood_and_keeps_its_prefix(core):
    core.run(Request(A, 11, "prefix"))
    keep_flooding(core, 3)
    for request in (own := [Request(A, 2, growth=4), Request(A, 2, growth=4)]):
        core.scheduler.add_request(request)
    keep_flooding(core, 15)
    assert [(request.growth, request.preemptions) for request in own] == [(0, 0), (0, 0)]
    assert core.run(Request(A, 11, "prefix")) == [10]


def test_tenants_with_one_request_each_run_as_many_at_once_as_without_the_plugin():
    def running(core):
        for number in range(16):
            core.run(Request(salt_of(str(number)), 4))
        for number in range(16):
            core.scheduler.add_request(Request(salt_of(str(number)), 4))
        core.scheduler.step()
        return len(core.scheduler.running)

    assert running(Core().with_plugin()) == running(Core()) == 12


def test_a_large_request_does_not_hold_the_queue_until_the_engine_drains(core):
    core.run(Request(A, 17))
    for request in (Request(salt_of("c"), 1, growth=9), Request(B, 36), last := Request(salt_of("d"), 1)):
        core.scheduler.add_request(request)
    core.scheduler.step()
    assert last in core.scheduler.running


def test_a_newcomer_among_many_tenants_has_its_share_at_once():
    core = Core(1030).with_plugin()
    for number in range(99):
        core.run(Request(salt_of(str(number)), 1))
    core.run(Request(B, 1), Request(salt_of("c", reserved_blocks=1), 1))
    core.run(Request(A, 11, "prefix"))
    core.run(*(Request(B, 2, growth=1) for _ in range(600)))
    assert core.run(Request(A, 11, "prefix")) == [10]


def test_a_hard_partitions_hits_need_no_room_in_the_rest_of_the_pool(core):
    core.run(Request(salt := salt_of("a", reserved_blocks=20), 21, "prefix"))
    for request in (Request(B, 25, growth=2), own := Request(salt, 21, "prefix")):
        core.scheduler.add_request(request)
    core.scheduler.step()
    assert own.hits == 20


@pytest.mark.parametrize(("length", "waits"), [(28, True), (35, False)])
def test_a_large_request_waits_only_if_a_flood_can_make_room_and_lets_others_pass(core, length, waits):
    core.run(Request(A, 17))
    streams = [Request(salt_of("c", weight=0.01), 6, growth=4) for _ in range(2)]
    for request in (*streams, large := Request(B, length), last := Request(salt_of("d"), 1)):
        core.scheduler.add_request(request)
    core.scheduler.step()
    core.scheduler.step()
    assert (large.hits is None, last.hits) == (waits, 0)


def test_a_hard_partitions_requests_keep_their_place_in_the_queue_within_its_weight(core):
    own = [Request(salt_of("a", weight=8, reserved_blocks=4), 4) for _ in range(2)]
    for request in (*(Request(salt_of(str(n)), 7) for n in range(6)), *own, Request(B, 7)):
        core.scheduler.add_request(request)
    core.scheduler.step()
    assert core.scheduler.waiting[0] is own[1]


def test_a_quiet_tenants_next_chunk_of_prefill_preempts_the_flood(core):
    core.run(*(Request(B, 9, growth=1) for _ in range(4)), quiet := Request(A, 1, growth=1, stride=10))
    assert quiet.preemptions == 0


def test_blocks_that_vllm_has_reset_are_not_resident_and_are_still_zeroed(core):
    core.run(Request(A, 9))
    assert (core.pool.reset_prefix_cache(), core.resident("a")) == (True, 0)
    core.plugin.erase(partition_of("a"))
    assert core.blocks_written_by("a") == []


@pytest.mark.parametrize(("reserved", "is_same"), [(12, True), (0, False)])
def test_a_hard_partitions_hits_do_not_depend_on_others(reserved, is_same):
    def pattern(others):
        core, draws, hits = Core().with_plugin(), random.Random(1), []
        for _ in range(60):
            own = Request(salt_of("a", reserved_blocks=reserved), 6, str(draws.randrange(8)), draws.randrange(3))
            core.run(*(Request(B, 5, growth=4) for _ in range(others)), own, *(Request(B, 9) for _ in range(others)))
            hits.append(own.hits)
            assert not reserved or core.resident("a") <= reserved
        return hits

    assert len(set(pattern(0))) > 1
    assert (pattern(0) == pattern(8)) == is_same


def test_a_lowered_partition_is_trimmed_from_the_next_request_on(core):
    flood(core, 1, salt_of("a", reserved_blocks=20))
    core.run(Request(salt_of("a", reserved_blocks=5), 2))
    assert core.resident("a") == 5


def test_unlabelled_requests_hit_and_are_preempted_as_without_the_plugin():
    def history(core):
        draws, requests = random.Random(2), []
        for _ in range(40):
            drawn = [(draws.choice([None, "mine"]), draws.randint(2, 12), str(draws.randrange(6))) for _ in range(6)]
            requests += (batch := [Request(*one, growth=draws.randrange(6)) for one in drawn])
            core.run(*batch)
        return [(request.hits, request.preemptions) for request in requests]

    assert history(Core()) == history(Core().with_plugin())


def test_an_expired_salts_blocks_are_freed_and_zeroed(core, monkeypatch):
    core.run(Request(salt_of("a", expires=int(now := time.time()) + 60), 9), Request(B, 9, "prefix"))
    core.plugin.sweep()
    assert (core.resident("a"), len(core.blocks_written_by("a"))) == (8, 9)
    monkeypatch.setattr(time, "time", lambda: now + 60)
    core.plugin.sweep()
    assert (core.resident("a"), core.blocks_written_by("a")) == (0, [])
    assert core.run(Request(B, 9, "prefix")) == [8]


def test_an_erase_takes_the_blocks_of_unfinished_requests_as_they_end(core):
    core.run(Request(A, 9))
    core.scheduler.add_request(Request(A, 3, growth=2))
    core.scheduler.step()
    core.scheduler.add_request(Request(A, 5))
    erased = core.plugin.erase(partition_of("a"))
    assert erased == {"erased": True, "reason": None, "freed_tokens": 128, "running_tokens": 48, "zeroed": True}
    core.run()
    core.plugin.sweep()
    assert (core.resident("a"), core.blocks_written_by("a")) == (0, [])
    assert core.run(Request(new := salt_of("a", generation=1), 4, "p")) + core.run(Request(new, 4, "p")) == [0, 3]


def test_a_sleeping_engines_blocks_are_zeroed_once_it_wakes(core):
    core.run(Request(A, 9))
    core.asleep = True
    assert (core.plugin.erase(partition_of("a"))["zeroed"], len(core.blocks_written_by("a"))) == (False, 9)
    core.asleep = False
    core.plugin.sweep()
    assert core.blocks_written_by("a") == []


def test_an_erase_says_if_blocks_could_not_be_zeroed(core):
    core.run(Request(A, 9))
    del core.model_runner._zero_block_ids
    erased = core.plugin.erase(partition_of("a"))
    assert (erased["erased"], erased["zeroed"], core.resident("a")) == (True, False, 0)


def test_a_ledger_that_names_the_wrong_blocks_costs_only_hits(core, monkeypatch):
    ledger, draws = core.plugin._pool.ledger, random.Random(3)
    for method in ("make_room", "on_released", "expire", "take_expired"):
        monkeypatch.setattr(ledger, method, lambda *_: draws.choices(range(49), k=4))
    monkeypatch.setattr(ledger, "on_hit", lambda _: None)
    for _ in range(300):
        core.scheduler.add_request(Request(A, draws.randint(1, 9), str(draws.randrange(3)), draws.randrange(3)))
        core.scheduler.step()
        core.plugin.sweep()
        for request in core.scheduler.running:
            assert [block.content for block in request.blocks] == request.contents[: len(request.blocks)]
    core.run()
    assert (core.plugin.status()["active"], core.pool.free_block_queue.num_free_blocks) == (True, 48)


@pytest.mark.parametrize("method", ["period_of", "withheld_from", "make_room", "on_allocated", "on_hit", "on_released"])
def test_after_a_fault_it_says_so_and_the_engine_goes_on(core, monkeypatch, method):
    core.run(Request(A, 9, "prefix"))
    monkeypatch.setattr(core.plugin._pool.ledger, method, lambda *_: 1 / 0)
    assert core.run(Request(A, 9, "prefix")) == [8]
    flood(core, 16, growth=2)
    assert "ZeroDivisionError" in core.plugin.status()["reason"]
    assert (core.plugin.status()["active"], core.plugin.erase(partition_of("a"))["erased"]) == (False, False)


class SlidingWindowManager(FullAttentionManager):
    pass


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("coordinator", "single_type_managers", [SlidingWindowManager()], "SlidingWindowManager"),
        ("coordinator", "single_type_managers", [FullAttentionManager()] * 2, "this has 2"),
        ("manager", "enable_caching", False, "caching is off"),
        ("pool", "hash_block_size", 4, "parts of blocks"),
        ("scheduler", "connector", object(), "connector"),
        ("scheduler", "waiting", [], "priority"),
    ],
)
def test_it_stays_off_on_an_engine_that_it_does_not_know(part, name, value, reason, caplog):
    core = Core()
    manager = core.scheduler.kv_cache_manager
    parts = {"coordinator": manager.coordinator, "manager": manager, "pool": core.pool, "scheduler": core.scheduler}
    setattr(parts[part], name, value)
    status = core.with_plugin().plugin.status()
    assert (status["active"], reason in status["reason"], reason in caplog.text) == (False, True, True)
    assert not {"get_new_blocks", "allocate_slots"} & {*vars(core.pool), *vars(manager)}


def test_it_knows_its_versions():
    assert [why_unknown_version(one) is None for one in ("0.32.0", "0.32.1+cpu", "0.33.0", "dev")] == [1, 1, 0, 0]
