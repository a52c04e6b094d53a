"""A real Redis, on a free loopback port, that keeps nothing."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

START_SECONDS = 20


@dataclass(frozen=True)
class RedisServer:
    port: int
    process: subprocess.Popen

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"


@contextmanager
def redis_server(*extra_args: str, port: int | None = None) -> Iterator[RedisServer]:
    """Give `port` only to bring back a server that the test has stopped."""
    port = port or _free_port()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "redis.log")
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]
        with log.open("wb") as output:
            process = subprocess.Popen([*command, *extra_args], cwd=folder, stdout=output, stderr=output)
        try:
            _wait_until_ready(process, log)
            yield RedisServer(port, process)
        finally:
            process.kill()
            process.wait()


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _wait_until_ready(process: subprocess.Popen, log: Path) -> None:
    """Reads the server's own word for it, since another process may have taken the port."""
    deadline = time.monotonic() + START_SECONDS
    while "ready to accept connections" not in log.read_text().lower():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
        time.sleep(0.01)
