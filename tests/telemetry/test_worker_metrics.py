from kvfence.telemetry import worker_metrics
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.exposition import MetricFamily
from kvfence.telemetry.metrics import Metrics
from kvfence.telemetry.tally import tally_of
from kvfence.telemetry.worker_metrics import MetricsHub
from tests.support.gateway import eventually

COUNTER, GAUGE = MetricFamily("asked_total", "", "counter"), MetricFamily("busy", "", "gauge")


async def test_any_worker_answers_for_all():
    hub, workers = MetricsHub(), [Metrics(lambda: None) for _ in range(2)]
    for number, metrics in enumerate(workers):
        hub.connect().share(metrics)
        records = [AuditRecord(tenant="a", status=200, cache="hit")]
        metrics.add(records, tally_of(records))
        metrics.store_up.set(number)
        metrics.policy_stale.set(number)
        metrics.usage_waiting.set(3)
    expected = {
        'kvfence_requests_total{route="",status="200",tenant="a"} 2.0',
        'kvfence_overhead_seconds_bucket{le="+Inf",outcome="hit"} 2.0',
        "kvfence_store_up 0.0",
        "kvfence_policy_stale 1.0",
        "kvfence_usage_waiting_rows 6.0",
    }
    for metrics in workers:
        await eventually(lambda metrics=metrics: expected <= set(metrics.render().decode().splitlines()))


async def test_a_silent_worker_counts_and_a_dead_one_keeps_its_counters_until_the_tenant_is_forgotten(monkeypatch):
    monkeypatch.setattr(worker_metrics, "REPORT_SECONDS", 0)
    hub = MetricsHub()
    dying, living = hub.connect()._reports, hub.connect()._reports
    for worker in (dying, living):
        worker.send((False, {COUNTER: {'asked_total{tenant="a"}': 1}, GAUGE: {"busy": 1}}))

    def figures():
        return [line for line in hub.render().decode().splitlines() if not line.startswith("#")]

    await eventually(lambda: figures() == ['asked_total{tenant="a"} 2.0', "busy 2.0"])
    dying.close()
    await eventually(lambda: figures() == ['asked_total{tenant="a"} 2.0', "busy 1.0"])
    living.send((False, {}))
    await eventually(lambda: figures() == [])
