"""The gateway benchmark counts only what it has checked. Nothing here is timed."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import httpx
import pytest
from starlette.responses import Response

from benchmarks.gateways import agent_load, agents, canned, cases, contenders, cpu, engine, load, peers, report, streams
from benchmarks.gateways.contenders import Contender
from tests.support.gateway import CHAT, HIT, MISS, chat, eventually, key_of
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
async def test_streams_run_to_their_end_through_each_contender(start):
    port = free_port()
    with start((), f"http://127.0.0.1:{port}") as contender:
        # Each round has to run to its end, but a contender that is stalled throughout one has a rate of 0.
        assert await eventually(lambda: streams.events_per_second(contender, port, seconds=0.2, streams=5)) > 0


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


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_nginx_answers_the_load_refuses_a_marker_and_passes_on_the_rest():
    def ask(text):
        return httpx.post(running.url + CHAT, json=chat(text, model=canned.MODEL), trust_env=False)

    with engine.running_engine(canned.answers_by_route()) as running:
        assert ask(f"{'x' * 10**6} {canned.LOAD_TAG}").text == canned.chat_answer()
        assert "Simulated answer" in ask("A canary's prompt.").text
        marked = ask(f"[{'c' * 32}]\n{canned.LOAD_TAG}")
        assert (marked.status_code, marked.json()["error"]["message"]) == (422, engine.MARKED)
        running.answer(CHAT, canned.LAST_EVENTS)
        streamed = ask(canned.LOAD_TAG)
        assert (streamed.headers["content-type"], streamed.text) == ("text/event-stream", canned.LAST_EVENTS)


def test_a_verdict_other_than_isolated_stops_it(tmp_path):
    def checked(verdict, channel="prefix"):
        with (tmp_path / "audit").open("a") as log:
            check = {"event": "canary", "route": CHAT, "channel": channel, "verdict": verdict, "reason": "a reason"}
            print(json.dumps(check), file=log)

    checked("isolated")
    with contenders.proven(tmp_path / "audit"):
        checked("unverified", channel="grammar")
    with pytest.raises(SystemExit, match="was unverified"), contenders.proven(tmp_path / "audit"):
        checked("unverified")


async def test_a_case_counts_only_whole_answers_that_are_stored(gateway, upstream):
    meter = cpu.CpuMeter(Contender(gateway.url, os.getpid(), (key_of("a"),)))
    case = cases.CASES[f"{CHAT}:small:hit"]()
    upstream.pages[CHAT] = Response(case.reply, media_type="application/json")
    await asyncio.to_thread(meter.store, case, "1")
    assert await asyncio.to_thread(meter.microseconds, case, "1", seconds=0) > 0

    def fails(case, serial, expected):
        with pytest.raises(SystemExit, match=f"did not answer with '{expected}'"):
            meter.store(case, serial)

    await asyncio.to_thread(fails, case._replace(reply=canned.chat_answer("long " * 1000)), "2", MISS)
    upstream.pages[CHAT] = Response(canned.chat_answer("<|im_end|> " * 30), media_type="application/json")
    await asyncio.to_thread(fails, case, "3", HIT)


def test_an_install_is_reused_only_for_its_own_version(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "PEERS", tmp_path)
    found = []

    def install(folder):
        found.append(list(folder.iterdir()))

    for version in ("one", "one", "two"):
        peers.installed("release", version, install)
    assert found == [[], []]


def test_a_peer_imports_nothing_from_the_callers_path(tmp_path, monkeypatch):
    (tmp_path / "present_code.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [*peers.ISOLATED, sys.executable, "-c", "import present_code"]
    assert b"ModuleNotFoundError" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr


def test_a_missed_target_fails_the_run_and_one_that_was_not_measured_does_not(capsys):
    assert report.judge({"hits": {"kvfence": [200, 10, 400], "release": [100, 100, 200]}})
    assert report.judge({"hits": {"kvfence": [1]}})
    assert not report.judge({"hits": {"kvfence": [199], "release": [100]}})
    assert "MISSED" in capsys.readouterr().out
