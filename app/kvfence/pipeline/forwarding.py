"""Takes a miss to the engine: queue, isolate, forward."""

import time
from contextlib import AbstractAsyncContextManager
from functools import partial

from kvfence.cache.responses import Lookup
from kvfence.errors import RequestError, UpstreamError
from kvfence.limits.queue import Queues, Turn
from kvfence.limits.ticket import Ticket
from kvfence.pipeline.answer import Answer
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import Vetted
from kvfence.pipeline.plain_reply import PlainReply
from kvfence.pipeline.streamed_reply import StreamedReply
from kvfence.protocol.api import Usage
from kvfence.store.contract import Clock
from kvfence.tenancy.assertions import ASSERTION_HEADER, Signer
from kvfence.tenancy.tenant import Tenant
from kvfence.upstream.fence import Fenced
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.isolation import Outbound
from kvfence.upstream.media import tag_images
from kvfence.upstream.routing import Upstream


class Forwarder:
    def __init__(self, fleet: Fleet, queues: Queues, signer: Signer, clock: Clock) -> None:
        self._fleet = fleet
        self._queues = queues
        self._signer = signer
        self._clock = clock

    def turn(self, tenant: Tenant, upstream: Upstream, tokens: int) -> AbstractAsyncContextManager[Turn]:
        return self._queues.turn(upstream.name, upstream.policy.max_concurrency, tenant, tokens)

    async def forward(self, exchange: Exchange, request: Vetted, lookup: Lookup, ticket: Ticket) -> Answer:
        record, measures, left = exchange.record, exchange.record.measures, time.perf_counter()
        ticket.spent = 0
        try:
            async with self.turn(exchange.tenant, request.upstream, ticket.estimate) as turn:
                measures.queue_wait = turn.waited
                try:
                    return await self._call(exchange, request, lookup)
                finally:
                    ticket.spend(record.prompt_tokens, record.completion_tokens, record.estimated)
                    turn.tokens = turn.tokens if record.estimated else ticket.spent
        except RequestError as error:
            ticket.refused = not isinstance(error, UpstreamError) and record.upstream_status is None
            raise
        finally:
            measures.forwarded = left, time.perf_counter()
            measures.elsewhere += measures.forwarded[1] - left

    async def _call(self, exchange: Exchange, request: Vetted, lookup: Lookup) -> Answer:
        """However it ends, the audit record has the tokens that the engine used, or an estimate of them."""
        record, outbound = exchange.record, await self._outbound(exchange, request, lookup)
        try:
            async with self._fleet.open(request.upstream, outbound) as (reply, fenced):
                record.upstream_status = 200
                reader = StreamedReply if reply.is_stream and request.call.streamed else PlainReply
                answer = await reader(reply, exchange, request, fenced.body, lookup.will_keep).read()
        except RequestError as error:
            if record.upstream_status is None:
                record.upstream_status = error.upstream_status if isinstance(error, UpstreamError) else None
                # The engine did work for a call that timed out, and none for one that it never took.
                if error.status != 504 or (isinstance(error, UpstreamError) and error.never_sent):
                    record.note_usage(Usage())
            raise
        record.note_usage(answer.usage)
        return answer

    async def _outbound(self, exchange: Exchange, request: Vetted, lookup: Lookup) -> Outbound:
        call, salt = request.call, request.scope.engine_salt(lookup.generation, self._clock())
        offload = partial(exchange.tenant.offloader.run, request.size)
        if call.reading.media and not request.upstream.policy.dedicated_to:
            await offload(lambda: tag_images(call.reading.media, salt))

        def signed(fenced: Fenced, upstream: Upstream) -> Fenced:
            if not upstream.policy.assert_tenant:
                return fenced
            user = call.api.end_user(call.body)
            token = self._signer.sign(exchange.identity, upstream.name, exchange.record.request_id, user)
            return fenced.with_secret_header(ASSERTION_HEADER, token)

        def on_send() -> None:
            exchange.record.note_usage(Usage().or_estimate(request.prompt_tokens, 0))

        def on_release(payload_bytes: int) -> None:
            request.memory.shrink("body", request.cost_once_sent + payload_bytes)

        return Outbound(call, lookup.missing, request.scope.namespace, salt, signed, offload, on_send, on_release)
