"""The steps that need no I/O: parse, authorize, sanitize."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from kvfence.pipeline.exchange import Exchange
from kvfence.protocol.api import Api
from kvfence.protocol.call import Call, parse_call
from kvfence.sanitize.sanitizer import Sanitizer
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.tenancy.scope import Scope
from kvfence.upstream.media_hosts import require_allowed_hosts
from kvfence.upstream.routing import Upstream

MAX_DROPPED_NAMES = 16
_MAX_NAME_BYTES = 128


class Vetted(NamedTuple):
    """A request that may go on, and where."""

    call: Call
    upstream: Upstream
    sanitizer: Sanitizer
    scope: Scope
    id_of: Callable[[bytes], str]
    entry_ids: list[str]
    prompt_tokens: int
    """An estimate."""
    size: int


def take_in(exchange: Exchange, api: Api, raw: bytes) -> Vetted:
    call = _parse(exchange, api, raw)
    upstream = _authorize(exchange, call)
    sanitizer, prompt_tokens = _sanitize(exchange, call, upstream)
    scope = exchange.identity.scope(api.end_user(call.body), call.client_salts)
    id_of = partial(scope.entry_id, *upstream.identity, api.route.encode(), sanitizer.fingerprint)
    return Vetted(
        call, upstream, sanitizer, scope, id_of, [id_of(unit) for unit in call.keyed_units()], prompt_tokens, len(raw)
    )


def _parse(exchange: Exchange, api: Api, raw: bytes) -> Call:
    policy = exchange.tenant.sanitize_policy
    call = parse_call(api, raw, policy.extra_fields, policy.unknown_fields == "reject", exchange.headers)
    exchange.record.model = call.model
    if call.reading.unknown:
        names = list(dict.fromkeys(re.sub(r"\[\d+\]", "[]", path) for path in call.reading.unknown))
        shown = [quote(name, safe="[]")[:_MAX_NAME_BYTES] for name in names[:MAX_DROPPED_NAMES]]
        exchange.responder.headers["x-kvfence-dropped"] = ", ".join(shown)
    return call


def _authorize(exchange: Exchange, call: Call) -> Upstream:
    upstream = exchange.snapshot.router.route(exchange.tenant, call.model)
    exchange.record.upstream = upstream.name
    require_allowed_hosts(call.reading.media, exchange.tenant.sanitize_policy.media_hosts)
    return upstream


def _sanitize(exchange: Exchange, call: Call, upstream: Upstream) -> tuple[Sanitizer, int]:
    policy = exchange.tenant.sanitize_policy
    sanitizer = exchange.snapshot.rulebook.sanitizer(policy, upstream.vocabulary)
    report = sanitizer.clean(call.reading)
    exchange.record.findings = report.findings
    if report.rules:
        exchange.responder.headers["x-kvfence-findings"] = ", ".join(report.rules)
    report.require_unblocked()
    if policy.system_prompt:
        call.pin(policy.system_prompt)
    return sanitizer, report.estimated_tokens + estimate_tokens(call.added_text)
