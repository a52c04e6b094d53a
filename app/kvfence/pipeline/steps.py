"""The order of the steps."""

import orjson

from kvfence.cache.outcome import Outcome, Reason, cache_status
from kvfence.cache.responses import Lookup, ResponseCache
from kvfence.cache.rules import CacheControl, why_bypass
from kvfence.cache.semantic.finder import SemanticFinder
from kvfence.errors import RequestError
from kvfence.pipeline.exchange import Exchange
from kvfence.pipeline.intake import Vetted, take_in
from kvfence.pipeline.relay import Answer, read_answer
from kvfence.protocol.api import Api, Usage
from kvfence.protocol.call import Call
from kvfence.store.contract import Clock
from kvfence.telemetry.audit import AuditRecord
from kvfence.telemetry.reporter import Reporter
from kvfence.tenancy.assertions import ASSERTION_HEADER, Signer
from kvfence.upstream.fence import fence
from kvfence.upstream.fleet import Fleet


class Pipeline:
    def __init__(
        self,
        cache: ResponseCache,
        semantic: SemanticFinder,
        fleet: Fleet,
        signer: Signer,
        clock: Clock,
        reporter: Reporter,
    ) -> None:
        self._cache = cache
        self._semantic = semantic
        self._fleet = fleet
        self._signer = signer
        self._clock = clock
        self._reporter = reporter

    async def serve(self, exchange: Exchange, api: Api, raw: bytes) -> None:
        request = await exchange.tenant.offloader.run(len(raw), lambda: take_in(exchange, api, raw))
        lookup = await self._look_up(exchange, request)
        if lookup.outcome is Outcome.HIT:
            return await self._deliver_hit(exchange, request.call, lookup)
        answer = await self._forward(exchange, request, lookup)
        await self._keep(exchange, request, lookup, answer)
        await self._deliver(exchange, request.call, lookup, answer)

    async def _look_up(self, exchange: Exchange, request: Vetted) -> Lookup:
        record = exchange.record
        control = CacheControl.parse(exchange.headers.get("cache-control"))
        bypass = why_bypass(request.scope, request.call, flagged=bool(record.findings))
        lookup = await self._cache.look_up(request.scope, request.entry_ids, control, bypass)
        await self._semantic.look_up(lookup, request.call, request.id_of, exchange.snapshot.embedder)
        record.cache, record.cache_reason = lookup.outcome, lookup.reason
        exchange.responder.headers["cache-status"] = cache_status(lookup.outcome, lookup.reason)
        if lookup.reason is Reason.BROKEN_SEAL:
            self._reporter.broken_seal(record)
        if control.only_if_cached and lookup.outcome is not Outcome.HIT:
            raise RequestError(504, "not_cached", "No answer is cached, and Cache-Control says only-if-cached.")
        return lookup

    async def _forward(self, exchange: Exchange, request: Vetted, lookup: Lookup) -> Answer:
        upstream = request.upstream
        salt = request.scope.engine_salt(lookup.generation, self._clock())
        fenced = fence(request.call, lookup.missing, upstream.engine, salt)
        if upstream.policy.assert_tenant:
            user = request.call.api.end_user(request.call.body)
            token = self._signer.sign(exchange.identity, upstream.name, exchange.record.request_id, user)
            fenced = fenced.with_secret_header(ASSERTION_HEADER, token)
        if lookup.will_keep:
            exchange.record.cache_reason = lookup.reason or Reason.INCOMPLETE  # stands if the call breaks off
        async with self._fleet.open(upstream, request.call, fenced) as reply:
            answer = await read_answer(reply, request.call, fenced.body, exchange)
        _note_usage(exchange.record, answer.usage)
        return answer

    async def _keep(self, exchange: Exchange, request: Vetted, lookup: Lookup, answer: Answer) -> None:
        if not lookup.will_keep:
            return
        if objection := await self._objection_to(exchange, request, answer):
            lookup.reason = objection
        else:
            await self._cache.keep(lookup, answer.units, exchange.record.request_id)
        exchange.record.cache_reason = lookup.reason

    async def _objection_to(self, exchange: Exchange, request: Vetted, answer: Answer) -> Reason | None:
        if answer.too_large:
            return Reason.TOO_LARGE
        if not answer.complete:
            return Reason.INCOMPLETE
        size = sum(map(len, answer.spoken))
        clean = await exchange.tenant.offloader.run(size, lambda: request.sanitizer.is_clean_answer(answer.spoken))
        return None if clean else Reason.UNSAFE_ANSWER

    async def _deliver_hit(self, exchange: Exchange, call: Call, lookup: Lookup) -> None:
        oldest = min(lookup.entries.values(), key=lambda entry: entry.written)
        exchange.responder.headers["age"] = str(int(self._cache.age_of(oldest)))
        exchange.record.stored_by = oldest.stored_by
        _note_usage(exchange.record, await _send_whole(exchange, call, lookup.filled_with([])))

    async def _deliver(self, exchange: Exchange, call: Call, lookup: Lookup, answer: Answer) -> None:
        if answer.last_events is None:
            await _send_whole(exchange, call, lookup.filled_with(answer.units))
        else:
            await exchange.responder.send_events(answer.last_events, last=True)


async def _send_whole(exchange: Exchange, call: Call, units: list[bytes]) -> Usage:
    whole, usage = await exchange.tenant.offloader.run(sum(map(len, units)), lambda: call.api.join(units))
    if call.streamed:
        await exchange.responder.send_events(call.api.replay(orjson.loads(whole), call.body), last=True)
    else:
        await exchange.responder.send_json(whole)
    return usage


def _note_usage(record: AuditRecord, usage: Usage) -> None:
    record.prompt_tokens, record.completion_tokens = usage.prompt_tokens, usage.completion_tokens
