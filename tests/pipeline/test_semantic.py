import asyncio
import sys
import threading
from functools import lru_cache

import pytest
from redis import Redis

from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.errors import ConfigError
from kvfence.policy import DEFAULT_ENTAILMENT_MODEL
from kvfence.semantic import cache, index_cache, loading, search
from kvfence.semantic.loading import load_entailment
from kvfence.semantic.meaning import runtime
from kvfence.semantic.meaning.local import LocalEmbedder
from kvfence.semantic.meaning.weights import BUILT_IN, Weights
from tests.support.gateway import HIT, MISS, apart_from_identity, chat, eventually, key_of
from tests.support.redis import redis_server
from tests.support.upstream import JSONResponse, held_answer

ON = {"semantic": True}
SEMANTIC = "kvfence; hit; detail=semantic"
ASKED, REWORDED = "How do I reset my password?", "How can I reset my password?"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
OPENING = "Please read the following report with care. " * 60
SHARED = {"secret": "one secret for these gateways, and no others"}


def after(*turns, question):
    return {**chat(), "messages": [*turns, {"role": "user", "content": question}]}


def held(gateway):
    return sum(len(one.index) for one in gateway.app.semantic.search.indexes.by_feed.values())


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """So that a loaded machine does not turn a hit into a miss."""
    monkeypatch.setattr(search, "LOOKUP_SECONDS", 30)
    monkeypatch.setattr(index_cache, "CATCH_UP_SECONDS", 30)
    monkeypatch.setattr(cache, "SWEEP_SECONDS", 0.05)


@pytest.fixture(scope="module", autouse=True)
def _one_entailment_model():
    """Loading it takes longer than most of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_entailment", lru_cache(1)(load_entailment))
        yield


@pytest.fixture
def embedded(monkeypatch):
    texts, embed = [], LocalEmbedder.embed
    monkeypatch.setattr(LocalEmbedder, "embed", lambda self, text: texts.append(text) or embed(self, text))
    return texts


async def test_a_rewording_hits_for_its_own_tenant_only_and_is_not_stored_again(start, either_store, embedded):
    gateway = await start(cache=ON, **either_store)
    first, reworded = await gateway.post(chat(ASKED)), await gateway.post(chat(REWORDED))
    assert reworded.headers["cache-status"] == SEMANTIC
    assert apart_from_identity(reworded.json()) == apart_from_identity(first.json())
    assert (await gateway.record_of(reworded))["stored_by"] == first.headers["x-request-id"]
    assert await gateway.status_of(chat(REWORDED, stream=True)) == SEMANTIC
    assert (await gateway.request("GET", "/v1/cache")).json()["entries"] == 1
    assert await gateway.status_of(chat(REWORDED), "b") == MISS
    embedded.clear()
    assert (await gateway.status_of(chat(ASKED)), embedded) == (HIT, [])


async def test_what_only_looks_alike_misses(start):
    gateway = await start(cache=ON)
    tool = {"role": "tool", "content": "42"}
    pairs = [
        (chat("How do I lock my account?"), chat("How do I unlock my account?")),
        (chat("Is it safe to take ibuprofen daily?"), chat("Is it not safe to take ibuprofen daily?")),
        (chat("What is 15% of 240?"), chat("What is 15% of 250?")),
        (chat("What does the liver do?"), chat("What does the spleen do?")),
        (chat("Find trains from Paris to Rome"), chat("Find trains from Rome to Paris")),
        (chat(OPENING + "Was it a success?"), chat(OPENING + "Who wrote it?")),
        (chat("¿Cómo restablezco mi contraseña?"), chat("¿Cómo restablezco mi contraseña ahora?")),
        (
            after({"role": "system", "content": "Bank A"}, question=ASKED),
            after({"role": "system", "content": "Bank B"}, question=REWORDED),
        ),
        (chat(ASKED), chat([{"type": "text", "text": REWORDED}, IMAGE])),
        (chat(ASKED, max_tokens=5), chat(REWORDED, max_tokens=6)),
        (chat(ASKED, model="x"), chat(REWORDED, model="y")),
        (chat(ASKED, cache_salt="x"), chat(REWORDED, cache_salt="y")),
        (after(tool, question=ASKED), after(tool, question=REWORDED)),
    ]
    for stored, asked in pairs:
        assert [await gateway.status_of(stored), await gateway.status_of(asked)] == [MISS, MISS]


@pytest.mark.parametrize(
    ("stored", "asked", "status"),
    [
        ("UTI symptoms", "Symptoms of a urinary tract infection", SEMANTIC),
        ("How long does standard shipping take?", "How long does express shipping take?", MISS),
        ("What is a Kubernetes pod?", "What is a service in Kubernetes?", MISS),
    ],
)
async def test_a_distant_question_is_judged_only_above_the_tenants_threshold(start, stored, asked, status):
    gateway = await start({"cache_policy": {"a": ON, "b": {"semantic": {"threshold": 0.8}}}})
    for tenant in "ab":
        await gateway.post(chat(stored), tenant)
    assert [await gateway.status_of(chat(asked), tenant) for tenant in "ab"] == [status, MISS]


async def test_near_misses_do_not_crowd_out_the_right_entry(start):
    gateway = await start(cache=ON)
    for question in [
        *(f"How do I convince my {n} managers?" for n in range(5, 11)),
        "How do I persuade my 11 managers?",
    ]:
        assert await gateway.status_of(chat(question)) == MISS
    assert await gateway.status_of(chat("How do I convince my 11 managers?")) == SEMANTIC


async def test_each_user_has_an_index_and_it_is_off_unless_asked_for(start):
    gateway = await start({"cache_policy": {"a": {**ON, "scope": "user"}}})
    for tenant in "ab":
        await gateway.post(chat(ASKED, user="u"), tenant)
    asked = [("a", "v"), ("a", "u"), ("b", "u")]
    assert [await gateway.status_of(chat(REWORDED, user=user), tenant) for tenant, user in asked] == [
        MISS,
        SEMANTIC,
        MISS,
    ]


async def test_no_index_holds_the_questions_of_two_scopes(start):
    """A shared index would serve nothing, since entries are sealed, but its size would show in others' timing."""
    gateway = await start(cache={**ON, "scope": "user"})
    for tenant, user in ("au", "av", "bu"):
        assert await gateway.status_of(chat(ASKED, user=user), tenant) == MISS
        assert await gateway.status_of(chat(REWORDED, user=user), tenant) == SEMANTIC
    assert [len(one.index) for one in gateway.app.semantic.search.indexes.by_feed.values()] == [1, 1, 1]


async def test_replicas_catch_up_and_forget_together(start):
    with redis_server() as server, Redis.from_url(server.url) as redis:
        one, other = [await start(cache=ON, redis_url=server.url, **SHARED) for _ in range(2)]
        await other.post(chat("What is the capital of Peru?"))
        await one.post(chat(ASKED))
        assert await other.status_of(chat(REWORDED)) == SEMANTIC
        assert b"password" not in b"".join(redis.get(key) for key in redis.keys("*:n:*"))
        await one.request("DELETE", "/v1/cache")
        await eventually(lambda: held(other) == 0)
        assert all(key.endswith((b":generation", b":tally", b":erased")) for key in redis.keys("*"))
        assert await other.status_of(chat(REWORDED)) == MISS


async def test_an_evicted_or_expired_entry_is_not_served_or_held(start):
    gateway = await start(cache={**ON, "max_entries": 1, "ttl_seconds": 100})
    for question in (ASKED, "What is the capital of Peru?"):
        await gateway.post(chat(question))
    assert await gateway.status_of(chat(REWORDED)) == MISS
    assert await gateway.status_of(chat(ASKED), headers={"cache-control": "max-age=0, no-store"}) != SEMANTIC
    assert held(gateway) > 0
    gateway.clock.skipped += 101
    await eventually(lambda: held(gateway) == 0)


async def test_over_the_budget_the_largest_tenant_gives_way(start, monkeypatch):
    gateway = await start(cache=ON)
    for tenant, count in (("b", 2), ("a", 9)):
        for n in range(count):
            await gateway.post(chat(f"What is {n} plus one?"), tenant)
    indexes = gateway.app.semantic.search.indexes.by_feed
    small, large = sorted(indexes.values(), key=lambda one: one.size)
    monkeypatch.setattr(index_cache, "MEMORY_BUDGET", small.size + large.size - 1)
    await eventually(lambda: sum(one.size for one in indexes.values()) <= index_cache.MEMORY_BUDGET)
    assert (indexes[small.feed], len(small.index)) == (small, 1)


async def test_one_tenant_cannot_occupy_the_embedder(start, monkeypatch):
    gateway, finish, embed = await start(cache=ON), threading.Event(), LocalEmbedder.embed
    monkeypatch.setattr(
        LocalEmbedder, "embed", lambda self, text: ("flood" in text and finish.wait(30), embed(self, text))[1]
    )
    flood = asyncio.gather(*[gateway.post(chat(f"What is flood number {n}?")) for n in range(8)])
    assert [await gateway.status_of(chat(question), "b") for question in (ASKED, REWORDED)] == [MISS, SEMANTIC]
    assert not flood.done()
    finish.set()
    await flood


async def test_an_upstream_embedder_is_salted_and_its_failures_are_misses(start, upstream, new_upstream, monkeypatch):
    remote = await new_upstream()
    vectors = {"upstreams": {"vectors": {"url": remote.url, "models": [], "canary": False}}}
    gateway = await start(
        {**vectors, "embedder": {"upstream": "vectors", "model": "e"}}, cache={**ON, "ttl_seconds": 10**8}
    )
    remote.will(*[{"data": [{"embedding": [3.0, 4.0]}]}] * 3, JSONResponse({}, 500), {"data": []}, held_answer())
    assert [await gateway.status_of(chat(question)) for question in (ASKED, REWORDED)] == [MISS, SEMANTIC]
    assert remote.salts == upstream.salts * 2
    await gateway.reload(embedder={"model": "another"})
    monkeypatch.setattr(search, "LOOKUP_SECONDS", 0.3)
    for _ in range(4):
        assert await gateway.status_of(chat(REWORDED), headers={"cache-control": "no-store"}) == MISS


async def test_calls_to_an_upstream_embedder_wait_in_its_queue(start, new_upstream, monkeypatch):
    monkeypatch.setattr(search, "LOOKUP_SECONDS", 60)
    remote = await new_upstream()
    vectors = {"upstreams": {"vectors": {"url": remote.url, "models": [], "canary": False, "max_concurrency": 1}}}
    embedder = {"upstream": "vectors", "model": "e", "entailment_model": None}
    gateway = await start({**vectors, "embedder": embedder}, cache=ON)
    remote.will(first := held_answer())
    calls = asyncio.gather(*[gateway.post(chat(f"What is number {n}?")) for n in range(4)])
    await first.reached.wait()
    await eventually(lambda: gateway.app.queues.by_upstream["vectors"].waiting == 3)
    assert len(remote.received) == 1
    first.release.set()
    assert [reply.status_code for reply in await calls] == [200] * 4


async def test_a_missing_model_or_extra_stops_the_start_and_says_what_to_do(start, monkeypatch):
    with pytest.raises(ConfigError, match=r"embedder\.model names a folder that does not exist"):
        await start({"embedder": {"model": "/no/such/model"}}, cache=ON)
    monkeypatch.setitem(sys.modules, "kvfence.semantic.meaning.local", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[semantic\]'"):
        await start(cache=ON)


async def test_the_entailment_model_widens_what_hits_and_can_be_turned_off(start):
    gateway = await start(cache=ON)
    await gateway.post(chat("How do I persuade my manager to let me work from home?"))
    reworded, unstored = chat("How do I convince my manager to let me work from home?"), {"cache-control": "no-store"}
    assert await gateway.status_of(reworded) == SEMANTIC
    await gateway.reload(embedder={"entailment_model": None})
    assert await gateway.status_of(reworded, headers=unstored) == MISS
    assert await gateway.status_of(chat("How can I persuade my manager to let me work from home?")) == SEMANTIC


async def test_the_policy_names_the_weights_and_a_reload_reads_them_again(start, tmp_path):
    path, weights = tmp_path / "weights.json", Weights.load(BUILT_IN, "")
    path.write_text(weights.model_dump_json())
    gateway = await start({"embedder": {"weights": str(path)}}, cache=ON)
    assert [await gateway.status_of(chat(question)) for question in (ASKED, REWORDED)] == [MISS, SEMANTIC]
    for scorer in weights.scorers.values():
        scorer.cut += 100
    path.write_text(weights.model_dump_json())
    await gateway.reload(tenants={"b": {"disabled": True}})
    assert await gateway.status_of(chat(REWORDED)) == MISS
    with pytest.raises(ConfigError, match=r"embedder\.weights cannot be read"):
        await start({"embedder": {"weights": str(tmp_path / "absent")}}, cache=ON)


async def test_an_entailment_model_that_fails_makes_a_plain_miss(start, monkeypatch):
    gateway = await start(cache=ON)
    monkeypatch.setattr(gateway.app.policy.current.semantic.judge.entailment, "read", lambda *_: 1 / 0)
    await gateway.post(chat("How do I persuade my manager to let me work from home?"))
    assert await gateway.status_of(chat("How do I convince my manager to let me work from home?")) == MISS


async def test_only_the_default_entailment_model_may_be_missing_and_no_reload_waits_for_it(start, monkeypatch, capfd):
    asked, model_file = [], runtime.model_file

    def without_it(model, name):
        if model != DEFAULT_ENTAILMENT_MODEL:
            return model_file(model, name)
        asked.append(name)
        raise ConfigError("cannot be fetched")

    monkeypatch.setattr(runtime, "model_file", without_it)
    monkeypatch.setattr(loading, "load_entailment", load_entailment)
    gateway = await start(cache=ON)
    assert [await gateway.status_of(chat(question)) for question in (ASKED, REWORDED)] == [MISS, SEMANTIC]
    assert "entailment_off" in "".join(capfd.readouterr())
    await gateway.reload(tenants={"b": {"disabled": True}})
    assert len(asked) == 1
    with pytest.raises(ConfigError, match=r"embedder\.entailment_model cannot be fetched"):
        await start({"embedder": {"entailment_model": DEFAULT_ENTAILMENT_MODEL}}, cache=ON)


async def test_the_probe_finds_semantic_hits_for_the_same_key_and_none_across_keys(start):
    gateway = await start(cache=ON)
    plan = ProbePlan(trials=5, prompt_tokens=100, only=frozenset({"reworded_response"}))
    report = await run_probe(Target(gateway.url, key_of("a"), key_of("b")), plan)
    assert {check.name: check.verdict for check in report.checks}["reworded_response"] == "isolated"


async def test_an_erased_users_vectors_leave_the_store_and_every_gateways_index(start, redis_url, monkeypatch):
    monkeypatch.setattr(index_cache, "PURGE_SECONDS", 0)
    erasing, serving = [await start(cache=ON, redis_url=redis_url, secret="narrow" * 6) for _ in range(2)]
    await serving.post(chat(ASKED, user="ann"))
    await serving.post(chat("What is the capital of France?", user="bob"))
    assert (await serving.status_of(chat(REWORDED)), held(serving)) == (SEMANTIC, 2)
    await erasing.request("DELETE", "/v1/cache?user=ann")
    await eventually(lambda: held(serving) == 0)
    assert (await serving.status_of(chat(REWORDED)), held(serving)) == (MISS, 1)
