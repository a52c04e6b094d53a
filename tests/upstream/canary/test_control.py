"""No proof without a positive control, on engines whose blocks are longer than a short prompt."""

from random import Random

import pytest

from kvfence.errors import UpstreamError
from kvfence.upstream.canary.check import Hints, check
from kvfence.upstream.canary.verdict import ANY_LENGTH, Channel, Instrument, State
from kvfence.upstream.canary.watch import Sight, look
from tests.support.fleet import RESPONSES, Fleet
from tests.support.gateway import CHAT

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
SHAPES = [
    {"block": 16},
    {"block": 2176},
    {"block": 528, "third_send": True},
    {"block": 7808, "third_send": True, "speculates": True},
]


def fleet_of(**options):
    return Fleet(draws=Random(1), **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("describes_itself", [True, False])
@pytest.mark.parametrize(
    ("route", "stock", "instrument"),
    [
        (CHAT, False, Instrument.COUNT),
        (RESPONSES, True, Instrument.COUNT),
        (CHAT, True, Instrument.OTHER_ROUTE),
        ("/v1/messages", True, Instrument.OTHER_ROUTE),
        (COMPLETIONS, True, Instrument.CLOCK),
    ],
)
async def test_a_salt_is_proven_watched_and_caught_when_it_is_lost(
    monkeypatch, shape, describes_itself, route, stock, instrument
):
    fleet = fleet_of(**shape, stock=stock, describes_itself=describes_itself)
    caller = fleet.caller(monkeypatch, route)
    proof = await check(caller, Channel.PREFIX)
    assert (proof.state, proof.instrument) == (State.ISOLATED, instrument)
    calls = fleet.calls
    assert await look(caller, proof, with_stranger=False) is Sight.HELD
    if instrument is Instrument.COUNT or (shape == {"block": 2176} and describes_itself):
        assert fleet.calls - calls == 1
    assert await look(caller, proof, with_stranger=True) is Sight.HELD
    fleet.salts = False
    assert await look(caller, proof, with_stranger=False) is Sight.SHARED
    for hints in (Hints(proof.words, proof), None):
        after = await check(caller, Channel.PREFIX, hints)
        assert (after.state, after.clears(10**4)) == (
            State.UNVERIFIED if route == COMPLETIONS else State.LEAKING,
            False,
        )


@pytest.mark.parametrize("says", [{}, {"describes_itself": False, "has_plugin": True}], ids=["metrics", "plugin"])
async def test_an_engine_that_gives_its_block_size_is_sent_five_new_prompts_of_one_block(monkeypatch, says):
    fleet = fleet_of(block=2176, **says)
    await check(fleet.caller(monkeypatch), Channel.PREFIX)
    assert (fleet.calls, fleet.longest // 2176, fleet.computed // 2176) == (30, 1, 5)


@pytest.mark.parametrize(("ranks", "third_send"), [(1, True), (1, False), (4, True), (4, False)])
async def test_a_hybrids_second_miss_is_not_taken_for_a_pod_that_the_plugin_does_not_speak_for(
    monkeypatch, ranks, third_send
):
    fleet = fleet_of(block=528, ranks=ranks, third_send=third_send, has_plugin=True)
    assert (await check(fleet.caller(monkeypatch), Channel.PREFIX)).pods == ranks


@pytest.mark.parametrize(
    ("limit", "describes_itself", "covers"),
    [(40_960, True, 32_000), (512, True, ANY_LENGTH), (512, False, ANY_LENGTH), (100, False, ANY_LENGTH)],
)
async def test_nothing_reused_speaks_only_for_the_lengths_tried(monkeypatch, limit, describes_itself, covers):
    fleet = fleet_of(caches=False, max_model_len=limit, describes_itself=describes_itself)
    verdict = await check(fleet.caller(monkeypatch, EMBEDDINGS), Channel.PREFIX)
    assert (verdict.state, verdict.covers) == (State.UNCACHED, covers)
    assert (verdict.clears(32_001), fleet.longest >= 0.9 * min(limit, 32_000)) == (covers == ANY_LENGTH, True)


async def test_the_long_prompts_are_not_sent_again_at_each_check(monkeypatch):
    fleet = fleet_of(caches=False)
    caller = fleet.caller(monkeypatch, EMBEDDINGS)
    first = await check(caller, Channel.PREFIX)
    fleet.longest = 0
    assert (await check(caller, Channel.PREFIX, Hints(former=first)), fleet.longest) == (first, 1000)


@pytest.mark.parametrize("ranks", [1, 16])
@pytest.mark.parametrize("route", [CHAT, EMBEDDINGS])
async def test_an_engine_with_no_salt_and_no_count_does_not_pass_for_one_that_caches_nothing(monkeypatch, route, ranks):
    fleet = fleet_of(block=7808, third_send=True, ranks=ranks, salts=False, stock=True, describes_itself=False)
    channel = Channel.UNMARKED if route == CHAT else Channel.PREFIX
    verdict = await check(fleet.caller(monkeypatch, route, "generic"), channel)
    assert (verdict.state, verdict.clears(8000)) == (State.UNVERIFIED, False)


async def test_a_grammar_cache_that_all_share_is_never_taken_for_none_however_small_the_gap(monkeypatch):
    for seed in range(300):
        draws = Random(seed)
        fleet = Fleet(compile_seconds=draws.uniform(0, 0.03), queueing=draws.uniform(0, 0.02), draws=draws)
        assert not (await check(fleet.caller(monkeypatch), Channel.GRAMMAR)).is_proof


async def test_an_engine_that_evicts_half_of_the_time_is_never_taken_for_isolated(monkeypatch):
    for seed in range(100):
        fleet = Fleet(salts=False, evicts=0.5, draws=Random(seed))
        assert not (await check(fleet.caller(monkeypatch), Channel.PREFIX)).is_proof


async def test_a_read_that_is_sent_again_does_not_prove_a_route_that_drops_the_salt(monkeypatch):
    for seed in range(100):
        fleet = Fleet(stock=True, drops_salt_on=CHAT, loses=0.1, draws=Random(seed))
        assert not (await check(fleet.caller(monkeypatch), Channel.PREFIX)).is_proof


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
async def test_a_proof_that_was_timed_under_load_is_still_watched(monkeypatch, route):
    for seed in range(30):
        fleet = Fleet(stock=True, queueing=0.05, draws=Random(seed))
        proof = await check(caller := fleet.caller(monkeypatch, route), Channel.PREFIX)
        fleet.salts, fleet.queueing = False, 0
        assert await look(caller, proof, with_stranger=False) is Sight.SHARED


async def test_a_look_in_which_the_owner_never_hits_bears_nothing_out(monkeypatch):
    fleet = fleet_of()
    proof = await check(caller := fleet.caller(monkeypatch), Channel.PREFIX)
    fleet.block, fleet.salts = 2176, False
    assert await look(caller, proof, with_stranger=True) is Sight.LOST


async def test_a_cache_that_has_been_turned_on_is_looked_for_at_every_length(monkeypatch):
    fleet = fleet_of(block=2176, caches=False)
    off = await check(caller := fleet.caller(monkeypatch), Channel.PREFIX)
    fleet.caches, fleet.salts, fleet.describes_itself = True, False, False
    assert (off.state, (await check(caller, Channel.PREFIX, Hints(former=off))).state) == (
        State.UNCACHED,
        State.LEAKING,
    )


async def test_neither_an_error_nor_too_many_pods_pass_for_a_cache_that_is_off(monkeypatch):
    failing = fleet_of(block=2176, salts=False, describes_itself=False, fails_over=2000)
    with pytest.raises(UpstreamError):
        await check(failing.caller(monkeypatch), Channel.PREFIX)
    assert not (await check(fleet_of(ranks=200, salts=False).caller(monkeypatch), Channel.PREFIX)).clears(1)


async def test_a_sharing_engine_that_often_evicts_does_not_pass_for_one_that_caches_nothing(monkeypatch):
    for seed in range(100):
        fleet = Fleet(salts=False, stock=True, evicts=0.5, max_model_len=256, draws=Random(seed))
        assert not (await check(fleet.caller(monkeypatch, EMBEDDINGS, "generic"), Channel.PREFIX)).clears(1)


async def test_one_eviction_is_seldom_counted_as_a_pod(monkeypatch):
    fleets = [Fleet(has_plugin=True, evicts=0.02, draws=Random(seed)) for seed in range(100)]
    assert sum([(await check(one.caller(monkeypatch), Channel.PREFIX)).pods > 1 for one in fleets]) <= 2
