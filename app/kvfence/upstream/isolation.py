"""The isolate step: decides how one request is fenced on one replica, by what its canary has proven."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from kvfence.apis.call import ApiCall
from kvfence.apis.content import MediaKind, RequestContent
from kvfence.apis.engines import Fence
from kvfence.auth.keys import mac
from kvfence.errors import BadRequestError
from kvfence.upstream.attempt import Attempt
from kvfence.upstream.canary.monitor import FIRST_API, CanaryMonitor
from kvfence.upstream.canary.timing import MAX_PODS
from kvfence.upstream.canary.verdict import Channel, State
from kvfence.upstream.fence import IsolatedRequest, fence, why_no_marker_fits
from kvfence.upstream.grammars import hold_seconds
from kvfence.upstream.media import needs_id, tag_images
from kvfence.upstream.routing import Upstream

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


class _GrammarDelay(NamedTuple):
    seconds: float
    pods: int


async def isolate(attempt: Attempt, outbound: OutboundRequest) -> IsolatedRequest:
    """Raises if the request cannot be fenced on this attempt's replica."""
    call, upstream, monitor = outbound.call, attempt.upstream, attempt.replica.monitor
    marked = upstream.engine.fence_for(call.api.fenced_as) is Fence.MARKER

    def isolated(call: ApiCall, wanted: Sequence[int]) -> IsolatedRequest:
        return outbound.signed(fence(call, wanted, upstream.engine, outbound.salt, marked), upstream)

    if monitor:
        marked = await _needs_marker(monitor, call, marked)
    if call.content.media and not attempt.replica.partitions_media(call):
        await _fence_media(attempt, outbound)
    if monitor and (request := call.api.grammar_request(call.body)) and (hold := await _grammar_hold(monitor, call)):
        compiling = isolated(replace(call, body=request, content=RequestContent()), [0])
        digest = mac(outbound.salt.encode(), call.api.route.encode(), orjson.dumps(request))
        await monitor.grammars.warm(
            outbound.tenant, digest, lambda: _compile(attempt, compiling, hold.pods), hold.seconds
        )
    fenced: IsolatedRequest = await outbound.offload(lambda: isolated(call, outbound.wanted))
    return fenced


async def _needs_marker(monitor: CanaryMonitor, call: ApiCall, is_the_only_fence: bool) -> bool:
    await monitor.require_allowed(call.model, call.api)
    is_proven = monitor.verdict(call.model, call.api).state is State.ISOLATED
    if is_proven and not is_the_only_fence:
        return False
    if (obstacle := why_no_marker_fits(call)) is None:
        return True
    if call.api.fills_cache:
        # On a route that never takes a marker, the prefix check already falls back on timing.
        channel = Channel.PREFIX if call.api.verbatim else Channel.UNMARKED
        await monitor.require_isolated(call.model, call.api, channel, obstacle)
    return False


async def _fence_media(attempt: Attempt, outbound: OutboundRequest) -> None:
    if not attempt.upstream.policy.dedicated_to:
        await outbound.offload(lambda: tag_images(outbound.call.content.media, outbound.salt))
    if attempt.replica.monitor:
        await _require_fenced_media(attempt.replica.monitor, attempt.upstream, outbound.call)


async def _require_fenced_media(monitor: CanaryMonitor, upstream: Upstream, call: ApiCall) -> None:
    for item in call.content.media:
        if needs_id(item) and not (item.part is not None and monitor.keeps_media_ids(call.api)):
            path, remedy = item.source.path, "Send an image as Base64, or ask the operator for a dedicated upstream."
            message = f"'{path}' cannot be kept apart from other tenants' media on this route and upstream. {remedy}"
            raise BadRequestError("media_unfenced", message, path)
    has_images = any(item.kind is MediaKind.IMAGE and not item.fetched for item in call.content.media)
    if has_images and not upstream.engine.hashes_image_files:
        await monitor.require_isolated(call.model, FIRST_API, Channel.MEDIA, "The request holds an image.")


async def _grammar_hold(monitor: CanaryMonitor, call: ApiCall) -> _GrammarDelay | None:
    """Returns the delay, or None if grammars are proven isolated. Waits for that verdict only to count the pods."""
    verdict = monitor.verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if not (pods := monitor.verdict(call.model, call.api).pods):
        verdict = await monitor.first_verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if verdict.state is State.ISOLATED:
        return None
    return _GrammarDelay(hold_seconds(verdict.seconds), pods or verdict.pods or MAX_PODS)


async def _compile(attempt: Attempt, isolated: IsolatedRequest, pods: int) -> None:
    async def once() -> None:
        url = attempt.replica.url + isolated.route
        async with attempt.client.open(
            attempt.upstream, url, isolated.payload, isolated.secrets, isolated.headers
        ) as reply:
            await reply.json()

    # Each pod has a cache of its own, and the real call may go to any.
    calls = [once() for _ in range(1 if pods == 1 else _CALLS_PER_POD * pods)]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome:
            raise outcome
