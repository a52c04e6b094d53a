"""The steps of one request, in their order. The middleware has authenticated and admitted it, and records it."""

import time
from dataclasses import dataclass, field
from functools import partial

from kvfence.apis.base import Api
from kvfence.apis.padding import Filler
from kvfence.cache.lookup import CacheControl, Lookup
from kvfence.pipeline.answer import NO_ANSWER
from kvfence.pipeline.caching import CacheSteps
from kvfence.pipeline.context import Admitted, RequestContext
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.intake import Intake
from kvfence.pipeline.padded_reply import padding
from kvfence.pipeline.plan import PreparedRequest
from kvfence.pipeline.replying import render, reply
from kvfence.pipeline.restored_reply import restoring
from kvfence.policy.money import FREE
from kvfence.semantic.cache import SemanticCache
from kvfence.store.contract import Clock


@dataclass
class Pipeline:
    intake: Intake
    caching: CacheSteps
    semantic: SemanticCache
    forwarder: Forwarder
    clock: Clock
    filler: Filler = field(default_factory=Filler)

    async def serve(self, context: RequestContext, api: Api, admitted: Admitted) -> None:
        """A hang-up cancels a step under `context.client`. It never cancels a call to the store, which keeps counts."""
        memory, quota = admitted.memory, admitted.quota
        with context.client:
            request = await self.intake.prepare(context, api, await self._read(context, admitted), memory)
        responder = restoring(padding(context.responder, request, memory, self.filler), request, memory)

        lookup = await self._look_up(context, request, admitted)
        answer = NO_ANSWER
        if lookup.needs_upstream:
            quota.require_price(request.plan.price)
            with context.client:
                answer = await self.forwarder.forward(context, request, admitted, lookup, responder)
            await self.caching.store(lookup, answer.units, answer.flaw, context.request_id, quota)
        # Storing and settling come before the reply ends, so that the client's next request finds both done.
        await quota.settle()

        with context.client:
            context.results.rendered = rendered = await render(request, memory, lookup, answer, self.clock())
            del answer  # Only the rendered reply is counted while the client takes it.
            await reply(responder, request, memory, rendered)

    async def _read(self, context: RequestContext, admitted: Admitted) -> bytes:
        raw = await admitted.body.read(admitted.memory)
        context.results.body_read_at = time.perf_counter()
        return raw

    async def _look_up(self, context: RequestContext, request: PreparedRequest, admitted: Admitted) -> Lookup:
        control = CacheControl.parse(context.headers.get("cache-control"))
        lookup = Lookup(request.scope, request.entry_ids, control, request.bypass, admitted.memory)
        admitted.quota.price(request.prompt_tokens, request.answer_tokens, request.call, request.plan.price or FREE)
        await self.caching.admit_and_look_up(lookup, admitted.quota, request.call.streamed, context.client)
        if request.scope.policy.semantic:
            take_slot = partial(self.forwarder.slot, context.tenant)
            with context.client:
                await self.semantic.look_up(lookup, request.call, request.id_of, context.snapshot.semantic, take_slot)
        context.results.lookup = lookup
        context.results.cost = 0 if request.plan.price else None
        context.results.limit_headers = admitted.quota.headers()
        return lookup
