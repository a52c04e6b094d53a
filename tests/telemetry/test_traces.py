from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.gateway import CHAT, chat, eventually
from tests.support.upstream import JSONResponse, completion

TRACE = "0af7651916cd43dd8448eb211c80319c"


async def test_a_span_continues_the_clients_trace_and_holds_no_text(start, upstream, new_upstream, monkeypatch):
    collector = await new_upstream()
    collector.engine = JSONResponse({})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    gateway = await start()
    upstream.will(completion("private answer"))
    await gateway.post(chat("private prompt"), headers={"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"})

    def spans():
        batches = [ExportTraceServiceRequest.FromString(sent.raw).resource_spans[0] for sent in collector.received]
        found = {span.name: span for batch in batches for span in batch.scope_spans[0].spans}
        return len(found) == 2 and found

    found = await eventually(spans)
    assert (found[CHAT].trace_id.hex(), found["upstream"].parent_span_id) == (TRACE, found[CHAT].span_id)
    assert {one.key: one.value.string_value for one in found[CHAT].attributes}["kvfence.tenant"] == "a"
    assert not any(b"private" in sent.raw for sent in collector.received)
