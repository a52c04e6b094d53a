"""The steps of one request, in their order. The middleware has authenticated it, and records it afterwards."""

import time
from dataclasses import dataclass, field
from functools import partial

from kvfence.apis.base import Api
from kvfence.auth.scope import Scope
from kvfence.cache.clean_passages import CleanPassageTables
from kvfence.cache.lookup import CacheControl, Lookup
from kvfence.limits.quota import QuotaLease
from kvfence.pipeline.answer import Answer
from kvfence.pipeline.caching import CacheSteps
from kvfence.pipeline.context import RequestBody, RequestContext
from kvfence.pipeline.forwarding import Forwarder, forward
from kvfence.pipeline.intake import PreparedRequest, authorize, discover, parse, prepare, route, sanitize, scope_of
from kvfence.pipeline.replying import render, reply
from kvfence.pipeline.restored_reply import RefusalRestorer, restoring
from kvfence.pipeline.results import UpstreamCall
from kvfence.resources.cpu import INLINE_BYTES
from kvfence.resources.memory import MemoryBudget
from kvfence.semantic.cache import SemanticCache
from kvfence.store.contract import Clock, Store
from kvfence.upstream.isolation import isolate
from kvfence.upstream.pool import UpstreamPool


@dataclass
class Pipeline:
    budget: MemoryBudget
    store: Store
    caching: CacheSteps
    semantic: SemanticCache
    clean_passages: CleanPassageTables
    pool: UpstreamPool
    forwarder: Forwarder
    clock: Clock
    tenants_at_limit: set[str] = field(default_factory=set)

    async def serve(self, context: RequestContext, api: Api, body: RequestBody) -> None:
        results, answer = context.results, Answer()
        reservation = QuotaLease(self.store, Scope(context.tenant), context.request_id, self.tenants_at_limit)
        with self.budget.reservation(context.tenant.id) as memory:
            async with reservation:
                await reservation.count_before_read(body.size)
                raw = await body.read(memory)
                results.body_read_at = time.perf_counter()
                results.call = call = await parse(context, api, raw, memory, self.pool)
                results.upstream = upstream = route(context, call)
                if not (discovery := self.pool.discovery_of(upstream)).is_ready:
                    await discover(context, call, discovery, self.store)
                authorize(context, call, discovery.is_known_adapter(call.model))
                scope = scope_of(context, call)
                known = self.clean_passages.of(scope) if call.size > INLINE_BYTES else None
                results.sanitized = sanitized = await sanitize(context, call, upstream, discovery, known)
                weights = discovery.weights.key_of(call.model)
                request = await prepare(context, call, upstream, scope, sanitized, memory, weights)
                results.lookup = lookup = await self._admit_and_look_up(context, request, reservation)
                results.limit_headers = reservation.headers()
                responder = restoring(context.responder, request)
                if lookup.needs_upstream:
                    # Only a miss may wait for the engine to say whether a name that it had not listed is an adapter.
                    authorize(context, call, not context.tenant.lists_models and await discovery.is_adapter(call.model))
                    lookup.on_forward()
                    results.upstream_call = upstream_call = UpstreamCall(request.prompt_tokens)
                    async with self.forwarder.queue(context, request, reservation, upstream_call):
                        outbound = self.forwarder.outbound(context, request, lookup)
                        for attempt in await self.pool.attempts(upstream, outbound):
                            with attempt, RefusalRestorer(request):
                                isolated = await isolate(attempt, outbound)
                                answer = await forward(attempt, isolated, request, lookup, responder, upstream_call)
                    await self.caching.store(lookup, answer.units, answer.flaw, context.request_id, reservation)
            results.rendered = rendered = await render(request, lookup, answer, self.clock())
            del answer  # Only the rendered reply is counted while the client takes it.
            await reply(responder, request, rendered)

    async def _admit_and_look_up(
        self, context: RequestContext, request: PreparedRequest, reservation: QuotaLease
    ) -> Lookup:
        control = CacheControl.parse(context.headers.get("cache-control"))
        lookup = Lookup(request.scope, request.entry_ids, control, request.bypass, request.memory)
        reservation.price(request.prompt_tokens, request.answer_tokens, request.call)
        await self.caching.admit_and_look_up(lookup, reservation, request.call.streamed)
        if request.scope.policy.semantic:
            take_slot = partial(self.forwarder.slot, context.tenant)
            await self.semantic.look_up(lookup, request.call, request.id_of, context.snapshot.semantic, take_slot)
        return lookup
