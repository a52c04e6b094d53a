import asyncio
import re
import signal
import socket
import subprocess

import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.demo.gateway import demo_gateway
from kvfence.cli.demo.tour import without_noise
from kvfence.cli.probe import prefix
from kvfence.cli.probe.results import Check, ProbeReport, ProbeVerdict
from kvfence.cli.probe.trial import timings_of
from kvfence.errors import ConfigError
from kvfence.server.listener import listening
from kvfence.settings import Address
from tests.cli.demo.visitor import KVFENCE, MISS_HIT_MISS, cache_statuses, running_demo

ANY_PORT = Address("127.0.0.1", 0)


async def refusal(upstream, engine="vllm"):
    with pytest.raises(ConfigError) as raised:
        async with demo_gateway(upstream, engine, 0):
            pass
    return str(raised.value)


def test_the_printed_commands_work_whatever_the_variables_say(tmp_path):
    variables = {
        "KVFENCE_REDIS_URL": f"unix://{tmp_path}/no-redis",
        "KVFENCE_AUDIT_LOG": str(tmp_path / "audit.log"),
        "KVFENCE_SECRET": "short",
        "KVFENCE_MAX_BODY_BYTES": "1",
    }
    with running_demo(COLUMNS="60", TMPDIR=str(tmp_path), **variables) as demo:
        assert "The engine is simulated" in demo.tour
        assert re.search(r"prefix_tokens\W+leak\W+isolated", demo.tour)
        assert re.search(r"exact_response\W+no cache seen\W+isolated", demo.tour)
        assert "inconclusive" not in demo.tour
        assert cache_statuses(demo.paste()) == MISS_HIT_MISS
        status, log = demo.interrupt()
    assert status == 0
    assert "Traceback" not in log
    assert not list(tmp_path.iterdir())


async def test_an_upstreams_model_name_reaches_the_request_as_text():
    engine = SimulatedEngine()
    engine.model = "it's a $HOME `model`"

    def visit(url):
        with running_demo("--no-probe", "--upstream", url + "/v1/") as demo:
            return demo.tour, demo.paste()

    async with listening(engine, ANY_PORT) as url:
        tour, replies = await asyncio.to_thread(visit, url)
    assert "simulated" not in tour
    assert "Probing" not in tour
    assert cache_statuses(replies) == MISS_HIT_MISS
    assert replies.count(engine.model) == 3


async def test_ctrl_c_ends_the_opening_probe():
    async with listening(SimulatedEngine(seconds_per_token=1), ANY_PORT, grace_seconds=0) as url:
        command = [*KVFENCE, "demo", "--port", "0", "--upstream", url]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        await process.stdout.readuntil(b"Each probe sends")
        process.send_signal(signal.SIGINT)
        rest, _ = await process.communicate()
    assert process.returncode == 0
    assert b"Traceback" not in rest


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*KVFENCE, "demo", "--port", port], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert port in result.stderr
    assert "--port 0" in result.stderr
    assert "Traceback" not in result.stderr


async def test_a_bad_flag_is_named():
    assert (await refusal("not a url")).startswith("--upstream must be a URL")
    assert (await refusal("")).startswith("--upstream must be a URL")
    assert (await refusal(None, engine="steam")).startswith("--engine must be one of")


async def test_an_upstream_that_is_down_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert (await refusal(url)).startswith(f"Cannot reach {url}")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (JSONResponse({}, 401), "wants a key"),
        (JSONResponse({"data": []}), "lists no model"),
        (PlainTextResponse("Not found", 404), "lists no model (HTTP 404)"),
    ],
)
async def test_an_upstream_with_no_model_to_offer_is_explained(reply, cause):
    async with listening(reply, ANY_PORT) as url:
        assert cause in await refusal(url)


@pytest.mark.parametrize(
    ("counted", "timed", "shown"),
    [
        ("isolated", "inconclusive", "isolated"),
        ("isolated", "leak", "leak"),
        ("no cache seen", "inconclusive", "inconclusive"),
    ],
)
def test_a_noisy_clock_gives_way_only_to_token_counts_that_decide(counted, timed, shown):
    def report(*verdicts):
        checks = [Check(name, ProbeVerdict(one), "") for name, one in zip(prefix.NAMES, verdicts, strict=True)]
        return ProbeReport("", "", "", 0, 0, checks, *[timings_of([])] * 3)

    reports = without_noise({"bare": report("leak", "inconclusive"), "fenced": report(counted, timed)})
    assert [one.verdict for one in reports.values()] == ["leak", shown]
