"""Public prefixes: what is public, and what is cached under a public hash, depends on the gateway's calls alone."""

import random
from dataclasses import replace

import pytest
from stub_engine.engine import Ask, Engine, offers_of, opted_in, partition_of, salt_of

from kvfence_vllm.adapter.prefixes import PublicPrefixes
from kvfence_vllm.public import LEASE_SECONDS, RECHECK_SECONDS, Catalog

A, B, C = salt_of("a"), salt_of("b"), salt_of("c")
POOL, AGENT = 400, {"tokens": 330, "text": "agent"}


@pytest.fixture
def engine(layout, setup, clock):
    return Engine(layout, POOL, **setup)


@pytest.fixture
def dense(clock):
    return Engine("full", 96, max_model_len=512)


def behind(salt, shared=325, more=100, **fields):
    """A request that opens with so many tokens of the prefix."""
    return Ask(opted_in(salt), shared + more, opening=("agent", shared), **fields)


def is_all_free(engine):
    return engine.pool.get_num_free_blocks() == len(engine.pool.blocks) - 1


def test_a_new_tenant_reuses_a_prefix_to_within_a_block_wherever_it_leaves_it_and_after_a_flood(engine):
    assert engine.publish(agent=AGENT)["agent"]["tokens"] == 320
    engine.run(*(Ask(C, 400) for _ in range(40)))
    block, places = engine.scheduler.block_size, range(5, 330, 23)
    hits = [engine.run(behind(salt_of(str(shared)), shared, text="own"))[0] for shared in places]
    assert hits == [shared // block * block for shared in places]
    assert engine.plugin.status()["public"]["prefixes"]["agent"]["saved_tokens"] == sum(hits)


def test_the_text_after_a_prefix_is_reused_by_its_own_tenant_alone(engine):
    engine.publish(agent=AGENT)
    assert [engine.run(behind(salt, text="secret"))[0] for salt in (A, B, A)] == [320, 320, 416]
    assert engine.resident("a") == 96


@pytest.mark.parametrize("seed", range(2))
def test_with_room_in_the_pool_a_tenants_hits_are_the_same_whatever_others_send(layout, setup, clock, seed):
    def ask_of(draws, tenant):
        shared, more = draws.choice([0, 70, 200, 325]), draws.choice([1, 20, 150])
        return behind(salt_of(tenant), shared, more, text=str(draws.randrange(2)), answer=draws.choice([1, 20]))

    def hits_beside(others):
        engine, own, hits = Engine(layout, 4000, **setup), random.Random(seed), []
        for turn in range(18):
            if turn % 6 == 3:  # Published, withdrawn, and published again.
                clock.now += LEASE_SECONDS
                engine.publish(**{} if turn == 9 else {"agent": AGENT})
            ask, draws = ask_of(own, "a"), random.Random(turn)
            engine.run(*(replace(ask, salt=opted_in(B)) if one == "b" else ask_of(draws, one) for one in others))
            hits += engine.run(*(ask_of(draws, one) for one in others[-1:]), ask)[-1:]
        return hits

    alone = hits_beside("")
    assert (len(set(alone)) > 3, hits_beside("bbcd")) == (True, alone)


def test_tenants_cannot_publish_nor_keep_a_prefix_alive(engine, clock):
    engine.plugin.announce(offers_of(["agent"]))
    assert [engine.run(behind(salt))[0] for salt in (A, B)] == [0, 0]
    engine.publish(agent=AGENT)
    engine.add(reading := behind(C, answer=30))
    engine.step(3)
    engine.add(queued := behind(salt_of("d")))
    clock.now += LEASE_SECONDS
    assert engine.plugin.announce({})["prefixes"] == {}
    assert (engine.run(behind(salt_of("e"))), reading.hits, queued.hits, is_all_free(engine)) == ([0], 320, 0, True)


def test_a_prefix_is_of_no_use_until_all_of_it_is_pinned(clock):
    engine, offers = Engine("state", POOL), offers_of(["agent"])
    engine.plugin.announce(offers)
    for _ in range(19):
        engine.run(Ask(offers["agent"]["salt"], **AGENT))
    assert engine.cached(behind(A)) == 0
    engine.run(Ask(offers["agent"]["salt"], **AGENT))
    assert engine.cached(behind(A)) == 320


def test_only_a_request_that_is_opted_in_and_has_the_same_adapter_reads_it(dense):
    dense.publish(agent=AGENT)
    asks = behind(A), replace(behind(A), salt=A), behind(A, adapter="tuned"), replace(behind(A), salt=opted_in("mine1"))
    assert [dense.cached(ask) for ask in asks] == [320, 0, 0, 0]


def test_opting_in_does_not_change_a_tenants_own_blocks(dense):
    assert dense.run(Ask(A, 70, "own")) + dense.run(Ask(opted_in(A), 70, "own")) == [0, 64]


def test_an_erase_and_a_ttl_leave_a_prefix_whole(engine, clock):
    engine.publish(agent=AGENT)
    engine.run(behind(A), behind(salt_of("b", expires=clock.now + 5)))
    assert engine.plugin.erase(partition_of("a"))["freed_tokens"] == 96
    clock.now += 5
    engine.plugin.sweep()
    assert (engine.blocks_marked_by("a"), engine.blocks_marked_by("b"), engine.run(behind(C))) == ([], [], [320])


def test_a_hard_partition_is_not_charged_for_a_prefix(engine):
    engine.publish(agent=AGENT)
    engine.run(own := behind(salt_of("a", reserved_tokens=96)))
    engine.run(*(Ask(C, 400) for _ in range(40)))
    assert engine.cached(own) == 416


def test_shares_are_of_what_the_prefixes_leave(dense):
    dense.publish(agent=AGENT)
    dense.plugin.sweep()
    for salt in (A, B):
        for _ in range(30):
            dense.run(Ask(salt, 4 * 16 + 1))
    assert [one.share for one in dense.plugin._pool.ledger.partitions.values() if one.warm] == [38, 38]


def test_beyond_a_quarter_of_the_pool_a_prefix_waits_for_room(dense, clock):
    other = {"tokens": 100, "text": "other"}
    states = dense.publish(agent=AGENT, other=other)
    assert [(one["state"], one["tokens"]) for one in states.values()] == [("pinned", 320), ("no_room", 96)]
    assert (dense.plugin.status()["public"]["room_tokens"], dense.cached(Ask(opted_in(A), **other))) == (24 * 16, 0)
    clock.now += LEASE_SECONDS
    assert (dense.publish(other=other)["other"]["state"], dense.cached(Ask(opted_in(A), **other))) == ("pinned", 96)


def test_the_longest_request_still_runs_beside_the_most_that_can_be_pinned(layout, clock):
    engine = Engine(layout, 96, max_model_len={"full": 1280, "uneven": 800}.get(layout, 1100))
    room = engine.plugin.status()["public"]["room_tokens"]
    assert engine.publish(agent={"tokens": room + 1, "text": "agent"})["agent"]["state"] == "pinned"
    assert engine.run(Ask(A, engine.core.vllm_config.model_config.max_model_len - 20, answer=20)) == [0]


def test_prefixes_with_a_common_opening_are_withdrawn_one_by_one(layout, clock):
    engine, longer = Engine(layout, 1000), {"tokens": 400, "text": "longer", "opening": ("agent", 200)}
    engine.publish(agent=AGENT, longer=longer)
    clock.now += LEASE_SECONDS
    engine.publish(longer=longer)
    assert engine.run(behind(A), Ask(opted_in(B), **longer)) == [192, 384]
    clock.now += LEASE_SECONDS
    assert (engine.publish(), is_all_free(engine)) == ({}, True)


def test_one_gateway_does_the_work_until_it_falls_silent_and_a_rollout_undoes_none(dense, clock):
    def wants_call(gateway):
        return dense.plugin.announce(offers_of(["agent"], gateway))["prefixes"]["agent"]["wants_call"]

    assert (wants_call("old"), wants_call("new")) == (True, False)
    clock.now += LEASE_SECONDS
    assert (wants_call("new"), wants_call("old")) == (True, False)
    dense.publish("new", agent=AGENT)
    for _ in range(4):
        clock.now += LEASE_SECONDS - 1
        assert (list(dense.plugin.announce({})["prefixes"]), wants_call("old")) == (["agent"], False)
    clock.now += 5 * LEASE_SECONDS
    assert (wants_call("restarted"), dense.cached(behind(A))) == (False, 320)


def test_a_request_that_has_come_to_other_tokens_is_pinned_anew(engine, clock):
    for text in ("agent", "agent", "another day"):
        engine.publish(agent={**AGENT, "text": text})
        assert engine.cached(Ask(opted_in(A), 330, text)) == 320
        clock.now += RECHECK_SECONDS
    assert engine.cached(behind(A)) == 0


def test_a_prefix_is_published_through_a_flood_and_an_aborted_call(engine):
    offers = offers_of(["agent"])
    engine.plugin.announce(offers)
    engine.add(*(Ask(C, 300, answer=40) for _ in range(30)))
    while engine.plugin.announce(offers)["prefixes"]["agent"]["wants_call"]:
        for steps in (1, 60):
            engine.add(call := Ask(offers["agent"]["salt"], **AGENT))
            any(engine.step() or call.request.is_finished() for _ in range(steps))
            engine.core.abort_requests([call.request.request_id])
    assert engine.run(behind(A), behind(B, 200)) == [320, 192]


def test_a_reset_of_the_cache_succeeds_and_the_prefix_is_asked_for_again(layout, clock):
    engine = Engine(layout, POOL)
    engine.publish(agent=AGENT)
    assert (engine.core.reset_prefix_cache(), engine.cached(behind(A))) == (True, 0)
    assert (engine.publish(agent=AGENT)["agent"]["state"], engine.run(behind(A))) == ("pinned", [320])


@pytest.mark.parametrize("options", [{"prefix_match_unit": 4}, {"prefix_cache_retention_interval": None}], ids=str)
def test_it_holds_with_partly_cached_blocks_and_with_every_checkpoint_kept(clock, options):
    engine = Engine("state", POOL, **options)
    engine.publish(agent=AGENT)
    assert [engine.run(behind(salt, 203, text="x"))[0] for salt in (A, B)] + engine.run(behind(C)) == [192, 192, 320]


def test_what_a_call_reused_is_told_once(dense):
    dense.publish(agent=AGENT)
    for call_id, shared in (("a" * 9, 325), ("b" * 9, 325), ("c" * 9, 0)):
        dense.run(replace(behind(A, shared, text="own"), salt=opted_in(A, call_id)))
    reused = {"prefix": "agent", "tokens": 320}
    assert dense.plugin.reuse(["a" * 9, "b" * 9, "c" * 9]) == {"a" * 9: reused, "b" * 9: reused}
    assert dense.plugin.reuse(["a" * 9]) == {}


def test_what_the_canary_reads_is_told_and_is_no_saving(dense):
    dense.publish(agent=AGENT)
    dense.run(replace(behind(A), salt=opted_in(salt_of(""), "a" * 9)))
    saved = dense.plugin.status()["public"]["prefixes"]["agent"]["saved_tokens"]
    assert (dense.plugin.reuse(["a" * 9])["a" * 9]["tokens"], saved) == (320, 0)


def test_a_failed_self_test_turns_off_only_the_prefixes(monkeypatch):
    monkeypatch.setattr(PublicPrefixes, "_pin", lambda *_: None)
    engine = Engine()
    status = engine.plugin.status()
    assert (status["active"], status["public"]["active"], "not reused" in status["public"]["reason"]) == (1, 0, 1)
    assert engine.run(Ask(A, 70, "own")) + engine.run(Ask(opted_in(A), 70, "own")) == [0, 64]


@pytest.mark.parametrize("method", ["call_for", "begin", "complete", "count_reuse", "announce"])
def test_after_a_fault_requests_are_salted_from_their_first_block(dense, monkeypatch, method):
    dense.publish(agent=AGENT)
    monkeypatch.setattr(Catalog, method, lambda *_: 1 / 0)
    dense.publish(agent=AGENT, other={"tokens": 40, "text": "other"})
    dense.run(behind(A))
    assert (dense.plugin.status()["public"]["active"], dense.run(behind(B))) == (False, [0])
    assert dense.core.reset_prefix_cache()
