"""The order of the steps."""

from functools import partial

import orjson

from kvfence.cache.outcome import Outcome, Reason, cache_status
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.rules import CacheControl, why_bypass
from kvfence.cache.semantic.finder import SemanticFinder
from kvfence.errors import RequestError
from kvfence.limits.ticket import Ticket
from kvfence.pipeline.admission import Admitter
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.forwarding import Forwarder
from kvfence.pipeline.intake import Vetted, take_in
from kvfence.pipeline.relay import Answer
from kvfence.pipeline.restoring import RestoringResponder
from kvfence.protocol.api import Api, Usage
from kvfence.protocol.call import Call
from kvfence.sanitize.restoring import Restorer
from kvfence.store.contract import Store
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.reporter import Reporter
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
    ) -> None:
        self._store = store
        self._cache = cache
        self._admitter = Admitter(cache)
        self._semantic = semantic
        self._fleet = fleet
        self._forwarder = forwarder
        self._reporter = reporter

    async def serve(self, exchange: Exchange, api: Api, raw: bytes) -> None:
        request = await take_in(exchange, api, raw, self._fleet)
        exchange = _restoring(exchange, request)
        lookup, ticket = self._open(exchange, request)
        try:
            await self._look_up(exchange, request, lookup, ticket)
            answer = None if lookup.outcome is Outcome.HIT else await self._fetch(exchange, request, lookup, ticket)
        finally:
            await self._cache.settle(lookup, ticket.settlement())
        if answer is None:
            await self._deliver_hit(exchange, request.call, lookup)
        else:
            await self._deliver(exchange, request.call, lookup, answer)

    def _open(self, exchange: Exchange, request: Vetted) -> tuple[Lookup, Ticket]:
        call, scope = request.call, request.scope
        control = CacheControl.parse(exchange.headers.get("cache-control"))
        bypass = why_bypass(scope, call, flagged=bool(exchange.record.findings))
        ticket = Ticket(
            self._store, scope, exchange.record.request_id, request.prompt_tokens, call.api.answer_tokens(call.body)
        )
        return Lookup.of(scope, request.entry_ids, control, bypass), ticket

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
        _note_usage(record, answer.usage)
        if lookup.will_keep:
            if objection := answer.flaw or await _vet(exchange, request, answer):
                lookup.reason = objection
            else:
                await self._cache.keep(lookup, answer.units, record.request_id, ticket.settlement())
            record.cache_reason, record.measures.evicted = lookup.reason, lookup.evicted
        return answer

    async def _deliver_hit(self, exchange: Exchange, call: Call, lookup: Lookup) -> None:
        oldest = min(lookup.entries.values(), key=lambda entry: entry.written)
        exchange.responder.headers["age"] = str(int(self._cache.age_of(oldest)))
        exchange.record.stored_by = oldest.stored_by
        _note_usage(exchange.record, await self._send_whole(exchange, call, lookup, []))

    async def _deliver(self, exchange: Exchange, call: Call, lookup: Lookup, answer: Answer) -> None:
        if answer.last_events is None:
            await self._send_whole(exchange, call, lookup, answer.units)
        else:
            await exchange.responder.send_events(answer.last_events, last=True)

    async def _send_whole(self, exchange: Exchange, call: Call, lookup: Lookup, fresh: list[bytes]) -> Usage:
        units = lookup.filled_with(fresh)

        def rendered() -> tuple[bytes, Usage]:
            with ShapeChecked():
                whole = call.api.join(units)
                if lookup.entries:
                    call.api.renew(whole, call.body, self._cache.clock())
                return call.api.replay(whole, call.body) if call.streamed else orjson.dumps(whole), call.api.usage(
                    whole
                )

        reply, usage = await exchange.tenant.offloader.run(sum(map(len, units)), rendered)
        await (
            exchange.responder.send_events(reply, last=True) if call.streamed else exchange.responder.send_json(reply)
        )
        return usage


def _restoring(exchange: Exchange, request: Vetted) -> Exchange:
    if not request.substitutions.any_made:
        return exchange
    api = request.call.api
    restorer = Restorer(request.substitutions, api.answers_in_json(request.call.body))
    return exchange._replace(responder=RestoringResponder(exchange.responder, api, restorer, exchange.tenant.offloader))


async def _vet(exchange: Exchange, request: Vetted, answer: Answer) -> Reason | None:
    """Why an answer that is about to be stored must not be."""

    def objection() -> Reason | None:
        api = request.call.api
        if not api.is_well_formed(answer.whole):
            return Reason.MALFORMED
        return None if request.sanitizer.is_clean_answer(api.spoken(answer.whole)) else Reason.UNSAFE_ANSWER

    return await exchange.tenant.offloader.run(sum(map(len, answer.units)), objection)


def _note_usage(record: AuditRecord, usage: Usage) -> None:
    record.prompt_tokens, record.completion_tokens = usage.prompt_tokens, usage.completion_tokens
