"""Counters, gauges and histograms, and their text for Prometheus.

prometheus_client builds and escapes each series anew at each scrape, which takes seconds with thousands of tenants.
Here a series is known by its finished text, such as `name{tenant="a"}`, so a scrape only adds the numbers.
"""

import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from prometheus_client.utils import INF, floatToGoString

AcrossWorkers = Literal["sum", "min", "max"]
Labels = tuple[object, ...]


class MetricFamily(NamedTuple):
    name: str
    meaning: str
    kind: str
    across_workers: AcrossWorkers = "sum"


Figures = dict[MetricFamily, dict[str, float]]
"""The value of each series, by its text."""


def exposition_of(figures: Figures) -> bytes:
    parts = []
    for family, values in figures.items():
        head = f"# HELP {family.name} {family.meaning}\n# TYPE {family.name} {family.kind}\n"
        numbers = {value: floatToGoString(value) for value in set(values.values())}  # type: ignore[no-untyped-call]
        parts.append("".join([head, *[f"{series} {numbers[value]}\n" for series, value in values.items()]]).encode())
    return b"".join(parts)


def tenant_label_of(series: str) -> str:
    """Returns text that stands for the series' tenant. Labels are sorted, and in a counter `tenant` comes last."""
    return series.partition('tenant="')[2]


def _series(name: str, label_names: Sequence[str], labels: Labels) -> str:
    pairs = [f'{label}="{_escaped(str(value))}"' for label, value in sorted(zip(label_names, labels, strict=True))]
    return f"{name}{{{','.join(pairs)}}}" if pairs else name


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class Gauge:
    def __init__(self, name: str, meaning: str, across_workers: AcrossWorkers, *label_names: str) -> None:
        self._family = MetricFamily(name, meaning, "gauge", across_workers)
        self._label_names = label_names
        self._values: dict[str, float] = {} if label_names else {name: 0}

    def set(self, value: float, *labels: object) -> None:
        self._values[_series(self._family.name, self._label_names, labels)] = value

    def replace(self, values: Mapping[Any, float]) -> None:
        """For series that come and go, as replicas and tenants do."""
        self._values = {_series(self._family.name, self._label_names, one): value for one, value in values.items()}

    def figures(self, with_created: bool) -> Figures:
        return {self._family: self._values.copy()}


class _Cumulative:
    """A metric that only grows. A second family, `NAME_created`, says when each of its series began."""

    def __init__(self, name: str, family: MetricFamily, label_names: Sequence[str]) -> None:
        self._family = family
        self._label_names = label_names
        self._created_family = MetricFamily(f"{name}_created", family.meaning, "gauge")
        self._created: dict[str, float] = {}

    def figures(self, with_created: bool) -> Figures:
        """Safe while another thread counts."""
        created = {self._created_family: self._created.copy()} if with_created and self._created else {}
        return {self._family: self._snapshot(), **created}

    def _created_series(self, labels: Labels) -> str:
        return _series(self._created_family.name, self._label_names, labels)

    def _snapshot(self) -> dict[str, float]:
        raise NotImplementedError


class CounterMetric(_Cumulative):
    """Its series are filed under their first label, so that a tenant's can be dropped together."""

    def __init__(self, name: str, meaning: str, *label_names: str) -> None:
        super().__init__(name, MetricFamily(f"{name}_total", meaning, "counter"), label_names)
        self._values: dict[str, float] = {}
        self._series: dict[Labels, str] = {}
        self._by_first_label: dict[Labels, list[Labels]] = {}
        if not label_names:
            self.add(0)

    def add(self, amount: int, *labels: object) -> None:
        self._values[self._series.get(labels) or self._begin(labels)] += amount

    def forget(self, first_label: str) -> None:
        for labels in self._by_first_label.pop((first_label,), ()):
            del self._values[self._series.pop(labels)]
            del self._created[self._created_series(labels)]

    def _begin(self, labels: Labels) -> str:
        series = self._series[labels] = _series(self._family.name, self._label_names, labels)
        self._values[series] = 0
        self._created[self._created_series(labels)] = time.time()
        self._by_first_label.setdefault(labels[:1], []).append(labels)
        return series

    def _snapshot(self) -> dict[str, float]:
        return self._values.copy()


class Histogram(_Cumulative):
    def __init__(self, name: str, meaning: str, bounds: Sequence[float], label_name: str) -> None:
        super().__init__(name, MetricFamily(name, meaning, "histogram"), [label_name])
        self._bounds = [*map(float, bounds), INF]
        self._rows: dict[object, list[float]] = {}
        """For each label, the count in each bucket, and then the sum."""

    def observe(self, value: float, label: object) -> None:
        if (row := self._rows.get(label)) is None:
            row = self._rows[label] = [0] * (len(self._bounds) + 1)
            self._created[self._created_series((label,))] = time.time()
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def _snapshot(self) -> dict[str, float]:
        name, values = self._family.name, {}
        for label, (*counts, total) in self._rows.copy().items():
            for bound, count in zip(self._bounds, accumulate(counts), strict=True):
                limit = floatToGoString(bound)  # type: ignore[no-untyped-call]
                values[_series(f"{name}_bucket", ["le", *self._label_names], (limit, label))] = count
            values[_series(f"{name}_count", self._label_names, (label,))] = sum(counts)
            values[_series(f"{name}_sum", self._label_names, (label,))] = total
        return values
