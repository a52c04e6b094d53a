import asyncio
import threading
from functools import partial

from kvfence.resources import cpu
from kvfence.resources.cpu import INLINE_BYTES, INLINE_JOBS_PER_PASS, Offloader


async def test_another_tenants_job_goes_between_a_tenants_many(monkeypatch):
    monkeypatch.setattr(cpu, "SLOW_JOB_SECONDS", 60)
    busy, order = Offloader(), []
    jobs = [busy.run(1, lambda: order.append("busy")) for _ in range(200)]
    await asyncio.gather(*jobs, Offloader().run(1, lambda: order.append("quiet")))
    assert order.index("quiet") == INLINE_JOBS_PER_PASS


async def test_large_jobs_leave_the_loop_and_so_do_small_ones_after_two_slow_ones(monkeypatch):
    monkeypatch.setattr(cpu, "SLOW_JOB_SECONDS", -1)
    monkeypatch.setattr(cpu, "OFFLOAD_SECONDS", 60)
    offloader = Offloader()
    threads = [await offloader.run(size, threading.get_ident) for size in (INLINE_BYTES + 1, 1, 1, 1)]
    assert [thread == threading.get_ident() for thread in threads] == [False, True, True, False]


async def test_a_larger_job_takes_more_of_the_turn_and_a_cancelled_one_holds_up_none(monkeypatch):
    monkeypatch.setattr(cpu, "SLOW_JOB_SECONDS", 60)
    busy, order = Offloader(), []
    jobs = [asyncio.create_task(busy.run(INLINE_BYTES, partial(order.append, number))) for number in range(9)]
    await asyncio.sleep(0)
    assert order == [0, 1]
    jobs[2].cancel()
    await asyncio.wait(jobs)
    assert order == [0, 1, 3, 4, 5, 6, 7, 8]
