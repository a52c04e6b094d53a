import prometheus_client

from kvfence.telemetry.exposition import CounterMetric, Gauge, Histogram, exposition_of


def test_the_text_is_that_of_prometheus_own_client(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_800_000_000.25)
    registry = prometheus_client.CollectorRegistry()
    counter = prometheus_client.Counter("asked", "Asked", ["tenant", "status"], registry=registry)
    histogram = prometheus_client.Histogram("wait", "Wait", ["upstream"], registry=registry, buckets=[0.25, 1])
    gauge = prometheus_client.Gauge("up", "Up", registry=registry)
    prometheus_client.Counter("errors", "Errors", registry=registry)
    prometheus_client.Counter("unused", "Unused", ["tenant"], registry=registry)
    ours = [
        CounterMetric("asked", "Asked", "tenant", "status"),
        Histogram("wait", "Wait", [0.25, 1], "upstream"),
        Gauge("up", "Up", "min"),
        CounterMetric("errors", "Errors"),
        CounterMetric("unused", "Unused", "tenant"),
    ]
    for tenant, amount in [("a", 0), ('é"\\\n', 999_999), ("gone", 1), ("b", 10**6), ("b", 2**40)]:
        counter.labels(tenant, 200).inc(amount)
        ours[0].add(amount, tenant, 200)
    counter.remove("gone", 200)
    ours[0].forget("gone")
    for seconds in (0, 0.25, 0.3, 1, 7):
        histogram.labels("main").observe(seconds)
        ours[1].observe(seconds, "main")
    gauge.set(True)
    ours[2].set(True)
    figures = {family: values for metric in ours for family, values in metric.figures(with_created=True).items()}
    assert exposition_of(figures) == prometheus_client.generate_latest(registry)
