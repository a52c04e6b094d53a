"""The gateway's own work on a request, with no I/O: authenticate, policy, sanitize, key and audit."""

import secrets
import tempfile
import time
from pathlib import Path

from benchmarks.gateways.canned import SERIAL, request_body
from kvfence.http.responder import AsgiResponder
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import authorize, parse, vet
from kvfence.pipeline.snapshot import SnapshotBuilder
from kvfence.policy.models import Policy
from kvfence.protocol.apis import APIS
from kvfence.settings import Settings
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.survey import Survey
from tests.support.gateway import CHAT, base_policy, key_of


def step_times(count, prompt_bytes):
    """In milliseconds."""
    snapshot = SnapshotBuilder(Settings())(Policy.model_validate(base_policy("http://127.0.0.1:1")))
    template, times = request_body(prompt_bytes), []
    with tempfile.TemporaryDirectory() as folder:
        reporter = Reporter(open_log(), Path(folder, "audit"), lambda: None)
        for _ in range(count):
            raw = template.replace(SERIAL, secrets.token_hex(4)).encode()
            began = time.perf_counter()
            _steps(snapshot, reporter, raw)
            times.append((time.perf_counter() - began) * 1000)
        reporter.close()
    return times


def _steps(snapshot, reporter, raw):
    record = AuditRecord(route=CHAT, policy=snapshot.fingerprint)
    identity = snapshot.directory.identify_blocking(key_of("a"))
    identity.require_active(time.time())
    record.tenant, record.key_id = identity.tenant.id, identity.key_id
    exchange = Exchange(snapshot, identity, {}, record, AsgiResponder(None, record, None))
    call = parse(exchange, APIS[CHAT], raw)
    upstream = authorize(exchange, call)
    vet(exchange, call, upstream, Survey(None, upstream, reporter.log), len(raw), None)
    reporter.request(record)
