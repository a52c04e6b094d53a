"""Seeded arrivals, steps, aborts, expiries and erases. The ledger is compared with vLLM's own blocks after each."""

import random
from collections import Counter

import pytest
from stub_engine.engine import Ask, Engine, partition_of, salt_of

from kvfence_vllm.core import OFFLOAD_SECONDS
from kvfence_vllm.label import label_of

POOL, TTL, ACTIONS = 120, 700, 250
TENANTS = {"a": {}, "b": {}, "c": {"weight": 3}, "d": {"weight": 0.5}, "e": {"reserved_tokens": 96}}


class Machine:
    def __init__(self, engine, clock, seed):
        self.engine, self.clock, self.draws = engine, clock, random.Random(seed)
        self.generations, self.seen, self.ledger = Counter(), Counter(), engine.plugin._pool.ledger
        self._allocate, engine.manager.allocate_slots = engine.manager.allocate_slots, self.checked_allocation

    def arrive(self):
        tenant, draws = self.draws.choice([*TENANTS, "b", "b", None]), self.draws
        expires = (self.clock.now // TTL + 1) * TTL
        salt = tenant and salt_of(tenant, **TENANTS[tenant], expires=expires, generation=self.generations[tenant])
        prompt = draws.randint(1, 200), str(draws.randrange(4))
        self.engine.add(Ask(salt, *prompt, answer=draws.choice([1, 5, 40]), priority=draws.randrange(2)))

    def step(self):
        self.engine.step(self.draws.choice([1, 1, 8]))

    def abort(self):
        if names := list(self.engine.scheduler.requests):
            self.engine.core.abort_requests([self.draws.choice(names)])

    def tick(self):
        self.clock.now += self.draws.randrange(100)
        self.engine.plugin.sweep()

    def erase(self):
        tenant = self.draws.choice(list(TENANTS))
        self.generations[tenant] += 1
        self.seen["erased"] += self.engine.plugin.erase(partition_of(tenant))["freed_tokens"]
        self.clock.now += OFFLOAD_SECONDS
        self.engine.plugin.sweep()
        # Another tenant may have been given a block, and not have written to it yet.
        assert all(block.ref_cnt for block in self.engine.blocks_marked_by(tenant))

    def checked_allocation(self, request, *args, **options):
        self.ledger.trim()
        before = {name: (one.warm, one.held) for name, one in self.ledger.partitions.items()}
        is_alone, asker = self.engine.scheduler.running in ([], [request]), label_of(request.cache_salt).partition
        blocks = self._allocate(request, *args, **options)
        self.seen["refused" if blocks is None else "granted"] += 1
        for name, partition in self.ledger.partitions.items():
            if name != asker and partition.warm < before[name][0] and not is_alone:
                self.seen["evicted"] += 1
                assert not partition.reserved, "A hard partition lost a block."
                assert not self.ledger._cold, "A warm prefix went before a cold one."
        return blocks

    def check(self):
        assert self.engine.plugin.status()["active"], self.engine.plugin.status()["reason"]
        blocks, ledger = self.engine.pool.blocks[1:], self.ledger
        partitions = ledger.partitions.values()
        prefixes = [prefix for one in partitions for period in one.periods.values() for prefix in period.prefixes]
        idle = [block for prefix in prefixes for block in prefix.idle]
        assert sorted([*idle, *ledger._blank, *ledger._zeroed]) == [one.block_id for one in blocks if not one.ref_cnt]
        assert all(blocks[number - 1].block_hash for number in idle)
        running = Counter(ledger._writers[one.block_id].partition for one in blocks if one.ref_cnt)
        for one in partitions:
            own = [prefix for prefix in prefixes if prefix.partition is one]
            assert (one.running, one.warm) == (running[one], sum(len(p.idle) for p in own if not p.is_cold))
            assert one.cached_tokens == sum(sum(prefix.idle.values()) for prefix in own)
            assert not one.reserved or one.cached_tokens <= one.reserved_tokens


def play(engine, clock, seed):
    clock.now = 10**9
    machine = Machine(engine, clock, seed)
    actions = [machine.arrive, machine.step, machine.abort, machine.tick, machine.erase]
    for arrivals in (15, 70, 15):
        for action in machine.draws.choices(actions, [arrivals, 40, 3, 4, 2], k=ACTIONS):
            action()
            machine.check()
    engine.run()
    assert all(machine.seen[event] for event in ("granted", "refused", "evicted", "erased")), machine.seen
    for _ in range(2):
        clock.now += TTL
        engine.plugin.sweep()
    assert machine.ledger.partitions.keys() <= {"unlabelled"}
    assert not any(map(engine.blocks_marked_by, TENANTS))


@pytest.mark.parametrize("seed", range(2))
def test_no_block_is_lost_and_no_request_reads_anothers_or_a_zeroed_one(layout, setup, clock, seed):
    play(Engine(layout, POOL, max_model_len=256, **setup), clock, seed)


@pytest.mark.parametrize("seed", range(2))
def test_the_same_holds_with_partly_cached_blocks(clock, seed):
    play(Engine("state", POOL, max_model_len=256, prefix_match_unit=4), clock, seed)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", ["window", "state", "uneven"])
def test_the_same_holds_with_every_checkpoint_kept(layout, clock, seed):
    play(Engine(layout, POOL, max_model_len=256, prefix_cache_retention_interval=None), clock, seed)
