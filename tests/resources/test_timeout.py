import asyncio

import pytest

from kvfence.resources.timeout import ReusableTimeout, wait_at_most

LONG, SHORT = 100, 0.01


async def test_a_shorter_limit_overtakes_a_longer_one():
    timeout = ReusableTimeout()
    with timeout.within(LONG):
        await asyncio.sleep(0)
    with pytest.raises(TimeoutError), timeout.within(SHORT):
        await asyncio.Future()
    assert asyncio.current_task().cancelling() == 0


async def test_a_limit_ends_with_its_block():
    timeout = ReusableTimeout()
    with timeout.within(SHORT):
        pass
    await asyncio.sleep(3 * SHORT)
    with timeout.within(SHORT):
        pass
    with timeout.within(LONG):
        assert await asyncio.sleep(3 * SHORT, "waited") == "waited"
    timeout.close()


async def test_a_limit_still_holds_when_the_timer_was_set_for_an_earlier_one():
    timeout = ReusableTimeout()
    with timeout.within(SHORT):
        pass
    with pytest.raises(TimeoutError), timeout.within(3 * SHORT):
        await asyncio.Future()


async def test_another_cancellation_is_not_taken_for_a_timeout():
    async def wait():
        with ReusableTimeout().within(0):
            asyncio.current_task().cancel()
            await asyncio.Future()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(wait())


async def test_a_wait_that_is_woken_and_cancelled_at_once_is_cancelled():
    """A loop that missed its cancellation would hold up a shutdown for ever."""
    event = asyncio.Event()
    waiting = asyncio.create_task(wait_at_most(60, event))
    await asyncio.sleep(0.01)
    event.set()
    waiting.cancel()
    await asyncio.wait([waiting])
    assert waiting.cancelled()


async def test_a_wait_starts_no_task_and_ends_quietly():
    before = asyncio.all_tasks()
    waiting = asyncio.create_task(wait_at_most(0.05, asyncio.Event()))
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == before | {waiting}
    assert await waiting is None
