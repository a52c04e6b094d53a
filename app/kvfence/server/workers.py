"""Runs the gateway: in this process, or in several workers that share its sockets."""

import asyncio
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from kvfence.errors import ConfigError
from kvfence.server.listener import bind, run_until_signal
from kvfence.settings import Settings
from kvfence.telemetry.logs import open_log, queued_stderr
from kvfence.telemetry.worker_metrics import MetricsHub, WorkerLink

RESTART_SECONDS = 1
_BAD_CONFIGURATION = 78


Serve = Callable[[WorkerLink | None, asyncio.Event], Awaitable[None]]
"""Serves until the event is set."""


def run(
    settings: Settings,
    serve: Callable[[Settings, list[socket.socket], WorkerLink | None, asyncio.Event], Awaitable[None]],
) -> None:
    sockets = [bind(address) for address in (settings.listen, settings.admin_listen) if address]
    if settings.workers == 1:
        return run_until_signal(partial(serve, settings, sockets, None))
    with queued_stderr():
        _Supervisor(settings.workers, partial(serve, settings, sockets)).run()


def _stop_with(parent: BaseProcess) -> None:
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _work(serve: Serve, link: WorkerLink) -> None:
    # In a process group of its own, the worker gets a Ctrl-C once, from the supervisor.
    os.setpgrp()
    threading.Thread(target=_stop_with, args=[multiprocessing.parent_process()], daemon=True).start()
    try:
        run_until_signal(partial(serve, link))
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_CONFIGURATION)


class _Supervisor:
    def __init__(self, count: int, serve: Serve) -> None:
        self._count = count
        self._serve = serve
        self._metrics = MetricsHub()
        self._workers: list[BaseProcess] = []
        self._stopping = False

    def run(self) -> None:
        self._workers = [self._spawn() for _ in range(self._count)]
        originals = list(self._workers)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._pass_on)
        while self._workers:
            wait([worker.sentinel for worker in self._workers])
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._on_exit(worker, was_original=worker in originals)
        if any(worker.exitcode == _BAD_CONFIGURATION for worker in originals):
            raise ConfigError("The workers could not start.")

    def _on_exit(self, worker: BaseProcess, was_original: bool) -> None:
        self._workers.remove(worker)
        # A replacement that meets a bad edit of the policy must not take down those that still have the old one.
        if was_original and worker.exitcode == _BAD_CONFIGURATION and not self._stopping:
            self._pass_on(signal.SIGTERM, None)
        if not self._stopping:
            open_log().error("worker_died", pid=worker.pid, exit_code=worker.exitcode)
            time.sleep(RESTART_SECONDS)
        if not self._stopping:
            self._workers.append(replacement := self._spawn())
            # A signal that came during the spawn has missed it, and it would serve on until it was killed.
            if self._stopping:
                replacement.terminate()

    def _spawn(self) -> BaseProcess:
        # A worker inherits this, so a reload that comes while it starts does not end it.
        handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=[self._serve, self._metrics.connect()])
        worker.start()
        signal.signal(signal.SIGHUP, handler)
        return worker

    def _pass_on(self, number: int, frame: object) -> None:
        self._stopping |= number != signal.SIGHUP
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)
