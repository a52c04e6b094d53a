"""The steps that take a miss to the engine: queue and forward. `upstream/isolation.py` has the step between."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from kvfence.auth.assertions import ASSERTION_HEADER, Signer
from kvfence.auth.tenant import Tenant
from kvfence.cache.lookup import Lookup
from kvfence.errors import RequestError
from kvfence.limits.queue import Slot, UpstreamQueues
from kvfence.limits.quota import QuotaLease
from kvfence.pipeline.answer import Answer
from kvfence.pipeline.context import RequestContext, Responder
from kvfence.pipeline.intake import PreparedRequest
from kvfence.pipeline.marker_removal import MarkerRemover
from kvfence.pipeline.plain_reply import PlainReply
from kvfence.pipeline.results import UpstreamCall
from kvfence.pipeline.streamed_reply import StreamedReply
from kvfence.resources.cpu import copying
from kvfence.store.contract import Clock
from kvfence.upstream.attempt import Attempt
from kvfence.upstream.fence import IsolatedRequest
from kvfence.upstream.isolation import OutboundRequest
from kvfence.upstream.routing import Upstream


class Forwarder:
    def __init__(self, queues: UpstreamQueues, signer: Signer, clock: Clock) -> None:
        self._queues = queues
        self._signer = signer
        self._clock = clock

    def slot(self, tenant: Tenant, upstream: Upstream, tokens: int) -> AbstractAsyncContextManager[Slot]:
        return self._queues.slot(upstream.name, upstream.policy.max_concurrency, tenant, tokens)

    @asynccontextmanager
    async def queue(
        self, context: RequestContext, request: PreparedRequest, reservation: QuotaLease, upstream_call: UpstreamCall
    ) -> AsyncIterator[None]:
        """Holds a slot of the upstream for the block. However the block ends, what the engine used is charged."""
        if request.call.streamed:
            context.responder.keep_alive()
        try:
            async with self.slot(
                context.tenant, request.upstream, request.prompt_tokens + request.answer_tokens
            ) as slot:
                upstream_call.queue_seconds = slot.waited
                try:
                    yield
                except RequestError as error:
                    upstream_call.on_error(error)
                    raise
                finally:
                    usage = upstream_call.usage
                    reservation.charge(usage, upstream_call.is_abandoned)
                    slot.tokens = slot.tokens if usage.estimated else usage.total_tokens
        finally:
            upstream_call.ended_at = time.perf_counter()

    def outbound(self, context: RequestContext, request: PreparedRequest, lookup: Lookup) -> OutboundRequest:
        """Pairs the call with its scope's salt. The isolate step puts that where each engine reads it."""
        call, salt = request.call, lookup.engine_salt(self._clock())
        # Fencing an image scans it, and fencing text only copies it.
        offload = partial(context.tenant.offloader.run, call.size if call.content.media else copying(call.memory_cost))

        def signed(isolated: IsolatedRequest, upstream: Upstream) -> IsolatedRequest:
            if not upstream.policy.assert_tenant:
                return isolated
            user = next(iter(call.api.end_users(call.body)), None)
            token = self._signer.sign(context.identity, upstream.name, context.request_id, user)
            return isolated.with_secret_header(ASSERTION_HEADER, token)

        return OutboundRequest(call, lookup.missing, request.scope.namespace, salt, signed, offload)


async def forward(
    attempt: Attempt,
    isolated: IsolatedRequest,
    request: PreparedRequest,
    lookup: Lookup,
    responder: Responder,
    upstream_call: UpstreamCall,
) -> Answer:
    """Sends the request and reads the reply. A stream, or a reply too large to store, is relayed as it comes."""

    def release_body() -> None:
        attempt.rule_out_retry()
        request.call.forget_conversation(isolated.body)
        request.memory.shrink("body", request.cost_once_sent + len(isolated.payload))

    release_timer = asyncio.get_running_loop().call_later(attempt.retry_window_seconds, release_body)
    try:
        async with attempt.open(isolated, upstream_call.delivery) as reply:
            upstream_call.status, isolated.payload = 200, b""
            release_timer.cancel()
            release_body()
            reader = StreamedReply if reply.is_stream and request.call.streamed else PlainReply
            remover = MarkerRemover(isolated.marker) if isolated.marker else None
            answer = await reader(
                reply, responder, request, isolated.body, lookup.will_store, upstream_call, remover
            ).read()
            upstream_call.is_read = True
            return answer
    finally:
        release_timer.cancel()
