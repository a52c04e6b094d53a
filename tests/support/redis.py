"""A real Redis, on a free loopback port, that keeps nothing."""

import re
import shutil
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
def redis_server(*extra_args: str, port: int | None = None, config: str = "") -> Iterator[RedisServer]:
    """Give `port` only to bring back a server that the test has stopped, or when an argument repeats it."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "redis.log")
        Path(folder, "redis.conf").write_text(config if "--sentinel" in extra_args else f'save ""\n{config}')
        command = [_program(), "redis.conf", "--bind", "127.0.0.1", "--port", str(port)]
        with log.open("wb") as output:
            process = subprocess.Popen([*command, *extra_args], cwd=folder, stdout=output, stderr=output)
        try:
            _wait_until_ready(process, log)
            yield RedisServer(port, process)
        finally:
            process.kill()
            process.wait()


def kill(server: RedisServer) -> None:
    server.process.kill()
    server.process.wait()


def documented_user(*more_rights: str) -> str:
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    rule = next(line for line in manual.splitlines() if line.startswith("ACL SETUSER"))
    return " ".join([rule.replace("ACL SETUSER", "user"), *more_rights]) + "\n"


def _program() -> str:
    return shutil.which("redis-server") or shutil.which("valkey-server") or "redis-server"


def free_port() -> int:
    """It is left in TIME_WAIT, so for a minute the kernel gives it to nobody else, though a server may ask for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def _wait_until_ready(process: subprocess.Popen, log: Path) -> None:
    """Reads the server's own word for it, since another process may have taken the port."""
    deadline = time.monotonic() + START_SECONDS
    while not re.search("ready to accept connections|sentinel id is", log.read_text().lower()):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
        time.sleep(0.01)
