"""Takes finished requests off their path, and hands them on in batches, which cost far less for each request."""

import threading
from collections import deque
from collections.abc import Callable

from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.logs import Log, describe_crash

PAUSE_SECONDS = 0.05
"""The records that come in this time after a batch make the next one."""
MAX_WAITING_RECORDS = 1024
"""The request that makes it this many folds them itself, so none is ever dropped here."""


class RecordBatches:
    """Any thread may call any method. `fold` runs in one thread at a time, and must never wait for I/O."""

    def __init__(self, fold: Callable[[list[AuditRecord]], None], log: Log) -> None:
        self._fold = fold
        self._log = log
        self._waiting: deque[AuditRecord] = deque()
        self._folding = threading.Lock()
        self._has_work = threading.Event()
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="kvfence-records", daemon=True).start()

    def add(self, record: AuditRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) >= MAX_WAITING_RECORDS:
            self.catch_up()
        elif not self._has_work.is_set():
            self._has_work.set()

    def catch_up(self) -> None:
        """When this returns, every record that was added before the call has been folded."""
        with self._folding:
            if records := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                try:
                    self._fold(records)
                except Exception as error:
                    self._log.error("task_crashed", task="Records", **describe_crash(error))

    def close(self) -> None:
        self._closing.set()
        self._has_work.set()
        self.catch_up()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._has_work.wait()
            self._has_work.clear()
            self.catch_up()
            self._closing.wait(PAUSE_SECONDS)
