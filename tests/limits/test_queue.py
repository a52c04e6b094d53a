import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from kvfence.errors import RequestError
from kvfence.limits import queue
from kvfence.limits.queue import UpstreamQueues
from tests.support.gateway import eventually


class Engine:
    def __init__(self, capacity=1):
        self.queues, self.capacity, self.served = UpstreamQueues(), capacity, []
        self.open = asyncio.Event()

    def send(self, name, count, tokens=10, weight=1, used=None):
        tenant = SimpleNamespace(id=name, limit_policy=SimpleNamespace(weight=weight))
        return [asyncio.create_task(self._call(tenant, tokens, used or tokens)) for _ in range(count)]

    async def _call(self, tenant, tokens, used):
        async with self.queues.slot("main", self.capacity, tenant, tokens) as turn:
            self.served.append((tenant.id, used))
            await self.open.wait()
            await asyncio.sleep(0)
            turn.leave(used)

    async def run(self, *batches):
        await asyncio.sleep(0)
        self.open.set()
        return await asyncio.gather(*[task for batch in batches for task in batch], return_exceptions=True)


@pytest.mark.parametrize("claimed", [10, 10**6])
async def test_a_newcomer_takes_one_of_the_next_two_slots(claimed):
    engine = Engine()
    await engine.run(engine.send("a", 200, claimed, used=10), engine.send("b", 1))
    assert ("b", 10) in engine.served[1:3]


@pytest.mark.parametrize("capacity", [1, 32])
@pytest.mark.parametrize(("weight", "claimed"), [(1, 100), (3, 100), (1, 10)])
async def test_backlogged_tenants_share_tokens_by_weight_whatever_their_sizes(weight, claimed, capacity):
    engine = Engine(capacity)
    await engine.run(engine.send("large", 400, claimed, weight, used=100), engine.send("small", 1000))
    shares = Counter()
    for name, tokens in engine.served[capacity + 200 :][:600]:
        shares[name] += tokens
    assert shares["large"] / shares["small"] == pytest.approx(weight, rel=0.2)


async def test_one_tenants_queue_is_bounded_without_touching_anothers(monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAITING", 3)
    engine = Engine()
    results = await engine.run(engine.send("many", 6), engine.send("quiet", 1))
    assert [getattr(result, "code", "ok") for result in results] == [*["ok"] * 4, *["queue_full"] * 2, "ok"]


@pytest.mark.parametrize(("capacity", "alone"), [(1, 1), (2, 1), (8, 7), (256, 224)])
async def test_a_lone_tenant_gets_most_slots_and_never_the_last_of_several(capacity, alone):
    engine = Engine(capacity)
    calls = engine.send("a", 300)
    await asyncio.sleep(0)
    assert len(engine.served) == alone
    await engine.run(calls)


async def test_slots_are_left_for_a_newcomer_when_several_tenants_take_all_they_can():
    engine = Engine(capacity=256)
    calls = [engine.send(name, 300) for name in "abcdefghij"] + [engine.send("newcomer", 1)]
    await eventually(lambda: ("newcomer", 10) in engine.served)
    await engine.run(*calls)


async def test_those_that_leave_or_wait_too_long_hold_nothing(monkeypatch):
    monkeypatch.setattr(queue, "MAX_WAIT_SECONDS", 0.05)
    engine = Engine()
    running, leaving, patient = engine.send("a", 3)
    await asyncio.sleep(0)
    leaving.cancel()
    with pytest.raises(RequestError, match="waited"):
        await patient
    (granted_as_it_leaves,) = engine.send("a", 1)
    running.add_done_callback(lambda _: granted_as_it_leaves.cancel())
    await engine.run([running, granted_as_it_leaves])
    state = engine.queues.by_upstream["main"]
    assert (state.running, state.waiting, len(engine.served)) == (0, 0, 1)
