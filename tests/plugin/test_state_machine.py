"""Random arrivals, steps, aborts, expiries and erases, with the invariants checked at each allocation."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvfence_vllm import core as core_module
from kvfence_vllm import scheduling
from kvfence_vllm.label import label_of
from tests.plugin.stand_in import Core, Request, partition_of, salt_of

POOL, TTL, ACTIONS = 60, 50, 1200
TENANTS = {"a": {}, "b": {}, "c": {"weight": 3}, "d": {"weight": 0.5}, "e": {"reserved_blocks": 8}}


class Machine:
    def __init__(self, seed, monkeypatch):
        self.draws, self.now, self.generations, self.seen = random.Random(seed), 0, Counter(), Counter()
        for module in (core_module, scheduling):
            monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: self.now))
        self.core = Core(POOL).with_plugin()
        self.scheduler, self.ledger = self.core.scheduler, self.core.plugin._pool.ledger
        self._allocate = self.scheduler.kv_cache_manager.allocate_slots
        self.scheduler.kv_cache_manager.allocate_slots = self.checked_allocation

    def arrive(self):
        tenant, draws = self.draws.choice([*TENANTS, "b", "b", None]), self.draws
        expires = (self.now // TTL + 1) * TTL
        salt = tenant and salt_of(tenant, **TENANTS[tenant], expires=expires, generation=self.generations[tenant])
        self.scheduler.add_request(Request(salt, draws.randint(1, 10), str(draws.randrange(4)), draws.randrange(6)))

    def abort(self):
        if requests := [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.end(self.draws.choice(requests))

    def tick(self):
        self.now += self.draws.randrange(4)
        self.core.plugin.sweep()
        for block in self.core.pool.free_block_queue.blocks:
            assert block.content is None or label_of(block.content[0]).expires > self.now

    def erase(self):
        tenant = self.draws.choice(list(TENANTS))
        self.generations[tenant] += 1
        self.seen["erased"] += self.core.plugin.erase(partition_of(tenant))["freed_tokens"]
        assert all(block.ref_cnt for block in self.core.blocks_written_by(tenant))

    def holdings(self):
        """Counted from the blocks themselves, and not from the ledger."""
        kept = [block for block in self.core.pool.blocks if block.ref_cnt or block.block_hash]
        return Counter(label_of(block.content[0]).partition for block in kept)

    def checked_allocation(self, request, **options):
        before, partitions, held = self.holdings(), self.ledger.partitions, self.running_blocks()
        is_alone = self.scheduler.running in ([], [request])
        blocks = self._allocate(request, **options)
        self.seen["refused" if blocks is None else "granted"] += 1
        shared = POOL - sum(one.reserved for one in partitions.values())
        weights = sum(one.weight for one in partitions.values())
        shares = {name: shared * one.weight // weights for name, one in partitions.items()}
        kept = sum(min(before[name], shares[name]) for name, one in partitions.items() if not one.reserved)
        after, asker = self.holdings(), label_of(request.cache_salt).partition
        floods = self.floods({request, *self.scheduler.running}, shares)
        # The stated exception is a request that would not fit even if the floods ended.
        is_due = asker in floods or sum(held[name] for name in floods) >= request.length
        for name in (name for name in partitions if after[name] < before[name] and not is_alone):
            assert not partitions[name].reserved, "A hard partition lost a block."
            if is_due:
                self.seen["evicted"] += 1
                assert after[name] >= (shares[name] // 2 - 1 if kept > shared // 2 else shares[name])
        return blocks

    def running_blocks(self):
        return Counter(label_of(block.content[0]).partition for block in self.core.pool.blocks if block.ref_cnt)

    def floods(self, requests, shares):
        counts, held = Counter(label_of(one.cache_salt).partition for one in requests), self.running_blocks()
        return {name for name, count in counts.items() if count > 1 and held[name] > shares[name]}

    def check(self):
        pool, running = self.core.pool, self.scheduler.running
        assert self.core.plugin.status()["active"]
        uses = Counter(block for request in running for block in request.blocks)
        for block in pool.blocks[1:]:
            assert block.ref_cnt == uses[block]
            assert (block in pool.free_block_queue.blocks) == (not uses[block])
            assert block.block_hash in (None, block.content)
        for request in running:
            assert [block.content for block in request.blocks] == request.contents[: len(request.blocks)]
        assert Counter({name: one.held for name, one in self.ledger.partitions.items()}) == self.holdings()
        assert all(len(one.idle) <= one.reserved for one in self.ledger.partitions.values() if one.reserved)


@pytest.mark.parametrize("seed", range(8))
def test_no_block_is_lost_or_handed_out_twice_and_every_share_holds(seed, monkeypatch):
    machine = Machine(seed, monkeypatch)
    actions = [machine.arrive, machine.scheduler.step, machine.abort, machine.tick, machine.erase]
    for action in machine.draws.choices(actions, [20 + 5 * seed, 40, 3, 6, 1], k=ACTIONS):
        action()
        machine.check()
    machine.core.run()
    assert all(machine.seen[event] for event in ("granted", "refused", "evicted", "erased"))
    machine.now += TTL
    machine.tick()
    assert machine.ledger.partitions.keys() <= {"unlabelled"}
