import asyncio
import random
from contextlib import ExitStack

import pytest

from kvfence.errors import RequestError
from kvfence.resources import memory
from kvfence.resources.memory import MemoryBudget

MIB = 2**20


async def fill(budget, stack, tenant, size):
    """Returns how many requests of this size the tenant was given room for."""
    for count in range(10_000):
        try:
            await stack.enter_context(budget.lease(tenant)).hold("body", size, seconds=0)
        except RequestError:
            return count


async def test_a_tenant_holds_a_quarter_beside_its_largest_request_and_all_comes_back():
    budget = MemoryBudget(100 * MIB)
    with ExitStack() as stack:
        assert await fill(budget, stack, "a", 4 * MIB) == 7
        assert await fill(budget, stack, "b", 40 * MIB) == 1
    assert budget.held == 0


async def test_tenants_that_take_all_they_can_leave_room_for_a_small_request():
    budget = MemoryBudget(768 * MIB)
    with ExitStack() as stack:
        for tenant in "abcdefgh":
            for size in (190 * MIB, 10 * MIB, MIB // 4):
                await fill(budget, stack, tenant, size)
        assert budget.held < budget.total
        assert await fill(budget, stack, "newcomer", 0) > 0


async def test_a_request_waits_for_room_and_only_so_many_do(monkeypatch):
    monkeypatch.setattr(memory, "MAX_WAITING", 1)
    budget = MemoryBudget(100 * MIB)
    with budget.lease("a") as first:
        await first.hold("body", 40 * MIB)
        waiting = asyncio.create_task(budget.lease("a").hold("body", 40 * MIB))
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="share of the gateway's memory"):
            await budget.lease("a").hold("body", 40 * MIB)
        assert not waiting.done()
    await waiting


async def test_replies_that_grow_together_do_not_all_wait_for_each_other():
    budget = MemoryBudget(768 * MIB)

    async def grow(tenant):
        with budget.lease(tenant) as reservation:
            for size in range(270):
                await reservation.hold("reply", size * MIB, seconds=600)
                await asyncio.sleep(0)

    ends = await asyncio.gather(*map(grow, "abcde"), return_exceptions=True)
    assert ends.count(None) >= 2
    assert {end.status for end in ends if end} == {429}


async def test_what_could_never_fit_is_refused_at_once_with_the_remedy():
    with pytest.raises(RequestError, match="KVFENCE_MAX_MEMORY") as refusal:
        await MemoryBudget(100 * MIB).lease("a").hold("body", 70 * MIB, seconds=600)
    assert refusal.value.status == 413


async def test_the_budget_is_never_overdrawn_and_cancelled_requests_hold_nothing():
    budget, chance, highest = MemoryBudget(100 * MIB), random.Random(1), []

    async def request():
        with budget.lease(chance.choice("abc")) as reservation:
            for use in ("body", "reply"):
                await reservation.hold(use, chance.randrange(20 * MIB), seconds=0.05)
                highest.append(budget.held)
                await asyncio.sleep(0.001)
                reservation.shrink(use, chance.randrange(MIB))

    requests = [asyncio.create_task(request()) for _ in range(300)]
    for one in chance.sample(requests, 100):
        await asyncio.sleep(0)
        one.cancel()
    ends = await asyncio.gather(*requests, return_exceptions=True)
    assert {type(end) for end in ends} <= {type(None), RequestError, asyncio.CancelledError}
    assert budget.total / 2 < max(highest) <= budget.total
    assert budget.held == 0
