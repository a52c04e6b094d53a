"""The gateway's own work on a request, with no I/O: authenticate, policy, sanitize, key and audit."""

import asyncio
import secrets
import tempfile
import time
from pathlib import Path

from benchmarks.gateways.canned import SERIAL, request_body
from kvfence.apis.registry import APIS
from kvfence.pipeline.context import RequestContext
from kvfence.pipeline.intake import parse, prepare, route, sanitize, scope_of
from kvfence.pipeline.results import StepResults
from kvfence.pipeline.snapshot import SnapshotBuilder
from kvfence.policy.models import Policy
from kvfence.resources.memory import MemoryBudget
from kvfence.settings import Settings
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.logs import open_log
from kvfence.telemetry.reporter import Reporter
from kvfence.upstream.discovery import EngineDiscovery
from tests.support.gateway import CHAT, base_policy, key_of


def step_times(count, prompt_bytes):
    """In milliseconds."""
    return asyncio.run(_step_times(count, prompt_bytes))


async def _step_times(count, prompt_bytes):
    snapshot = SnapshotBuilder(Settings())(Policy.model_validate(base_policy("http://127.0.0.1:1")))
    template, times, budget = request_body(prompt_bytes), [], MemoryBudget(2**30)
    with tempfile.TemporaryDirectory() as folder:
        reporter = Reporter(open_log(), Path(folder, "audit"), lambda: None, [bytes(32)])
        for _ in range(count):
            raw = bytearray(template.replace(SERIAL, secrets.token_hex(4)).encode())
            began = time.perf_counter()
            with budget.lease("a") as memory:
                await _steps(snapshot, reporter, raw, memory)
            times.append((time.perf_counter() - began) * 1000)
            await asyncio.sleep(0)
        reporter.close()
    return times


async def _steps(snapshot, reporter, raw, memory):
    identity, results = await snapshot.directory.identify(key_of("a")), StepResults()
    identity.require_active(time.time())
    record = AuditRecord(route=CHAT, policy=snapshot.fingerprint, tenant=identity.tenant.id, key_id=identity.key_id)
    context = RequestContext(snapshot, identity, {}, record.request_id, results, None)
    results.call = call = await parse(context, APIS[CHAT], raw, memory, None)
    results.upstream = upstream = route(context, call)
    results.sanitized = await sanitize(context, call, upstream, EngineDiscovery(None, upstream, reporter.log), None)
    await prepare(context, call, upstream, scope_of(context, call), results.sanitized, memory, ())
    results.add_to(record)
    reporter.request(record)
