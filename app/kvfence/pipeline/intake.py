"""The steps before the cache: parse, authorize, sanitize."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import orjson

from kvfence.errors import BadRequestError
from kvfence.pipeline.exchange import Exchange
from kvfence.protocol.api import Api
from kvfence.protocol.bodies import body_cost
from kvfence.protocol.call import Call, parse_call
from kvfence.protocol.json_size import JsonSize
from kvfence.protocol.shapes import missing
from kvfence.sanitize.sanitizer import Report, Sanitizer
from kvfence.sanitize.substitutions import Substitutions
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.tenancy.memory import Reservation
from kvfence.tenancy.offload import INLINE_BYTES
from kvfence.tenancy.scope import Scope
from kvfence.upstream.fleet import Fleet
from kvfence.upstream.media_hosts import require_allowed_hosts
from kvfence.upstream.routing import Upstream
from kvfence.upstream.survey import Survey

_MAX_NAME_BYTES = 128


class Vetted(NamedTuple):
    """A request that may go on, and where."""

    call: Call
    upstream: Upstream
    sanitizer: Sanitizer
    substitutions: Substitutions
    scope: Scope
    id_of: Callable[[bytes], str]
    entry_ids: list[str]
    prompt_tokens: int
    """An estimate."""
    answer_tokens: int
    """The most that the answer is expected to have."""
    size: int
    memory: Reservation
    cost_once_sent: int
    """The memory of what is kept of the body after that."""


async def take_in(exchange: Exchange, api: Api, raw: bytearray, memory: Reservation, fleet: Fleet) -> Vetted:
    """Empties `raw` once it is parsed."""
    offloader, size = exchange.tenant.offloader, len(raw)
    cost = body_cost(raw) if size <= INLINE_BYTES else await offloader.in_thread(lambda: body_cost(raw))
    await memory.hold("body", cost)
    call = await offloader.run(size, lambda: parse(exchange, api, raw))
    raw.clear()
    if "model" not in call.body:
        call.body["model"] = await _only_model(exchange, fleet)
    upstream = authorize(exchange, call)
    survey = await fleet.survey_of(upstream)
    if not exchange.tenant.lists_models:
        exchange.tenant.require_model(call.alias or call.model, await survey.is_adapter(call.model))
    return await offloader.run(size, lambda: vet(exchange, call, upstream, survey, size, memory))


def parse(exchange: Exchange, api: Api, raw: bytes | bytearray) -> Call:
    call = parse_call(api, raw, exchange.tenant.sanitize_policy.extra_fields, exchange.headers)
    if call.reading.dropped:
        shown = [quote(name, safe="[]=")[:_MAX_NAME_BYTES] for name in call.reading.dropped]
        exchange.responder.headers["x-kvfence-dropped"] = ", ".join(shown)
    return call


async def _only_model(exchange: Exchange, fleet: Fleet) -> str:
    router, tenant = exchange.snapshot.router, exchange.tenant
    usable = {}
    for upstream in router.open_to(tenant):
        survey = await fleet.survey_of(upstream)
        for name in (*upstream.policy.aliases, *survey.models):
            model = upstream.policy.aliases.get(name, name)
            if tenant.may_use(name, await survey.is_adapter(model)) and router.find(tenant, name) is upstream:
                usable[upstream.name, model] = name
    if len(usable) != 1:
        missing("model")
    return usable.popitem()[1]


def authorize(exchange: Exchange, call: Call) -> Upstream:
    exchange.record.model = call.model
    upstream = exchange.snapshot.router.route(exchange.tenant, call.model)
    exchange.record.upstream = upstream.name
    if engines_name := upstream.policy.aliases.get(call.model):
        call.rename_model(engines_name)
    return upstream


def vet(exchange: Exchange, call: Call, upstream: Upstream, survey: Survey, size: int, memory: Reservation) -> Vetted:
    policy, rulebook = exchange.tenant.sanitize_policy, exchange.snapshot.rulebook
    require_allowed_hosts(call.reading.media, policy.media_hosts)
    _require_droppable(call, survey, policy.unknown_fields == "reject")
    configured = rulebook.sanitizer(policy, upstream.vocabulary)
    learnt = survey.vocabulary(call.model)
    sanitizer = rulebook.sanitizer(policy, learnt) if learnt else configured
    report = _sanitize(exchange, call, sanitizer)
    scope = exchange.identity.scope(call.api.end_user(call.body), call.client_salts)
    # An edited request is never cached, so keys need not depend on what this gateway has learnt so far.
    id_of = partial(scope.entry_id, *upstream.identity, call.api.route.encode(), configured.fingerprint)
    return Vetted(
        call,
        upstream,
        sanitizer,
        report.substitutions,
        scope,
        id_of,
        entry_ids=[id_of(unit) for unit in call.keyed_units()],
        prompt_tokens=report.estimated_tokens + estimate_tokens(call.added_text),
        answer_tokens=call.api.answer_tokens(call.body),
        size=size,
        memory=memory,
        cost_once_sent=_cost_once_sent(call, report) if size > INLINE_BYTES else 0,
    )


def _cost_once_sent(call: Call, report: Report) -> int:
    kept = orjson.dumps({name: value for name, value in call.body.items() if name not in call.api.conversation})
    removed = sum(map(sys.getsizeof, report.substitutions.originals.values()))
    return 2 * len(kept) + JsonSize().feed(kept).parsed_bytes + removed


def _require_droppable(call: Call, survey: Survey, rejects_all: bool) -> None:
    for field in call.reading.unknown:
        if rejects_all or survey.would_read(call.api.route, field):
            path, why = field.spot.path, "" if rejects_all else ", and the engine would act on it"
            remedy = f"Leave it out, or ask the operator to list '{field.spot.pattern}' in extra_fields."
            raise BadRequestError("unknown_field", f"'{path}' is not a field that kvfence knows{why}. {remedy}", path)


def _sanitize(exchange: Exchange, call: Call, sanitizer: Sanitizer) -> Report:
    report = sanitizer.clean(call.reading)
    exchange.record.findings = report.findings
    if report.rules:
        exchange.responder.headers["x-kvfence-findings"] = ", ".join(report.rules)
    report.require_unblocked()
    if system_prompt := exchange.tenant.sanitize_policy.system_prompt:
        call.pin(system_prompt)
    return report
