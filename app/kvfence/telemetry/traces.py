"""OpenTelemetry spans, made from audit records, so that they can hold nothing that the audit log may not."""

import os
import time
from typing import Any

from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.logs import Log

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_ATTRIBUTES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    **{name: f"kvfence.{name}" for name in ("request_id", "tenant", "upstream", "cache", "cache_reason")},
}


class Traces:
    def __init__(self) -> None:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "kvfence")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("kvfence")
        self._propagator = TraceContextTextMapPropagator()
        self._api = trace

    @classmethod
    def if_configured(cls, log: Log) -> "Traces | None":
        if not any(map(os.environ.get, _ENDPOINTS)):
            return None
        try:
            return cls()
        except ImportError:
            # This is only a warning, since a platform may set the variable for every pod.
            log.warning("traces_off", fix="in kvfence's checkout, run: pip install '.[otel]'")
            return None

    def add(self, record: AuditRecord) -> None:
        measurements, api = record.measurements, self._api
        epoch = time.time() - time.perf_counter()

        def at(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        parent = self._propagator.extract({"traceparent": measurements.traceparent})
        attributes: dict[str, Any] = {
            key: value for name, key in _ATTRIBUTES.items() if (value := getattr(record, name))
        }
        span = self._tracer.start_span(
            record.route or "unknown route",
            parent,
            api.SpanKind.SERVER,
            attributes,
            start_time=at(measurements.started),
        )
        if record.status >= 500:
            span.set_status(api.StatusCode.ERROR)
        if measurements.forwarded:
            start, end = map(at, measurements.forwarded)
            self._tracer.start_span(
                "upstream", api.set_span_in_context(span), api.SpanKind.CLIENT, start_time=start
            ).end(end)
        span.end(at(measurements.started + measurements.seconds))

    def close(self) -> None:
        self._provider.shutdown()
