"""Sums the workers' metrics in their parent, over sockets, so that no disk is involved.

Each worker counts in its own memory. A scrape makes the parent ask them all. A worker also reports unasked after
requests, so that its counts outlive it.
"""

import operator
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from kvfence.telemetry.exposition import Figures, exposition_of, tenant_label_of
from kvfence.telemetry.metrics import Metrics

REPORT_SECONDS = 2
SCRAPE_SECONDS = 10
_PAUSE_FACTOR = 200
"""After an unasked report, a worker pauses this many times as long as the report took."""
_COMBINE: dict[str, Callable[[float, float], float]] = {"min": min, "max": max, "sum": operator.add}


class WorkerLink:
    """A worker's end."""

    def __init__(self, reports: Connection, scrapes: Connection) -> None:
        self._reports = reports
        self._scrapes = scrapes
        self._is_scraping = False

    def share(self, metrics: Metrics) -> None:
        metrics.render_all_workers = self._scrape
        lock = threading.Lock()

        def report(was_asked: bool) -> None:
            with lock:
                self._reports.send((was_asked, metrics.figures()))

        def answer() -> None:
            with suppress(EOFError, OSError):
                report(False)
                while self._reports.recv():
                    report(True)

        def volunteer() -> None:
            with suppress(OSError):
                while metrics.changed.wait():
                    metrics.changed.clear()
                    began = time.thread_time()
                    report(False)
                    time.sleep(_PAUSE_FACTOR * (time.thread_time() - began))

        for work in (answer, volunteer):
            threading.Thread(target=work, name="kvfence-metrics", daemon=True).start()

    def _scrape(self) -> bytes:
        if not self._is_scraping:
            self._scrapes.send(True)
        self._is_scraping = not self._scrapes.poll(SCRAPE_SECONDS)
        if self._is_scraping:
            raise TimeoutError
        return self._scrapes.recv_bytes()


@dataclass
class _LastReport:
    figures: Figures
    is_awaited: bool = False


class MetricsHub:
    """The parent's end."""

    def __init__(self) -> None:
        self._live: dict[Connection, _LastReport] = {}
        self._of_the_dead: Figures = {}
        self._reported = threading.Condition()

    def connect(self) -> WorkerLink:
        """The caller must drop the link once the worker has it, so that the worker's death closes it."""
        (reports, their_reports), (scrapes, their_scrapes) = Pipe(), Pipe()
        threading.Thread(target=self._follow, args=[reports], daemon=True).start()
        threading.Thread(target=self._serve, args=[scrapes], daemon=True).start()
        return WorkerLink(their_reports, their_scrapes)

    def _follow(self, worker: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._note(worker, *worker.recv())
        with self._reported, worker:
            if last := self._live.pop(worker, None):
                counts = {family: values for family, values in last.figures.items() if family.kind != "gauge"}
                self._of_the_dead = _summed([self._of_the_dead, counts])
            self._reported.notify_all()

    def _note(self, worker: Connection, was_asked: bool, figures: Figures) -> None:
        with self._reported:
            last = self._live.setdefault(worker, _LastReport({}))
            if self._of_the_dead and (gone := _tenants_gone(last.figures, figures)):
                self._forget(gone)
            last.figures = figures
            last.is_awaited &= not was_asked
            self._reported.notify_all()

    def _forget(self, tenants: set[str]) -> None:
        """A tenant that a living worker has forgotten must not stay in the counts of dead ones."""
        for values in self._of_the_dead.values():
            for series in [series for series in values if tenant_label_of(series) in tenants]:
                del values[series]

    def _serve(self, worker: Connection) -> None:
        with suppress(EOFError, OSError), worker:
            while worker.recv():
                worker.send_bytes(self.render())

    def render(self) -> bytes:
        return exposition_of(self._gather())

    def _gather(self) -> Figures:
        """A worker that does not answer in time counts with its last report."""
        with self._reported:
            for worker, last in self._live.items():
                if not last.is_awaited:
                    last.is_awaited = True
                    with suppress(OSError):
                        worker.send(True)
            self._reported.wait_for(lambda: not any(last.is_awaited for last in self._live.values()), REPORT_SECONDS)
            return _summed([self._of_the_dead, *(last.figures for last in self._live.values())])


def _summed(reports: Iterable[Figures]) -> Figures:
    total: Figures = {}
    for figures in reports:
        for family, values in figures.items():
            sums, combine = total.setdefault(family, {}), _COMBINE[family.across_workers]
            for series, value in values.items():
                sums[series] = combine(sums[series], value) if series in sums else value
    return total


def _tenants_gone(before: Figures, after: Figures) -> set[str]:
    """A counter loses a series only when its tenant is forgotten."""
    counters = (family for family in before if family.kind == "counter")
    return {tenant_label_of(series) for family in counters for series in before[family].keys() - after.get(family, ())}
