import asyncio
import itertools
import threading
from functools import partial

import pytest

from kvfence.resources import cpu
from kvfence.resources.cpu import INLINE_BYTES, TURN_SECONDS, CpuShare


@pytest.fixture
def _each_job_takes_over_two_turns(monkeypatch):
    ticks = itertools.count(step=2.5 * TURN_SECONDS)
    monkeypatch.setattr(cpu, "perf_counter", ticks.__next__)


@pytest.mark.usefixtures("_each_job_takes_over_two_turns")
async def test_another_tenants_job_goes_between_a_tenants_many():
    busy, order = CpuShare(), []
    jobs = [busy.run(1, lambda: order.append("busy")) for _ in range(50)]
    await asyncio.gather(*jobs, CpuShare().run(1, lambda: order.append("quiet")))
    assert (order.index("quiet"), len(order)) == (1, 51)


async def test_only_large_jobs_leave_the_loop():
    threads = [await CpuShare().run(size, threading.get_ident) for size in (INLINE_BYTES + 1, INLINE_BYTES)]
    assert [thread == threading.get_ident() for thread in threads] == [False, True]


@pytest.mark.usefixtures("_each_job_takes_over_two_turns")
async def test_jobs_keep_their_order_and_a_cancelled_one_holds_up_none():
    busy, order = CpuShare(), []
    jobs = [asyncio.create_task(busy.run(1, partial(order.append, number))) for number in range(6)]
    await asyncio.sleep(0)
    assert order == [0]
    jobs[2].cancel()
    await asyncio.wait(jobs)
    assert order == [0, 1, 3, 4, 5]
