"""The order of the steps."""

from collections.abc import Sequence
from functools import partial

import orjson

from kvfence.cache.outcome import Outcome, Reason, cache_status
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.rules import CacheControl, why_bypass
from kvfence.cache.semantic.finder import SemanticFinder
from kvfence.errors import RequestError
from kvfence.limits.ticket import Ticket
from kvfence.pipeline.admission import Admitter
from kvfence.pipeline.answer import REPLY_COPIES, REPLY_WAIT_SECONDS, Answer
from kvfence.pipeline.exchange import Exchange, RequestBody
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.intake import Vetted, take_in
from kvfence.pipeline.restoring import RestoringResponder, restorer_for
from kvfence.protocol.api import Api, Usage
from kvfence.protocol.json_pieces import PIECE_BYTES
from kvfence.protocol.json_size import JsonSize
from kvfence.store.contract import Store
from kvfence.telemetry.reporter import Reporter
from kvfence.tenancy.memory import WAIT_SECONDS, MemoryBudget, Reservation
from kvfence.tenancy.scope import Scope
from kvfence.upstream.client import ShapeChecked
from kvfence.upstream.fleet import Fleet


class Pipeline:
    def __init__(
        self,
        store: Store,
        cache: ResponseCache,
        semantic: SemanticFinder,
        fleet: Fleet,
        forwarder: Forwarder,
        reporter: Reporter,
        budget: MemoryBudget,
    ) -> None:
        self._budget = budget
        self._store = store
        self._cache = cache
        self._admitter = Admitter(cache)
        self._semantic = semantic
        self._fleet = fleet
        self._forwarder = forwarder
        self._reporter = reporter

    async def serve(self, exchange: Exchange, api: Api, body: RequestBody) -> None:
        with self._budget.reservation(exchange.tenant.id) as memory:
            request, ticket = await self._take_in(exchange, api, body, memory)
            if restorer := restorer_for(request):
                exchange = exchange._replace(responder=RestoringResponder(exchange.responder, request, restorer))
            reply, is_ending = await self._reply(exchange, request, ticket)
            memory.shrink("reply", len(reply))
            if request.call.streamed:
                await exchange.responder.send_events(reply, last=True)
            elif is_ending:
                await exchange.responder.send_json_part(reply, last=True)
            else:
                await exchange.responder.send_json(reply)

    async def _take_in(
        self, exchange: Exchange, api: Api, body: RequestBody, memory: Reservation
    ) -> tuple[Vetted, Ticket]:
        scope = Scope(exchange.tenant)
        ticket = Ticket(self._store, scope, exchange.record.request_id)
        try:
            await self._admitter.count_before_read(scope, ticket, body.size)
            request = await take_in(exchange, api, await body.read(memory), memory, self._fleet)
        except RequestError:
            await self._admitter.refund(scope, ticket)
            raise
        ticket.price(request.prompt_tokens, request.answer_tokens)
        return request, ticket

    async def _reply(self, exchange: Exchange, request: Vetted, ticket: Ticket) -> tuple[bytes, bool]:
        """What is left to send, and whether that is only the end of a reply that has been relayed."""
        control = CacheControl.parse(exchange.headers.get("cache-control"))
        bypass = why_bypass(request.scope, request.call, flagged=bool(exchange.record.findings))
        lookup = Lookup.of(request.scope, request.entry_ids, control, bypass)
        lookup.memory = request.memory
        try:
            await self._look_up(exchange, request, lookup, ticket)
            answer = None if lookup.outcome is Outcome.HIT else await self._fetch(exchange, request, lookup, ticket)
        finally:
            await self._cache.settle(lookup, ticket.settlement())
        if answer is None:
            return await self._hit(exchange, request, lookup), False
        if answer.ending is not None:
            return answer.ending, True
        return (await self._render(request, lookup, answer.units))[0], False

    async def _look_up(self, exchange: Exchange, request: Vetted, lookup: Lookup, ticket: Ticket) -> None:
        record, headers = exchange.record, exchange.responder.headers
        await self._admitter.admit(lookup, ticket, request.call.streamed)
        turn = partial(self._forwarder.turn, exchange.tenant)
        await self._semantic.look_up(lookup, request.call, request.id_of, exchange.snapshot.semantic, turn)
        record.cache, record.cache_reason = lookup.outcome, lookup.reason
        record.measures.elsewhere += ticket.waited
        headers.update(ticket.headers())
        headers["cache-status"] = cache_status(lookup.outcome, lookup.reason)
        if lookup.reason is Reason.BROKEN_SEAL:
            self._reporter.broken_seal(record)
        if lookup.outcome is Outcome.HIT:
            ticket.spent = 0
        elif lookup.control.only_if_cached:
            raise RequestError(504, "not_cached", "No answer is cached, and Cache-Control says only-if-cached.")

    async def _fetch(self, exchange: Exchange, request: Vetted, lookup: Lookup, ticket: Ticket) -> Answer:
        record = exchange.record
        if lookup.will_keep:
            record.cache_reason = lookup.reason or Reason.INCOMPLETE  # stands if the call breaks off
        if request.call.streamed:
            exchange.responder.keep_alive()
        answer = await self._forwarder.forward(exchange, request, lookup, ticket)
        if lookup.will_keep:
            if answer.flaw:
                lookup.reason = answer.flaw
            else:
                await self._cache.keep(lookup, answer.units, record.request_id, ticket.settlement())
            record.cache_reason, record.measures.evicted = lookup.reason, lookup.evicted
        return answer

    async def _hit(self, exchange: Exchange, request: Vetted, lookup: Lookup) -> bytes:
        oldest = min(lookup.entries.values(), key=lambda entry: entry.written)
        exchange.responder.headers["age"] = str(int(self._cache.age_of(oldest)))
        exchange.record.stored_by = oldest.stored_by
        reply, usage = await self._render(request, lookup, ())
        exchange.record.note_usage(usage._replace(cached_tokens=None))
        return reply

    async def _render(self, request: Vetted, lookup: Lookup, fresh: Sequence[bytes]) -> tuple[bytes, Usage]:
        call, units, offloader = request.call, lookup.filled_with(fresh), request.scope.offloader

        def rendered() -> tuple[bytes, Usage]:
            whole = call.api.join(units)
            if lookup.entries:
                call.api.renew(whole, call.body, self._cache.clock())
            return call.api.replay(whole, call.body) if call.streamed else orjson.dumps(whole), call.api.usage(whole)

        if (size := sum(map(len, units))) > PIECE_BYTES:
            # Units are parsed one at a time.
            parsed = await offloader.in_thread(lambda: JsonSize().feed(max(units, key=len)).parsed_bytes)
            await request.memory.hold(
                "reply", REPLY_COPIES * size + parsed, REPLY_WAIT_SECONDS if fresh else WAIT_SECONDS
            )
        with ShapeChecked():
            return await offloader.run(size, rendered)
