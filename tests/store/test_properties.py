"""Times are in hundreds of seconds, so that nothing expires by Redis's own clock while an example runs."""

import asyncio
from types import SimpleNamespace

import pytest
import structlog
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from kvfence.store.memory import MemoryStore
from kvfence.store.redis import RedisStore
from kvfence.store.redis.calls import key_of
from kvfence.store.redis.capacity import capacity_of
from tests.store.support import FakeClock, Tenants, put

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
MAXMEMORY, CROWD = 16 * 2**20, 900
"""So many tenants get a share of two entries each."""
IDS = st.sampled_from("uvwxyz")
LOOKUPS = st.lists(IDS, max_size=4)
ENTRIES = st.dictionaries(IDS, st.binary(max_size=8), min_size=1, max_size=4)
WAITS = st.sampled_from([100, 200])
POLICIES = st.fixed_dictionaries(
    {
        "max_entries": st.sampled_from([3, 4, 6, 1, 0]),
        "max_bytes": st.sampled_from([100, 12, 6]),
        "ttl_seconds": st.sampled_from([900, 300, 100]),
        "eviction": st.sampled_from(["lru", "lfu", "fifo"]),
    }
)


class Machine(RuleBasedStateMachine):
    def __init__(self, redis_url, crowded):
        super().__init__()
        self.runner, self.clock, self.tenants = asyncio.Runner(), FakeClock(), Tenants()
        in_memory = MemoryStore(self.clock, capacity_of(MAXMEMORY))
        self.stores = [in_memory, RedisStore(redis_url, structlog.get_logger(), self.clock)]
        if crowded:
            self.runner.run(self.crowd())

    async def crowd(self):
        """Leaves each tenant a share of a few entries, and nothing to borrow.

        The stores measure their use differently, so each is filled far past the point at which lending stops.
        """
        in_memory, in_redis = self.stores
        filler = self.tenants.scope("filler", ttl_seconds=10**6)
        await put(in_memory, filler, {"x": bytes(MAXMEMORY // 3)})
        await in_redis.tidy(filler)
        for number in range(CROWD):
            idle = SimpleNamespace(namespace=f"idle{number}", policy=filler.policy)
            in_memory._enrol(idle)
            in_redis._capacities.enrol(key_of(idle), idle.policy)

    def each(self, action):
        return [self.runner.run(action(store)) for store in self.stores]

    def agree(self, action):
        in_memory, in_redis = self.each(action)
        assert in_memory == in_redis
        return in_memory

    @initialize(cache_policy=POLICIES)
    def start(self, cache_policy):
        self.change_policy(cache_policy)
        self.begin([])

    @rule(cache_policy=POLICIES)
    def change_policy(self, cache_policy):
        self.scope = self.tenants.scope(**cache_policy)

    @rule(seconds=WAITS)
    def wait(self, seconds):
        self.clock.now += seconds

    @rule(ids=LOOKUPS, max_bytes=st.sampled_from([None, 0, 8]))
    def begin(self, ids, max_bytes=None):
        found = self.each(lambda store: store.begin(self.scope, ids, None, max_bytes))
        assert (found[0].values, found[0].withheld) == (found[1].values, found[1].withheld)
        assert found[1].reachable
        self.generations = {store: each.generation for store, each in zip(self.stores, found, strict=True)}

    @rule(entries=ENTRIES)
    def finish(self, entries):
        self.agree(lambda store: store.finish(self.scope, self.generations[store], entries))

    @rule(requests=st.lists(st.tuples(LOOKUPS, ENTRIES), min_size=1, max_size=4))
    def serve(self, requests):
        for ids, entries in requests:
            self.begin(ids)
            self.finish(entries)

    @rule(entries=ENTRIES, cache_policy=POLICIES, seconds=WAITS)
    def live_through_a_reload(self, entries, cache_policy, seconds):
        """Single steps seldom fall in this order by chance."""
        self.serve([([], entries)])
        self.change_policy(cache_policy)
        self.tidy()
        self.wait(seconds)
        self.begin(list(entries))

    @rule()
    def tidy(self):
        held = self.agree(lambda store: store.tidy(self.scope))
        assert held.entries <= self.scope.policy.max_entries
        assert held.bytes <= self.scope.policy.max_bytes

    @rule()
    def erase(self):
        self.agree(lambda store: store.erase(self.scope))

    def teardown(self):
        self.each(lambda store: store.close())
        self.runner.close()


@pytest.mark.parametrize(("crowded", "examples"), [(False, 60), (True, 20)])
def test_both_stores_behave_alike(serve, crowded, examples):
    server, redis = serve("--maxmemory", str(MAXMEMORY))
    redis.setrange("other data", MAXMEMORY // 4 * crowded, b"!")
    run_state_machine_as_test(
        lambda: Machine(server.url, crowded), settings=settings(SEEDED, max_examples=examples, stateful_step_count=50)
    )


ACTIONS = st.sampled_from(["put", "put", "begin", "tidy", "erase"])
STEPS = st.tuples(st.sampled_from("ab"), ACTIONS, POLICIES, ENTRIES, st.sampled_from([0, 0, 100]))


async def seen_by_a(store, clock, steps, actors):
    tenants, seen, generations = Tenants(), [], []
    for name, action, cache_policy, entries, wait in steps:
        clock.now += wait
        if name not in actors:
            continue
        scope = tenants.scope(name, **cache_policy)
        if action == "put":
            outcome = await put(store, scope, entries)
        elif action != "begin":
            outcome = await getattr(store, action)(scope)
        found = await store.begin(scope, list(entries))
        if name == "a":
            generations.append(found.generation)
            seen.append((action != "begin" and outcome, found.values, generations.index(found.generation)))
    await store.close()
    return seen


@pytest.mark.parametrize("kind", ["memory", "redis"])
@settings(SEEDED, max_examples=40)
@given(steps=st.lists(STEPS, min_size=10, max_size=25))
def test_nothing_one_tenant_does_changes_what_another_observes(redis_url, kind, steps):
    def observe(actors):
        clock = FakeClock()
        store = MemoryStore(clock) if kind == "memory" else RedisStore(redis_url, structlog.get_logger(), clock)
        return asyncio.run(seen_by_a(store, clock, steps, actors))

    assert observe("ab") == observe("a")
