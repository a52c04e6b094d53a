"""One run of one agent, from inside a network namespace. It leaves the project and its records in a folder."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from kvfence.server.listener import listening
from tests.agents.roster import AGENTS
from tests.agents.sample import EDITED, TEXT
from tests.agents.upstream import CopyingUpstream
from tests.support.gateway import ANY_PORT, base_policy, key_of
from tests.support.process import gateway_process

AGENT_SECONDS = 120


def bring_up_loopback():
    """Refuses to go on where an agent could reach anything else."""
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"Agents run only in a network namespace that has nothing but loopback. This one has {names}.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def write_files(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run_agent(agent, url, folder):
    setup, home = agent.setup(url, key_of("a")), folder / "home"
    write_files(home, setup.home_files)
    write_files(folder / "project", {EDITED: TEXT})
    write_files(folder / "tmp", {})
    path = f"{os.environ['KVFENCE_TEST_AGENTS']}/bin{os.pathsep}{os.environ['PATH']}"
    variables = {"HOME": home, "TMPDIR": folder / "tmp", "PATH": path, "LANG": "C.UTF-8", **setup.variables}
    options = {"cwd": folder / "project", "env": variables, "stdin": subprocess.DEVNULL, "timeout": AGENT_SECONDS}
    return subprocess.run(setup.command, **options).returncode


def run_through_gateway(agent, upstream_url, folder):
    policy = base_policy(upstream_url, tenants=["a"]) | {"upstreams": {"main": {"url": upstream_url}}}
    with gateway_process(policy, audit_log=folder / "audit.jsonl") as gateway:
        try:
            return run_agent(agent, gateway.url, folder)
        finally:
            (folder / "gateway.log").write_text(gateway.log)


def run_against_capture(agent, folder):
    """Leaves prefixes/agent.json, and what the command printed in capture.log."""
    command = [sys.executable, "-m", "kvfence", "prefix", "capture", "agent", "--policy", folder]
    with subprocess.Popen([*command, "--wait", str(AGENT_SECONDS)], stderr=subprocess.PIPE, text=True) as capture:
        status = run_agent(agent, re.search(r"http://\S+", capture.stderr.readline())[0], folder)
        (folder / "capture.log").write_text(capture.stderr.read())
    return status or capture.returncode


async def serve_and_run(upstream, run, agent, folder):
    async with listening(upstream, ANY_PORT, grace_seconds=1) as url:
        return await asyncio.to_thread(run, agent, url, folder)


def main(name, way, folder):
    bring_up_loopback()
    agent, folder = AGENTS[name], Path(folder)
    if way == "capture":
        return run_against_capture(agent, folder)
    upstream = CopyingUpstream(agent, folder / "project")
    run = {"direct": run_agent, "gateway": run_through_gateway}[way]
    try:
        return asyncio.run(serve_and_run(upstream, run, agent, folder))
    finally:
        (folder / "received.json").write_text(json.dumps(upstream.received, indent=1))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
