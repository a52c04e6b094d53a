"""Two workers on a disk that is really full. No test here needs root."""

import asyncio
import json
import os
import resource
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from kvfence.cli.main import build_app
from tests.support.gateway import CHAT, base_policy, chat, eventually, key_of
from tests.support.process import gateway_process

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
REQUESTS = 10


class SmallDisk:
    """Two tmpfs in the gateway's own user namespace. The audit log's starts with no room for a file.

    The temporary folder has one page, without which Python would choose another folder.
    """

    def __init__(self, folder):
        self._folder = folder
        (scratch := folder.with_name(folder.name + "-tmp")).mkdir()
        script = (
            'mount -t tmpfs -o size=2m,nr_inodes=2 none "$0" && : > "$0/filler" && '
            f'mount -t tmpfs -o size=4k none "{scratch}" && TMPDIR="{scratch}" exec "$@"'
        )
        self.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
        with suppress(OSError):
            if subprocess.run([*self.prefix, "true"], capture_output=True).returncode == 0:
                return
        pytest.skip("needs user namespaces")

    def attach(self, served):
        self._seen = Path(f"/proc/{served.process.pid}/root{self._folder}")
        (self._seen / "filler").unlink()
        self._hold = os.open(self._seen, os.O_RDONLY)
        self.audit = Path(f"/proc/self/fd/{self._hold}/audit")
        enter = ["nsenter", f"--target={served.process.pid}", "--user", "--mount", "--preserve-credentials"]
        subprocess.run([*enter, "mount", "-t", "tmpfs", "-o", "remount,nr_inodes=99", "none", self._folder], check=True)

    def fill(self):
        with suppress(OSError):
            (self._seen / "filler").write_bytes(bytes(2**22))

    def free(self):
        (self._seen / "filler").unlink()

    def close(self):
        os.close(self._hold)


class FileSizeLimit:
    """Like a quota, it lets a write through in part, with no warning."""

    prefix = ()

    def __init__(self, folder):
        self.audit = folder / "audit"
        # The limit is on every file, so this keeps it above the size of the gateway's own log.
        self.audit.write_text("\n" * 2**16)

    def attach(self, served):
        self._workers = [event["pid"] for event in served.events("listening")]

    def fill(self):
        self._limit(self.audit.stat().st_size + 100)

    def free(self):
        self._limit(resource.RLIM_INFINITY)

    def close(self):
        pass

    def _limit(self, size):
        for pid in self._workers:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


async def ask_each_worker(served, client):
    for asleep in served.events("listening"):
        os.kill(asleep["pid"], signal.SIGSTOP)
        try:
            await eventually(lambda asleep=asleep: ") T " in Path(f"/proc/{asleep['pid']}/stat").read_text())
            for _ in range(REQUESTS // 2):
                assert (await client.get(served.url + "/v1/cache")).status_code == 200
        finally:
            os.kill(asleep["pid"], signal.SIGCONT)


async def are_all_counted(served, client):
    """A worker counts a request after its reply, and another may answer the scrape sooner."""
    metrics = (await client.get(served.events("listening")[0]["admin_url"] + "/metrics")).text
    return f'kvfence_requests_total{{route="/v1/cache",status="200",tenant="a"}} {REQUESTS}.0' in metrics


@pytest.mark.parametrize("kind", [SmallDisk, FileSizeLimit])
async def test_workers_serve_on_and_every_record_is_whole_or_counted(kind, tmp_path, upstream, redis_url):
    disk = kind(tmp_path)
    settings = {"workers": 2, "redis_url": redis_url, "secret": os.urandom(32).hex(), "admin_listen": "127.0.0.1:0"}
    with gateway_process(base_policy(upstream.url), disk.prefix, audit_log=tmp_path / "audit", **settings) as served:
        await eventually(lambda: len(served.events("listening")) == 2)
        disk.attach(served)
        await eventually(lambda: disk.audit.exists() and disk.audit.read_text().count('"seq":0,"prev"') == 2)
        async with httpx.AsyncClient(headers={"api-key": key_of("a"), "connection": "close"}, timeout=60) as client:
            failures = len(served.events("audit_write_failed"))
            disk.fill()
            await ask_each_worker(served, client)
            await eventually(lambda: len(served.events("audit_write_failed")) == failures + 2)
            await eventually(lambda: are_all_counted(served, client))
            disk.free()
            await eventually(lambda: disk.audit.read_text().count('"event":"request"') == REQUESTS)
            verify = ["audit", "verify", str(disk.audit), "--key", *served.events("audit_keys")[0]["keys"]]
            assert CliRunner().invoke(build_app(), verify).output.startswith("Intact")
            disk.fill()
            await ask_each_worker(served, client)
        served.process.terminate()
        assert await asyncio.to_thread(served.process.wait) == 0
        events = [json.loads(line)["event"] for line in disk.audit.read_text().split("\n") if line]
        lost = sum(event["lost_so_far"] for event in served.events("audit_records_lost"))
        assert (events.count("request"), lost, served.events("worker_died")) == (REQUESTS, REQUESTS, [])
        disk.close()


async def test_a_default_install_restarts_on_a_full_disk_and_saves_once_there_is_room(tmp_path, upstream):
    policy, key = base_policy(upstream.url), {"api-key": key_of("a")}
    with gateway_process(policy, state_dir=tmp_path):
        pass
    # SQLite's shared file takes 32 KiB. Python would save its bytecode cut short.
    prefix = ["env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", "--fsize=4000:unlimited"]
    with gateway_process(policy, prefix, state_dir=tmp_path) as served:
        async with httpx.AsyncClient(base_url=served.url, headers=key, timeout=60) as client:
            assert (await client.post(CHAT, json=chat())).status_code == 200
            await eventually(lambda: served.events("usage_flush_failed"))
            resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            await eventually(lambda: served.events("usage_flush_recovered"))
            assert (await client.get("/v1/usage")).json()["data"][0]["requests"] == 1
