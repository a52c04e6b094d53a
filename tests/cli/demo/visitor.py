"""Runs `kvfence demo` as a process, and pastes what it prints into a shell."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

KVFENCE = (sys.executable, "-m", "kvfence")
MISS_HIT_MISS = ["kvfence; fwd=miss", "kvfence; hit", "kvfence; fwd=miss"]


@dataclass(frozen=True)
class Demo:
    process: subprocess.Popen
    tour: str

    def paste(self) -> str:
        commands = "\n".join(line for line in self.tour.splitlines() if line.startswith(("export ", "curl ")))
        env = {"PATH": os.environ["PATH"]}
        return subprocess.run(["sh", "-ec", commands], env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def interrupt(self) -> tuple[int, str]:
        self.process.send_signal(signal.SIGINT)
        rest, _ = self.process.communicate(timeout=20)
        return self.process.returncode, rest


@contextmanager
def running_demo(*args, command=KVFENCE, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONUNBUFFERED")}
    with subprocess.Popen(
        [*command, "demo", "--port", "0", *args],
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield Demo(process, _read_tour(process))
        finally:
            process.kill()


def cache_statuses(replies: str) -> list[str]:
    return re.findall(r"(?im)^cache-status: (.*)$", replies)


def _read_tour(process):
    tour = ""
    for line in process.stdout:
        tour += line
        if "Ctrl-C" in line:
            return tour
    raise AssertionError(f"The demo ended before it was ready:\n{tour}")
