"""The prepare step: finds a request's plan, and runs it on the event loop or in a thread."""

import math
from functools import partial

from kvfence.apis.base import Api
from kvfence.apis.bodies import SHORT_BODY_BYTES, RawFields, body_cost, load_part, split_body
from kvfence.apis.call import checked_field
from kvfence.apis.content import RequestContent
from kvfence.apis.shapes import missing
from kvfence.apis.slices import TooMuchWorkError
from kvfence.cache.slice_tables import SliceTables
from kvfence.errors import BadRequestError, RequestError
from kvfence.pipeline.context import RequestContext
from kvfence.pipeline.plan import IncomingRequest, PreparedRequest, RequestPlan
from kvfence.resources.cpu import INLINE_BYTES, CpuShare
from kvfence.resources.memory import MemoryLease
from kvfence.store.contract import Store
from kvfence.upstream.pool import UpstreamPool

_SKIMS_PER_SCAN = SHORT_BODY_BYTES // INLINE_BYTES
"""Splitting a body, or counting its values, is this many times quicker than scanning it."""
_MAX_MODEL_BYTES = 4096


class Intake:
    def __init__(self, pool: UpstreamPool, tables: SliceTables, store: Store) -> None:
        self._pool = pool
        self._tables = tables
        self._store = store

    async def prepare(self, context: RequestContext, api: Api, raw: bytes, memory: MemoryLease) -> PreparedRequest:
        tenant, results = context.tenant, context.results
        if len(raw) > SHORT_BODY_BYTES:
            await _hold_parsed(tenant.cpu, raw, memory)
        fields = await tenant.cpu.run(len(raw) // _SKIMS_PER_SCAN, partial(split_body, raw))
        results.model = model = _model_in(api, fields) or await self._only_model(context, api)
        context.identity.require_key_allows(model)
        table = self._tables.of(tenant)
        incoming = IncomingRequest(context.identity, api, context.headers, fields, len(raw), table, results.remarks)
        if not (plan := self._plan(context, model)).discovery.is_ready:
            await self._await_discovery(context, model, incoming, raw, memory)
            plan = self._plan(context, model)
        plan.require_base_model(plan.discovery.is_known_adapter(plan.engine_model))
        request = await _run(plan, incoming, raw, memory)
        require_acceptable(request)
        # What has been parsed is in memory already, so it cannot wait for room.
        await memory.hold("body", request.memory.until_sent, seconds=0)
        return request

    def _plan(self, context: RequestContext, model: str) -> RequestPlan:
        snapshot, plans = context.snapshot, context.snapshot.plans_of(context.tenant)
        plan = plans.by_model.get(model)
        upstream = context.results.upstream = plan.upstream if plan else snapshot.router.route(context.tenant, model)
        discovery = self._pool.discovery_of(upstream)
        if plan and plan.is_current(discovery):
            return plan
        price = snapshot.policy.price_of(model, upstream.policy.aliases.get(model, model))
        return plans.add(model, RequestPlan(plans.scope, model, upstream, discovery, snapshot.sanitizers, price))

    async def _only_model(self, context: RequestContext, api: Api) -> str:
        """On some routes, a tenant that has only one model may leave it out."""
        router, tenant = context.snapshot.router, context.tenant
        usable, is_waiting = {}, False
        for upstream in () if "model" in api.body.required else router.open_to(tenant):
            await (discovery := self._pool.discovery_of(upstream)).ready()
            is_waiting |= not discovery.has_answered
            for name in filter(context.identity.key_allows, (*upstream.policy.aliases, *discovery.models)):
                model = upstream.policy.aliases.get(name, name)
                if tenant.may_use(name, await discovery.is_adapter(model)) and router.find(tenant, name) is upstream:
                    usable[upstream.name, model] = name
        if is_waiting and not usable:
            raise RequestError(503, "starting", "The upstream has not listed its models yet. Try again shortly.")
        if len(usable) != 1:
            missing("model")
        return usable.popitem()[1]

    async def _await_discovery(
        self, context: RequestContext, model: str, incoming: IncomingRequest, raw: bytes, memory: MemoryLease
    ) -> None:
        """Waits a limited time for the first discovery, so that a conversation's first turn is edited like the rest.

        A request whose answer is stored does not wait. It needs no edit, since an edited request is never cached.
        """
        discovery = self._plan(context, model).discovery
        await discovery.weights.recalled.wait()
        request = await _run(self._plan(context, model), incoming, raw, memory)
        await memory.hold("body", max(request.memory.until_sent, memory.held_for("body")), seconds=0)
        if request.bypass or not (await self._store.begin(request.scope, request.entry_ids, max_bytes=0)).withheld:
            await discovery.ready()


async def _run(plan: RequestPlan, incoming: IncomingRequest, raw: bytes, memory: MemoryLease) -> PreparedRequest:
    """Only what is new has to be checked, so an agent's later turn is a small job."""
    cpu = incoming.identity.tenant.cpu
    if len(raw) <= SHORT_BODY_BYTES:
        try:
            return await cpu.run(INLINE_BYTES, partial(plan.prepare, incoming, INLINE_BYTES))
        except TooMuchWorkError:
            pass
        await _hold_parsed(cpu, raw, memory)
    return await cpu.in_thread(partial(plan.prepare, incoming, math.inf))


async def _hold_parsed(cpu: CpuShare, raw: bytes, memory: MemoryLease) -> None:
    await memory.hold("body", await cpu.run(len(raw) // _SKIMS_PER_SCAN, partial(body_cost, raw)))


def _model_in(api: Api, fields: RawFields) -> str | None:
    if (raw := fields.get("model")) is None:
        return None
    # No name is this long, so its start is enough to have it refused, and a large value is never parsed.
    model = load_part(raw, depth=1) if len(raw) <= _MAX_MODEL_BYTES else " " * _MAX_MODEL_BYTES
    return None if model is None else checked_field(api, "model", model, RequestContent())


def require_acceptable(request: PreparedRequest) -> None:
    rejects_all = request.scope.tenant.sanitize_policy.unknown_fields == "reject"
    for field in request.call.content.unknown:
        if rejects_all or request.plan.discovery.would_read(request.call.api.route, field):
            path, why = field.ref.path, "" if rejects_all else ", and the engine would act on it"
            remedy = f"Leave it out, or ask the operator to list '{field.ref.pattern}' in extra_fields."
            raise BadRequestError("unknown_field", f"'{path}' is not a field that kvfence knows{why}. {remedy}", path)
    request.report.require_unblocked()
