"""Two cores of a Linux machine: one for the contender, and one for everything else."""

import ctypes
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.process import resident_bytes

START_SECONDS = 120
PROGRAMS = ("wrk", "nginx", "redis-server", "taskset")


def split_cores():
    """Moves this process, and so its children, to one core. Returns the command that runs a contender on another."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise SystemExit(f"Install {', '.join(missing)} first. On Debian: apt install wrk nginx-light redis-server")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("This benchmark needs two cores.")
    os.sched_setaffinity(0, {cores[0]})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return ("taskset", "--cpu-list", str(cores[-1]))


@contextmanager
def server(command, port, **variables):
    """Yields the process once it listens."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command} did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            process.wait()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def cpu_seconds(pid):
    """The user and system time of all its threads. /proc/PID/stat has the same count, but only in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def resident_mb(pid, field="VmRSS"):
    return resident_bytes(pid, field) / 10**6


def peak_mb(pid):
    return resident_mb(pid, "VmHWM")


def forget_peak(pid):
    """Returns the resident size, from which the peak starts again."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return resident_mb(pid)
