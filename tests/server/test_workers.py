import asyncio
import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from kvfence.server.listener import bind, listening
from tests.support.gateway import ANY_PORT, CHAT, base_policy, chat, eventually, key_of
from tests.support.process import gateway_process
from tests.support.upstream import DONE, PausedReply, chunk


@pytest.fixture
async def client():
    async with httpx.AsyncClient(headers={"api-key": key_of("a"), "connection": "close"}, timeout=60) as client:
        yield client


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(("workers", "finishes"), [(1, True), (1, False), (2, True)])
async def test_sigterm_fails_readiness_lets_streams_finish_and_flushes_the_log(
    upstream, client, redis_url, workers, finishes
):
    upstream.will(held := PausedReply(chunk({"content": "Hel"}), chunk(finish_reason="stop") + DONE))
    settings = {
        "workers": workers,
        "redis_url": redis_url,
        "secret": os.urandom(32).hex(),
        "grace_seconds": 60 * finishes,
    }
    with gateway_process(base_policy(upstream.url), **settings) as served:
        await eventually(lambda: len(served.events("listening")) == workers)
        streaming = asyncio.create_task(client.post(served.url + CHAT, json=chat(stream=True)))
        await eventually(lambda: held.reached.is_set() or streaming.done())
        assert held.reached.is_set(), (streaming.result().text, served.log)
        served.process.terminate()
        if finishes:
            await eventually(lambda: len(served.events("draining")) == workers)
            # An idle worker could accept a connection and then leave.
            await eventually(lambda: sum(is_running(event["pid"]) for event in served.events("listening")) == 1)
            assert [(await client.get(served.url + path)).status_code for path in ("/readyz", "/healthz")] == [503, 200]
            held.release.set()
        assert (await streaming).text.endswith("[DONE]\n\n" if finishes else '"shutting_down"}}\n\n')
        assert await asyncio.to_thread(served.process.wait) == 0
        assert [record["status"] for record in served.events("request", "audit")] == [200 if finishes else 503]


async def test_workers_share_a_cache_and_metrics_reload_together_and_are_replaced(upstream, client, redis_url):
    settings = {"workers": 2, "redis_url": redis_url, "secret": os.urandom(32).hex(), "admin_listen": "127.0.0.1:0"}
    with gateway_process(base_policy(upstream.url), **settings) as served:
        await eventually(lambda: len(served.events("listening")) == 2)
        first, second = served.events("listening")
        for asleep in (first, second):
            os.kill(asleep["pid"], signal.SIGSTOP)
            await client.post(served.url + CHAT, json=chat())
            await eventually(lambda asleep=asleep: len(served.events("request", "audit")) == 1 + (asleep is second))
            os.kill(asleep["pid"], signal.SIGCONT)
        assert [record["cache"] for record in served.events("request", "audit")] == ["miss", "hit"]
        served.process.send_signal(signal.SIGHUP)
        await eventually(lambda: len(served.events("policy_reload", "audit")) == 2)
        os.kill(first["pid"], signal.SIGKILL)
        await eventually(lambda: len(served.events("listening")) == 3)
        metrics = (await client.get(first["admin_url"] + "/metrics")).text
        assert f'kvfence_requests_total{{route="{CHAT}",status="200",tenant="a"}} 2.0' in metrics


def test_workers_that_cannot_start_say_why_and_end(redis_url, tmp_path):
    variables = {"KVFENCE_REDIS_URL": redis_url, "KVFENCE_SECRET": "s" * 32, "KVFENCE_LISTEN": "127.0.0.1:0"}
    command = [sys.executable, "-m", "kvfence", "serve", "--workers", "2", "--policy", tmp_path / "absent"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, "absent" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


async def test_a_starting_worker_never_makes_the_shared_socket_block(upstream):
    with bind(ANY_PORT) as serving:
        serving.setblocking(False)
        inherited = socket.socket(fileno=os.dup(serving.fileno()))
        async with listening(upstream, inherited):
            assert not os.get_blocking(serving.fileno())
