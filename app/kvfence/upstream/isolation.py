"""The isolate step: decides how one request is fenced on one replica, by what its canary has proven."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kvfence.apis.call import ApiCall
from kvfence.apis.content import Json, MediaKind, RequestContent
from kvfence.apis.engines import Fence
from kvfence.apis.jsontext import dump, load
from kvfence.auth.keys import mac
from kvfence.errors import BadRequestError, RequestError, UpstreamError
from kvfence.upstream.attempt import Attempt
from kvfence.upstream.canary.monitor import Proofs
from kvfence.upstream.canary.target import FIRST_API, RETRY_SECONDS
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.fence import IsolatedRequest, fence, why_no_marker_fits
from kvfence.upstream.grammars import hold_seconds
from kvfence.upstream.hints import routing_hints
from kvfence.upstream.media import needs_id, tag_images
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.plugin.status import GRAMMARS, MEDIA
from kvfence.upstream.replica import Replica
from kvfence.upstream.routing import Upstream, model_not_found

_REMEDY = "The operator can run `kvfence check`, or give this tenant an engine of its own with dedicated_to."
_CALLS_PER_POD = 3


async def _run_inline(work: Callable[[], Any]) -> Any:
    return work()


class OutboundRequest(NamedTuple):
    """A request for an upstream, before it is fenced for a particular replica."""

    call: ApiCall
    wanted: Sequence[int]
    """The indexes of the call's units that are not cached."""
    tenant: str
    salt: str
    signed: Callable[[IsolatedRequest, Upstream], IsolatedRequest] = lambda isolated, upstream: isolated
    offload: Callable[[Callable[[], Any]], Awaitable[Any]] = _run_inline
    """Runs work whose cost grows with the size of the request."""
    may_read_public: bool = False


async def isolate(attempt: Attempt, outbound: OutboundRequest) -> IsolatedRequest:
    """Raises if the request cannot be fenced on this attempt's replica."""
    call, upstream, replica = outbound.call, attempt.upstream, attempt.replica
    marked = upstream.engine.fence_for(call.api.fenced_as) is Fence.MARKER

    def isolated(call: ApiCall, wanted: Sequence[int], call_id: str = "") -> IsolatedRequest:
        fenced = fence(call, wanted, upstream.engine, outbound.salt, marked, call_id)
        if router := upstream.policy.router:
            fenced.headers = {**fenced.headers, **routing_hints(router, outbound.tenant, outbound.salt, call.opening())}
        return outbound.signed(fenced, upstream)

    def compiling(request: Json) -> IsolatedRequest:
        return isolated(replace(call, body=request, content=RequestContent()), [0])

    if proofs := replica.proofs:
        marked = await _needs_marker(proofs, upstream, call, marked)
    if call.content.media and not replica.plugin_partitions(call, MEDIA):
        await _fence_media(attempt, outbound)
    if proofs and (request := call.api.grammar_request(call.body)) and not replica.plugin_partitions(call, GRAMMARS):
        await _hold_grammar(attempt, proofs, outbound, request, compiling)
    call_id = replica.new_call_id() if _opens_public(replica, call) and outbound.may_read_public and not marked else ""
    fenced: IsolatedRequest = await outbound.offload(lambda: isolated(call, outbound.wanted, call_id))
    return fenced


def _opens_public(replica: Replica, call: ApiCall) -> bool:
    """Raises if the text after a public prefix has been seen to leak."""
    if not call.api.generates:
        return False
    if replica.proofs is None:
        return replica.has_pinned(call.model)
    verdict = replica.proofs.public_verdict(call.model)
    if verdict and verdict.state is State.LEAKING:
        _require_no_leak(replica.proofs, verdict)
    return verdict is not None and verdict.state is State.ISOLATED and replica.has_pinned(call.model)


async def _needs_marker(proofs: Proofs, upstream: Upstream, call: ApiCall, is_the_only_fence: bool) -> bool:
    needs_proof = upstream.canary is not None and upstream.canary.require_verified
    if is_the_only_fence and not (needs_proof or call.api.verbatim):
        verdict = proofs.verdict(call.model, call.api)
    elif needs_proof or call.api.verbatim:
        verdict = await proofs.first_verdict(call.model, call.api)
    else:
        verdict = await proofs.ready_verdict(call.model, call.api)
    is_proven = verdict.is_proof and _clears(verdict, call)
    # A route that generates nothing may have been proven by timing alone, which a known leak outweighs.
    if not is_proven or call.api.verbatim:
        _require_no_leak(proofs, verdict)
    if needs_proof and not is_proven:
        raise _refusal("upstream_unverified", f"is not proven to isolate tenants: {_why_not(verdict)}", verdict)
    if is_proven and not (is_the_only_fence or proofs.may_gain_unproven(call.model)):
        return False
    if (obstacle := why_no_marker_fits(call)) is None:
        return True
    if call.api.fills_cache:
        channel = Channel.UNMARKED if is_the_only_fence and not call.api.verbatim else Channel.PREFIX
        await _require_cleared(proofs, call, channel, obstacle)
    return False


def _require_no_leak(proofs: Proofs, verdict: Verdict) -> None:
    if leak := verdict if verdict.state is State.LEAKING else proofs.leak:
        raise _refusal("upstream_leaking", f"failed its isolation canary: {leak.reason}", leak)


async def _require_cleared(proofs: Proofs, call: ApiCall, channel: Channel, why: str) -> None:
    api = FIRST_API if channel is Channel.MEDIA else call.api
    verdict = await proofs.first_verdict(call.model, api, channel)
    if proofs.lacks_model(call.model, api, channel):
        raise model_not_found()
    if not _clears(verdict, call):
        raise _refusal("upstream_unverified", f"cannot isolate this request: {_why_not(verdict)}", verdict, why)


def _clears(verdict: Verdict, call: ApiCall) -> bool:
    """A token takes at least a byte, so a prompt's bytes bound its tokens. A batch goes by its longest input."""
    if verdict.clears(call.size + sum(len(text.encode()) for text in call.added_text)):
        return True
    return bool(verdict.covers) and call.api.verbatim and verdict.clears(max(map(len, call.keyed_units())))


def _why_not(verdict: Verdict) -> str:
    return f"the canary has tried no prompt of over {verdict.covers:,} tokens" if verdict.covers else verdict.reason


def _refusal(code: str, fault: str, verdict: Verdict, why: str = "") -> RequestError:
    headers = {"retry-after": str(RETRY_SECONDS)} if verdict.is_unsettled else {}
    return RequestError(503, code, f"{why} This model's upstream {fault}. {_REMEDY}".lstrip(), headers=headers)


async def _fence_media(attempt: Attempt, outbound: OutboundRequest) -> None:
    call, proofs = outbound.call, attempt.replica.proofs
    if not attempt.upstream.is_dedicated:
        await outbound.offload(lambda: tag_images(call.content.media, outbound.salt))
    if proofs is None:
        return
    _require_media_ids(attempt.replica, call)
    has_images = any(item.kind is MediaKind.IMAGE and not item.fetched for item in call.content.media)
    if has_images and not attempt.upstream.engine.hashes_image_files:
        await _require_cleared(proofs, call, Channel.MEDIA, "The request holds an image.")


def _require_media_ids(replica: Replica, call: ApiCall) -> None:
    for item in call.content.media:
        if needs_id(item) and not (item.part is not None and replica.keeps_media_ids(call.api)):
            path, remedy = item.source.path, "Send an image as Base64, or ask the operator for a dedicated upstream."
            message = f"'{path}' cannot be kept apart from other tenants' media on this route and upstream. {remedy}"
            raise BadRequestError("media_unfenced", message, path)


async def _hold_grammar(
    attempt: Attempt,
    proofs: Proofs,
    outbound: OutboundRequest,
    request: Json,
    compiling: Callable[[Json], IsolatedRequest],
) -> None:
    """Waits for the canary's verdict on grammars only where nothing else has counted the pods."""
    call = outbound.call
    verdict = proofs.verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if not proofs.pods:
        verdict = await proofs.first_verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if verdict.is_proof:
        return
    forms, payload = (request, call.api.for_reasoning_model(request)), dump(request)
    hold = await outbound.offload(lambda: hold_seconds(verdict.times, load(payload)))
    digest = mac(outbound.salt.encode(), call.api.route.encode(), payload)

    def warm(engine: Replica) -> Awaitable[None]:
        compile_it = partial(_compile, attempt, engine, map(compiling, forms), engine.pods or verdict.pods or 1)
        return engine.grammars.warm(outbound.tenant, digest, compile_it, hold)

    await asyncio.gather(*map(warm, attempt.replica.engines_for(call.model)))


async def _compile(attempt: Attempt, engine: Replica, forms: Iterable[IsolatedRequest], pods: int) -> bool:
    """Returns whether the engine took the call in any of its forms. The tenant's own call will meet its own errors."""
    for isolated in forms:
        # Each pod has a cache of its own, and the real call may go to any.
        calls = [_is_taken(attempt, engine, isolated) for _ in range(1 if pods == 1 else _CALLS_PER_POD * pods)]
        if any(taken := await asyncio.gather(*calls)):
            return all(taken)
    return False


async def _is_taken(attempt: Attempt, engine: Replica, isolated: IsolatedRequest) -> bool:
    async def once() -> bool:
        url = engine.url + isolated.route
        try:
            async with attempt.client.open(
                attempt.upstream, url, isolated.payload, isolated.secrets, isolated.headers
            ) as reply:
                await reply.json()
        except UpstreamError as error:
            # An engine may fail to parse a call that was cut off after one token, but has compiled the grammar by then.
            if error.code != "upstream_failed" or error.is_outage:
                raise
        return True

    try:
        return await despite_shedding(once)
    except UpstreamError as error:
        if error.never_sent and engine is attempt.replica:
            raise
        return False
