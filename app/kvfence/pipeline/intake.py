"""The steps before the cache: parse, route, authorize, sanitize and prepare."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import orjson

from kvfence.apis.base import Api
from kvfence.apis.bodies import BODY_COPIES, JsonSize, body_cost
from kvfence.apis.call import ApiCall, parse_call
from kvfence.apis.shapes import missing
from kvfence.auth.scope import Scope
from kvfence.cache.lookup import CacheReason, why_bypass
from kvfence.errors import BadRequestError
from kvfence.pipeline.context import RequestContext
from kvfence.pipeline.results import Sanitized
from kvfence.resources.cpu import INLINE_BYTES, copying
from kvfence.resources.memory import MemoryLease
from kvfence.sanitize.clean_passages import CleanPassages
from kvfence.sanitize.sanitizer import Sanitizer, SanitizerReport, Unscanned
from kvfence.sanitize.substitutions import Substitutions
from kvfence.sanitize.vocabulary import estimate_tokens
from kvfence.store.contract import Store
from kvfence.upstream.discovery import EngineDiscovery
from kvfence.upstream.media import require_allowed_hosts
from kvfence.upstream.pool import UpstreamPool
from kvfence.upstream.routing import Upstream


class PreparedRequest(NamedTuple):
    """A request that has passed every check, with what the later steps need to know of it."""

    call: ApiCall
    upstream: Upstream
    sanitizer: Sanitizer
    substitutions: Substitutions
    bypass: CacheReason | None
    scope: Scope
    id_of: Callable[[bytes], str]
    entry_ids: list[str]
    """There is one for each unit. They are empty if the request bypasses the cache."""
    prompt_tokens: int
    """This is an estimate."""
    answer_tokens: int
    """The answer is expected to have no more than this."""
    memory: MemoryLease
    cost_once_sent: int
    """This much memory is still held for the body after it has been sent."""


async def parse(context: RequestContext, api: Api, raw: bytearray, memory: MemoryLease, pool: UpstreamPool) -> ApiCall:
    """Empties `raw` once it is parsed."""
    offloader, extra_fields = context.tenant.offloader, context.tenant.sanitize_policy.extra_fields
    least = BODY_COPIES * len(raw)
    cost = body_cost(raw) if len(raw) <= INLINE_BYTES else await offloader.run(copying(least), lambda: body_cost(raw))
    await memory.hold("body", cost)
    call = await offloader.run(copying(cost), lambda: parse_call(api, raw, extra_fields, context.headers))
    call.memory_cost = cost
    raw.clear()
    if "model" not in call.body:
        call.body["model"] = await _only_model(context, pool)
    return call


async def _only_model(context: RequestContext, pool: UpstreamPool) -> str:
    router, tenant = context.snapshot.router, context.tenant
    usable = {}
    for upstream in router.open_to(tenant):
        await (discovery := pool.discovery_of(upstream)).ready()
        for name in (*upstream.policy.aliases, *discovery.models):
            model = upstream.policy.aliases.get(name, name)
            if tenant.may_use(name, await discovery.is_adapter(model)) and router.find(tenant, name) is upstream:
                usable[upstream.name, model] = name
    if len(usable) != 1:
        missing("model")
    return usable.popitem()[1]


def route(context: RequestContext, call: ApiCall) -> Upstream:
    upstream = context.snapshot.router.route(context.tenant, call.model)
    if engine_model := upstream.policy.aliases.get(call.model):
        call.rename_model(engine_model)
    return upstream


async def discover(context: RequestContext, call: ApiCall, discovery: EngineDiscovery, store: Store) -> None:
    """Waits a limited time for the first discovery, so that a conversation's first turn is edited like the rest.

    A request whose answer is stored does not wait. It needs no edit, since an edited request is never cached.
    """
    await discovery.weights.recalled.wait()
    weights = discovery.weights.key_of(call.model)
    upstream, scope, pinned = discovery.upstream, scope_of(context, call), replace(call, body=dict(call.body))
    rules = context.snapshot.sanitizers.sanitizer(context.tenant.sanitize_policy, upstream.vocabulary).fingerprint

    def entry_ids() -> list[str]:
        _pin(context, pinned)
        return list(map(_id_maker(scope, upstream, weights, call, rules), pinned.keyed_units()))

    if not why_bypass(scope, False, call):
        ids = await context.tenant.offloader.run(copying(call.memory_cost), entry_ids)
        if (await store.begin(scope, ids, max_bytes=0)).withheld:
            return
    await discovery.ready()


def authorize(context: RequestContext, call: ApiCall, is_adapter: bool) -> None:
    """Routing has applied the tenant's list of models. A tenant with no list may use any model but an adapter."""
    if not context.tenant.lists_models:
        context.tenant.require_model(call.alias or call.model, is_adapter)


def scope_of(context: RequestContext, call: ApiCall) -> Scope:
    return context.identity.scope(call.api.end_users(call.body), call.client_salts)


async def sanitize(
    context: RequestContext, call: ApiCall, upstream: Upstream, discovery: EngineDiscovery, known: CleanPassages | None
) -> Sanitized:
    policy, sanitizers = context.tenant.sanitize_policy, context.snapshot.sanitizers
    configured, learnt = sanitizers.sanitizer(policy, upstream.vocabulary), discovery.vocabulary(call.model)
    sanitizer = sanitizers.sanitizer(policy, learnt) if learnt else configured

    def check_and_read() -> Unscanned:
        require_allowed_hosts(call.content.media, policy.media_hosts)
        _require_droppable(call, discovery, policy.unknown_fields == "reject")
        return sanitizer.unscanned(call.content, known)

    def scan(unscanned: Unscanned) -> Sanitized:
        report = sanitizer.scan(unscanned)
        spare = _spare_bytes(unscanned.texts, report) if call.size > INLINE_BYTES else 0
        # An edited request is never cached, so keys need not depend on what this gateway has learnt so far.
        return Sanitized(report, sanitizer, configured.fingerprint, spare)

    offloader, least = context.tenant.offloader, copying(call.memory_cost)
    if known is None:
        return await offloader.run(call.size, lambda: scan(check_and_read()))
    # Only what is new has to be scanned, so an agent's later turn is a small job.
    unscanned = await offloader.run(least, check_and_read)
    return await offloader.run(max(unscanned.size, least), lambda: scan(unscanned))


async def prepare(
    context: RequestContext,
    call: ApiCall,
    upstream: Upstream,
    scope: Scope,
    sanitized: Sanitized,
    memory: MemoryLease,
    weights: tuple[bytes, ...],
) -> PreparedRequest:
    """Refuses what the sanitizer has blocked, pins the tenant's system prompt, and derives the cache keys."""
    report = sanitized.report
    report.require_unblocked()

    def pin_and_key() -> PreparedRequest:
        _pin(context, call)
        bypass = why_bypass(scope, bool(report.findings), call)
        id_of = _id_maker(scope, upstream, weights, call, sanitized.fingerprint)
        return PreparedRequest(
            call,
            upstream,
            sanitized.sanitizer,
            report.substitutions,
            bypass,
            scope,
            id_of,
            entry_ids=[""] * call.count_units() if bypass else [id_of(unit) for unit in call.keyed_units()],
            prompt_tokens=report.estimated_tokens + estimate_tokens(call.added_text),
            answer_tokens=call.api.answer_tokens(call.body),
            memory=memory,
            cost_once_sent=_cost_once_sent(call, report) if call.size > INLINE_BYTES else 0,
        )

    # For a small body this is a few hashes, which are not worth a turn of their own.
    if call.size <= INLINE_BYTES:
        return pin_and_key()
    request = await context.tenant.offloader.run(copying(call.memory_cost), pin_and_key)
    memory.release("body", sanitized.spare_bytes)
    return request


def _pin(context: RequestContext, call: ApiCall) -> None:
    if system_prompt := context.tenant.sanitize_policy.system_prompt:
        call.pin(system_prompt)


def _id_maker(
    scope: Scope, upstream: Upstream, weights: tuple[bytes, ...], call: ApiCall, rules: bytes
) -> Callable[[bytes], str]:
    return partial(scope.entry_id, *upstream.identity, *weights, call.api.route.encode(), rules)


def _spare_bytes(texts: list[str], report: SanitizerReport) -> int:
    """The body was reserved for at its worst. A request that waits needs only its text as it is, and one payload."""
    return 0 if report.findings else max((BODY_COPIES - 1) * sum(map(len, texts)) - sum(map(sys.getsizeof, texts)), 0)


def _cost_once_sent(call: ApiCall, report: SanitizerReport) -> int:
    kept = orjson.dumps({name: value for name, value in call.body.items() if name not in call.api.conversation})
    removed = sum(map(sys.getsizeof, report.substitutions.originals.values()))
    return 2 * len(kept) + JsonSize().feed(kept).parsed_bytes + removed


def _require_droppable(call: ApiCall, discovery: EngineDiscovery, rejects_all: bool) -> None:
    for field in call.content.unknown:
        if rejects_all or discovery.would_read(call.api.route, field):
            path, why = field.ref.path, "" if rejects_all else ", and the engine would act on it"
            remedy = f"Leave it out, or ask the operator to list '{field.ref.pattern}' in extra_fields."
            raise BadRequestError("unknown_field", f"'{path}' is not a field that kvfence knows{why}. {remedy}", path)
