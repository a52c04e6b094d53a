"""Takes a miss to the engine: queue, isolate, forward."""

import time
from contextlib import AbstractAsyncContextManager

from kvfence.cache.responses import Lookup
from kvfence.errors import RequestError, UpstreamError
from kvfence.limits.queue import Queues, Turn
from kvfence.limits.ticket import Ticket
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import Vetted
from kvfence.pipeline.relay import Answer, read_answer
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
        reserved, ticket.spent, left = ticket.spent, 0, time.perf_counter()
        upstream, tenant, began = request.upstream, exchange.tenant, False
        try:
            async with self.turn(tenant, upstream, ticket.estimate) as turn:
                exchange.record.measures.queue_wait = turn.waited
                outbound, ticket.spent = await self._outbound(exchange, request, lookup), reserved
                async with self._fleet.open(upstream, outbound) as (reply, fenced):
                    began, exchange.record.upstream_status = True, 200
                    answer = await read_answer(reply, request.call, fenced.body, exchange, ticket)
                if answer.usage.prompt_tokens is not None:
                    ticket.spent = turn.tokens = answer.usage.prompt_tokens + (answer.usage.completion_tokens or 0)
        except RequestError as error:
            ticket.refused = not isinstance(error, UpstreamError)
            if isinstance(error, UpstreamError) and not began:
                exchange.record.upstream_status = error.upstream_status
            # The engine did work for a call that timed out, and none for one that it never took.
            if not began and error.status != 504:
                ticket.spent = 0
            raise
        finally:
            measures = exchange.record.measures
            measures.forwarded = left, time.perf_counter()
            measures.elsewhere += measures.forwarded[1] - left
        return answer

    async def _outbound(self, exchange: Exchange, request: Vetted, lookup: Lookup) -> Outbound:
        call, salt = request.call, request.scope.engine_salt(lookup.generation, self._clock())
        if call.reading.media and not request.upstream.policy.dedicated_to:
            await exchange.tenant.offloader.run(request.size, lambda: tag_images(call.reading.media, salt))

        def signed(fenced: Fenced, upstream: Upstream) -> Fenced:
            if not upstream.policy.assert_tenant:
                return fenced
            user = call.api.end_user(call.body)
            token = self._signer.sign(exchange.identity, upstream.name, exchange.record.request_id, user)
            return fenced.with_secret_header(ASSERTION_HEADER, token)

        return Outbound(call, lookup.missing, request.scope.namespace, salt, signed)
