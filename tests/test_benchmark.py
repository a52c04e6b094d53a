"""The gateway benchmark counts only what it has checked. Nothing here is timed."""

import asyncio
import json
from dataclasses import replace
from functools import partial

import pytest
from starlette.responses import Response

from benchmarks.gateways import agent_load, agents, canned, contenders, load, report, streams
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


@pytest.mark.parametrize("start", [partial(contenders.kvfence, canary=False), contenders.bare_relay])
async def test_streams_run_to_their_end_through_each_contender(start, monkeypatch):
    monkeypatch.setattr(streams, "STREAMS", 5)
    port = free_port()
    with start((), f"http://127.0.0.1:{port}") as contender:
        assert await streams.events_per_second(contender, port, seconds=1) > 0


@pytest.mark.parametrize("api", agents.APIS.values(), ids=agents.APIS)
async def test_an_agents_conversation_grows_and_goes_through_whole(api, gateway, upstream):
    bodies = agents.requests_of(api, 60_000)
    assert len(bodies[0]) < len(bodies[-2]) < 60_500 < len(bodies[-1]) + 1000
    contender = Contender(gateway.url, keys=(key_of("a"),))
    upstream.pages[api.route] = Response(canned.streams_by_route()[api.route], media_type="text/event-stream")
    assert min(await agent_load.requests_per_second(contender, api.route, bodies, seconds=1e-9, agents=1)) > 0
    sent = [request.body for request in upstream.received]
    lengths = [len(json.loads(body)[api.turns]) for body in bodies]
    assert [len(body[api.turns]) for body in sent] == [lengths[-1], *lengths]
    assert len(sent[0]["tools"]) == agents.TOOLS
    cut = canned.streams_by_route()[api.route].partition(canned.TOKEN)
    upstream.pages[api.route] = Response(cut[0] + cut[1] + cut[2].partition("\n\n")[0], media_type="text/event-stream")
    with pytest.raises(RuntimeError, match="did not answer an agent: 200"):
        await agent_load.requests_per_second(contender, api.route, bodies, 1, 1)


def test_the_gateways_own_steps_run_outside_a_server():
    assert len(step_times(3, prompt_bytes=4000)) == 3


def test_a_missed_target_fails_the_run(capsys):
    assert report.judge({"hits": {"kvfence": [3500, 10, 7000], "LiteLLM": [100, 100, 200]}})
    assert not report.judge({"hits": {"kvfence": [3400], "LiteLLM": [100]}})
    assert "MISSED" in capsys.readouterr().out
