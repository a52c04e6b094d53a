"""Records are folded in batches, and no reader may notice."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvfence.telemetry import batches
from kvfence.telemetry.audit import AuditRecord, Measurements
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter


@pytest.fixture
def reporter(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "PAUSE_SECONDS", 3600)
    monkeypatch.setattr(batches, "MAX_WAITING_RECORDS", 64)
    with closing(Reporter(open_log(), tmp_path / "audit", lambda: None, [bytes(32)])) as reporter:
        yield reporter


def hit(tenant, model="m"):
    return AuditRecord(tenant=tenant, model=model, status=200, cache="hit", measurements=Measurements(subject=tenant))


def logged(reporter, tmp_path):
    reporter.close()
    records = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    return [(record["event"], record["tenant"]) for record in records if record["event"] != "checkpoint"]


def test_each_reader_sees_the_request_that_has_just_ended(reporter, tmp_path):
    for tenant in "ab":
        reporter.request(hit(tenant))
        assert reporter.counts.take(tenant)["hits"] == 1
    reporter.request(hit("c"))
    assert b'tenant="c"' in reporter.metrics.render()
    reporter.request(hit("d"))
    reporter.metrics.forget("d")
    assert b'tenant="d"' not in reporter.metrics.render()
    reporter.request(hit("e"))
    reporter.audit.event("erase", tenant="e")
    reporter.request(hit("f"))
    assert logged(reporter, tmp_path)[-3:] == [("request", "e"), ("erase", "e"), ("request", "f")]


def test_threads_that_report_and_read_at_once_lose_nothing(reporter, tmp_path):
    def report(_):
        for _ in range(100):
            reporter.request(hit("a"))
        return reporter.counts.take("a").get("hits", 0)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(report, range(20))) == 2000
    assert b'status="200",tenant="a"} 2000.0' in reporter.metrics.render()
    assert len(logged(reporter, tmp_path)) == 2000


def test_a_record_that_cannot_be_encoded_takes_no_other_with_it(reporter, tmp_path):
    for record in (hit("a"), hit("b", model="\ud800"), hit("c")):
        reporter.request(record)
    assert logged(reporter, tmp_path) == [("request", "a"), ("request", "c")]
