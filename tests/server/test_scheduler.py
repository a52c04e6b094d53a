import asyncio

from kvfence.server import scheduler
from kvfence.server.scheduler import TIME_SLICE_SECONDS, ReadScheduler


async def test_a_group_gets_one_slice_a_pass_and_does_not_hold_up_another(monkeypatch):
    taken = []
    monkeypatch.setattr(scheduler, "perf_counter", lambda: len(taken) * TIME_SLICE_SECONDS * 0.6)
    turns = ReadScheduler()
    for number in range(5):
        turns.run("flood", lambda _, number=number: taken.append(number))
    turns.run("other", lambda _: taken.append("other"))
    assert taken == [0, 1, "other"]
    await asyncio.sleep(0)
    assert taken[3:] == [2, 3]
    await asyncio.sleep(0)
    assert (taken[5:], turns.has_time("flood")) == ([4], True)
