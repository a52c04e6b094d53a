"""A gateway's process, with few open files or with logs that nobody reads."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx

from kvfence.telemetry.logs import MAX_LOG_BACKLOG_BYTES
from tests.support.gateway import CHAT, base_policy, chat, eventually, key_of, write_policy
from tests.support.process import gateway_process
from tests.support.redis import free_port


def under(limits):
    return ["sh", "-c", f'{limits} && exec "$@"', "sh"]


async def test_idle_connections_past_the_limit_on_files_shut_out_nobody_and_the_policy_reloads(upstream):
    with gateway_process(base_policy(upstream.url), under("ulimit -n 256")) as served, ExitStack() as stack:
        address = ("127.0.0.1", urlsplit(served.url).port)
        served.process.send_signal(signal.SIGSTOP)  # They then all arrive at once.
        *_, newest = [stack.enter_context(socket.create_connection(address)) for _ in range(400)]
        newest.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        served.process.send_signal(signal.SIGCONT)
        assert newest.recv(1024).startswith(b"HTTP/1.1 200")
        async with httpx.AsyncClient(base_url=served.url, timeout=60) as client:
            assert (await client.post(CHAT, json=chat(), headers={"api-key": key_of("a")})).status_code == 200
            write_policy(served.folder / "policy.yaml", base_policy(upstream.url, ["c"]))
            await eventually(lambda: served.events("policy_reload", "audit"))
            assert (await client.post(CHAT, json=chat(), headers={"api-key": key_of("c")})).status_code == 200


async def test_the_soft_limit_on_files_is_raised(upstream):
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63, 2048)
    limits = under(f"ulimit -Sn 64 && ulimit -Hn {hard}")
    with gateway_process(base_policy(upstream.url), limits) as served, ExitStack() as stack:
        address = ("127.0.0.1", urlsplit(served.url).port)
        for client in [stack.enter_context(socket.create_connection(address)) for _ in range(200)]:
            client.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            assert client.recv(1024).startswith(b"HTTP/1.1 200")


def fill(pipe):
    """Leaves it blocking, as it was, so the next write to it waits."""
    os.set_blocking(pipe, False)
    try:
        while True:
            os.write(pipe, b"\n")
    except BlockingIOError:
        os.set_blocking(pipe, True)


async def test_a_full_pipe_for_both_logs_holds_up_neither_requests_nor_shutdown(upstream, tmp_path):
    write_policy(tmp_path / "policy.yaml", base_policy(upstream.url))
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        for descriptor in (pipe := os.pipe()):
            stack.callback(os.close, descriptor)
        fill(pipe[1])
        command = [sys.executable, "-m", "kvfence", "serve", "--policy", tmp_path / "policy.yaml", "--listen", address]
        process = subprocess.Popen(command, stdout=pipe[1], stderr=pipe[1])  # noqa: ASYNC220
        stack.callback(process.wait)
        stack.callback(process.kill)
        transport = httpx.AsyncHTTPTransport(retries=8)
        async with httpx.AsyncClient(base_url=f"http://{address}", transport=transport, timeout=60) as client:
            assert (await client.post(CHAT, json=chat(), headers={"api-key": key_of("a")})).status_code == 200
            assert (await client.get("/healthz")).status_code == 200
        process.terminate()
        await eventually(lambda: process.poll() is not None)
        assert process.returncode == 0


LOGS_TOO_MUCH = """
import sys
from kvfence.telemetry.logs import open_log, queued_stderr
with queued_stderr():
    log = open_log()
    for _ in range(4096):
        log.info("line", text="x" * 1024)
    print("logged", flush=True)
    sys.stdin.read()
"""


def test_lines_past_the_logs_backlog_are_dropped_and_counted():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOGS_TOO_MUCH], **pipes) as process:
        assert process.stdout.readline() == b"logged\n"
        written = lost = 0
        while written + lost < 4096:
            event = json.loads(process.stderr.readline())
            written, lost = written + (event["event"] == "line"), event.get("lost_so_far", lost)
    assert (written + lost, written <= MAX_LOG_BACKLOG_BYTES // 1024 + 64) == (4096, True)
