"""The steps that take a miss to the engine: queue, fence, send, and read the reply."""

import time
from collections.abc import Callable
from functools import partial

from kvfence.apis.base import Usage
from kvfence.auth.assertions import ASSERTION_HEADER, Signer
from kvfence.auth.tenant import Tenant
from kvfence.cache.lookup import Lookup
from kvfence.errors import RequestError
from kvfence.limits.queue import Slot, UpstreamQueues
from kvfence.pipeline.answer import Answer, Exchange
from kvfence.pipeline.context import Admitted, RequestContext, Responder
from kvfence.pipeline.marker_removal import MarkerRemover
from kvfence.pipeline.plain_reply import PlainReply
from kvfence.pipeline.plan import PreparedRequest, RequestPlan
from kvfence.pipeline.restored_reply import RefusalRestorer
from kvfence.pipeline.results import UpstreamCall
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.pipeline.streamed_reply import StreamedReply
from kvfence.resources.cpu import copying
from kvfence.store.contract import Clock
from kvfence.upstream.attempt import Attempt
from kvfence.upstream.fence import IsolatedRequest
from kvfence.upstream.isolation import OutboundRequest, isolate
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.routing import Upstream


class Forwarder:
    def __init__(
        self,
        pool: UpstreamPool,
        queues: UpstreamQueues,
        signer: Signer,
        clock: Clock,
        current: Callable[[], PolicySnapshot],
    ) -> None:
        self._pool = pool
        self._queues = queues
        self._signer = signer
        self._clock = clock
        self._current = current

    def slot(self, tenant: Tenant, upstream: Upstream, tokens: int) -> Slot:
        return self._queues.slot(upstream.name, upstream.policy.max_concurrency, tenant, tokens)

    async def forward(
        self,
        context: RequestContext,
        request: PreparedRequest,
        admitted: Admitted,
        lookup: Lookup,
        responder: Responder,
    ) -> Answer:
        """A stream, or a reply too large to store, is relayed as it comes. However it ends, its tokens are charged."""
        plan = request.plan
        # Only a miss may wait for the engine to say whether a name that it had not listed is an adapter.
        plan.require_base_model(not plan.admits_adapter and await plan.discovery.is_adapter(plan.engine_model))
        lookup.on_forward()
        context.results.upstream_call = sent = UpstreamCall(request.prompt_tokens)
        exchange = Exchange(request, admitted.memory, responder, lookup.will_store, sent)
        if request.call.streamed:
            responder.keep_alive()
        slot = self.slot(context.tenant, plan.upstream, request.prompt_tokens + request.answer_tokens)
        try:
            await slot.enter()
            sent.queue_seconds = slot.waited
            outbound = self._outbound(context, request, lookup)
            with RefusalRestorer(request):
                return await self._pool.call(plan.upstream, outbound, partial(_send, exchange, outbound))
        except RequestError as error:
            sent.on_error(error)
            raise
        finally:
            sent.ended_at = time.perf_counter()
            usage = sent.usage
            context.results.cost = cost = self._cost_of(context, plan, usage)
            admitted.quota.charge(usage, sent.is_abandoned, cost)
            slot.leave(None if usage.estimated else usage.total_tokens)

    def _cost_of(self, context: RequestContext, plan: RequestPlan, usage: Usage) -> int | None:
        """The price is the one in force now. If that has just been removed, the one that was reserved at holds."""
        price, snapshot = plan.price, self._current()
        if snapshot is not context.snapshot:
            price = snapshot.policy.price_of(context.results.model or "", plan.engine_model) or price
        return price.cost_of(usage) if price else None

    def _outbound(self, context: RequestContext, request: PreparedRequest, lookup: Lookup) -> OutboundRequest:
        """Pairs the call with its scope's salt. The isolate step puts that where each engine reads it."""
        call, salt = request.call, lookup.engine_salt(self._clock())
        # Fencing an image searches it, and fencing text only copies it.
        offload = partial(
            context.tenant.cpu.run, call.size if call.content.media else copying(request.memory.until_sent)
        )

        def signed(isolated: IsolatedRequest, upstream: Upstream) -> IsolatedRequest:
            if not upstream.policy.assert_tenant:
                return isolated
            user = next(iter(call.api.end_users(call.body)), None)
            token = self._signer.sign(context.identity, upstream.name, context.request_id, user)
            return isolated.with_secret_header(ASSERTION_HEADER, token)

        scope = request.scope
        return OutboundRequest(call, lookup.missing, scope.namespace, salt, signed, offload, scope.policy.prefix_cache)


async def _send(exchange: Exchange, outbound: OutboundRequest, attempt: Attempt) -> Answer:
    """The conversation is freed as soon as no other replica can need it, since an answer may take minutes."""
    request, sent = exchange.request, exchange.upstream_call
    sent.delivery.is_sent = False  # An earlier attempt that failed is not billed.
    isolated = await isolate(attempt, outbound)
    sent.hold_record = attempt.replica.record_holder(isolated.call_id) if isolated.call_id else None
    for name in request.call.api.conversation:
        isolated.body.pop(name, None)
    if attempt.is_last:
        request.call.forget_conversation()
        exchange.memory.shrink("body", request.memory.once_sent + len(isolated.payload))
    async with attempt.open(isolated, sent.delivery) as reply:
        sent.status, isolated.payload = 200, b""
        if not attempt.is_last:
            request.call.forget_conversation()
        exchange.memory.shrink("body", request.memory.once_sent)
        reader = StreamedReply if reply.is_stream and request.call.streamed else PlainReply
        remover = MarkerRemover(isolated.marker) if isolated.marker else None
        answer = await reader(exchange, reply, isolated.body, remover).read()
        sent.is_read = True
        return answer
