"""Runs the example of docs/grpc.md, as it is printed there."""

import asyncio
import os
import re
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.gateway import base_policy, write_policy

PAGE = Path(__file__).parents[2] / "docs/grpc.md"


def block(language, start=""):
    (found,) = re.findall(rf"^```{language}\n({start}.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    return found


@asynccontextmanager
async def running_example(folder, engine_url):
    """Yields its address. The tenants are `a` and `b`, and the audit log is `audit` in the folder."""
    (folder / "generate.proto").write_text(block("proto"))
    (folder / "service.py").write_text(block("python"))
    policy = {"tenants": base_policy("")["tenants"], "cache_policy": {"default": {"ttl_seconds": 10**8}}}
    write_policy(folder / "policy.yaml", policy)
    settings = {"KVFENCE_POLICY": "policy.yaml", "KVFENCE_AUDIT_LOG": "audit"}
    env = {**os.environ, **settings, "ENGINE_URL": engine_url, "ADDRESS": "127.0.0.1:0"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "service.py", cwd=folder, env=env, stdout=asyncio.subprocess.PIPE
    )
    try:
        line = await asyncio.wait_for(process.stdout.readline(), 60)
        assert line.startswith(b"Listening"), line
        yield f"127.0.0.1:{int(line.split()[-1])}"
        process.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(process.wait(), 30) == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
