"""The gateway benchmark counts only what it has checked. Nothing here is timed."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks.gateways import contenders, load, report, streams
from benchmarks.gateways.contenders import Contender
from benchmarks.gateways.steps import step_times
from tests.support.gateway import MISS, key_of
from tests.support.redis import free_port


async def test_a_reply_of_the_wrong_kind_stops_it(gateway):
    def fails(contender):
        with pytest.raises(SystemExit, match="did not answer a miss"):
            load.times_of(contender, 1)

    right = Contender(gateway.url, keys=(key_of("a"),), on_miss=MISS)
    assert len(await asyncio.to_thread(load.times_of, right, 2, stream=True)) == 2
    for wrong in (replace(right, keys=("unknown",)), replace(right, on_miss="kvfence; hit")):
        await asyncio.to_thread(fails, wrong)


@pytest.mark.parametrize("start", [contenders.kvfence, contenders.bare_relay])
async def test_streams_run_to_their_end_through_each_contender(start, monkeypatch):
    monkeypatch.setattr(streams, "STREAMS", 5)
    port = free_port()
    with start((), f"http://127.0.0.1:{port}") as contender:
        assert await streams.events_per_second(contender, port, seconds=1) > 0


def test_the_gateways_own_steps_run_outside_a_server():
    assert len(step_times(3, prompt_bytes=4000)) == 3


def test_a_missed_target_fails_the_run(capsys):
    assert report.judge({"hits": {"kvfence": [4000, 10, 8000], "LiteLLM": [100, 100, 200]}})
    assert not report.judge({"hits": {"kvfence": [3900], "LiteLLM": [100]}})
    assert "MISSED" in capsys.readouterr().out
