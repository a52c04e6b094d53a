"""Runs the gateway: in this process, or in several workers that share its sockets."""

import asyncio
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from prometheus_client.multiprocess import mark_process_dead

from kvfence.errors import ConfigError
from kvfence.heap import settle_heap
from kvfence.http.client_socket import Connections
from kvfence.http.listener import bind, listening, run_until_signal, server_tls
from kvfence.server import gateway_app
from kvfence.settings import Settings
from kvfence.telemetry.logs import open_log, queued_stderr
from kvfence.telemetry.metrics import WORKERS_FOLDER

RESTART_SECONDS = 1
_BAD_CONFIGURATION = 78


def run(settings: Settings) -> None:
    sockets = [bind(address) for address in (settings.listen, settings.admin_listen) if address]
    if settings.workers == 1:
        return _serve(settings, sockets)
    with tempfile.TemporaryDirectory(prefix="kvfence-metrics-") as folder, queued_stderr():
        os.environ[WORKERS_FOLDER] = folder
        _Supervisor(settings, sockets).run()


def _serve(settings: Settings, sockets: Sequence[socket.socket]) -> None:
    tls = server_tls(settings)

    async def main(stop: asyncio.Event) -> None:
        if parent := multiprocessing.parent_process():
            threading.Thread(target=_stop_with, args=[parent], daemon=True).start()
        async with gateway_app(settings) as gateway, AsyncExitStack() as stack:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.policy.request_reload)
            settle_heap()
            listen = partial(listening, tls=tls, connections=Connections())
            urls = {"url": await stack.enter_async_context(listen(gateway, sockets[0]))}
            for listener in sockets[1:]:
                urls["admin_url"] = await stack.enter_async_context(listen(gateway.admin, listener))
            gateway.log.info("listening", **urls, store="redis" if settings.redis_url else "memory", pid=os.getpid())
            await stop.wait()
            gateway.log.info("draining", grace_seconds=settings.grace_seconds)
            await gateway.drain.wait(settings.grace_seconds)

    run_until_signal(main)


def _stop_with(parent: BaseProcess) -> None:
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _work(settings: Settings, sockets: Sequence[socket.socket]) -> None:
    # Out of the terminal's reach: its Ctrl-C goes to the supervisor alone, and so arrives here once.
    os.setpgrp()
    try:
        _serve(settings, sockets)
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_CONFIGURATION)


class _Supervisor:
    def __init__(self, settings: Settings, sockets: Sequence[socket.socket]) -> None:
        self._settings = settings
        self._sockets = sockets
        self._workers: list[BaseProcess] = []
        self._stopping = False

    def run(self) -> None:
        self._workers = [self._spawn() for _ in range(self._settings.workers)]
        originals = list(self._workers)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._pass_on)
        while self._workers:
            wait([worker.sentinel for worker in self._workers])
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._bury(worker, was_original=worker in originals)
        if any(worker.exitcode == _BAD_CONFIGURATION for worker in originals):
            raise ConfigError("The workers could not start.")

    def _bury(self, worker: BaseProcess, was_original: bool) -> None:
        self._workers.remove(worker)
        mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
        # A replacement that meets a bad edit of the policy must not take down those that still have the old one.
        if was_original and worker.exitcode == _BAD_CONFIGURATION and not self._stopping:
            self._pass_on(signal.SIGTERM, None)
        if not self._stopping:
            open_log().error("worker_died", pid=worker.pid, exit_code=worker.exitcode)
            time.sleep(RESTART_SECONDS)
        if not self._stopping:
            self._workers.append(self._spawn())

    def _spawn(self) -> BaseProcess:
        # A worker inherits this, so a reload that comes while it starts does not end it.
        handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(self._settings, self._sockets))
        worker.start()
        signal.signal(signal.SIGHUP, handler)
        return worker

    def _pass_on(self, number: int, frame: object) -> None:
        self._stopping |= number != signal.SIGHUP
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)
