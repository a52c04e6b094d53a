"""Decides how one request is fenced on one replica, by what its canary has proven."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson

from kvfence.errors import BadRequestError
from kvfence.protocol.call import Call
from kvfence.protocol.engines import Fence
from kvfence.protocol.reading import MediaKind, Reading
from kvfence.tenancy.keys import mac
from kvfence.upstream.canary.clock import MAX_PODS
from kvfence.upstream.canary.verdict import Channel, State
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.fence import Fenced, fence, why_no_marker_fits
from kvfence.upstream.grammars import hold_seconds
from kvfence.upstream.media import needs_id
from kvfence.upstream.replicas import Replica
from kvfence.upstream.routing import Upstream
from kvfence.upstream.watch import FIRST_API, Watch

_CALLS_PER_POD = 3


async def _at_once(work: Callable[[], Fenced]) -> Fenced:
    return work()


class Outbound(NamedTuple):
    """What a scope wants of an upstream."""

    call: Call
    wanted: Sequence[int]
    """The units that are not cached."""
    tenant: str
    salt: str
    signed: Callable[[Fenced, Upstream], Fenced] = lambda fenced, upstream: fenced
    offload: Callable[[Callable[[], Fenced]], Awaitable[Fenced]] = _at_once
    """Runs work that takes as long as the request is large."""
    on_send: Callable[[], None] = lambda: None
    on_release: Callable[[int], None] = lambda payload_bytes: None
    """Told that the parsed conversation has been freed, and how much of the payload is still held."""


class _Hold(NamedTuple):
    seconds: float
    pods: int


async def isolate(client: UpstreamClient, upstream: Upstream, replica: Replica, outbound: Outbound) -> Fenced:
    """Raises if the request cannot be fenced there."""
    call, watch = outbound.call, replica.watch
    marked = upstream.engine.fence_for(call.api.fenced_as) is Fence.MARKER

    def fenced(call: Call, wanted: Sequence[int]) -> Fenced:
        return outbound.signed(fence(call, wanted, upstream.engine, outbound.salt, marked), upstream)

    if watch:
        marked = await _needs_marker(watch, call, marked)
        await _require_fenced_media(watch, upstream, call)
        if (request := call.api.grammar_request(call.body)) and (hold := await _grammar_hold(watch, call)):
            compiling = fenced(replace(call, body=request, reading=Reading()), [0])
            digest = mac(outbound.salt.encode(), call.api.route.encode(), orjson.dumps(request))
            await watch.grammars.warm(
                outbound.tenant, digest, lambda: _compile(client, upstream, replica, compiling, hold.pods), hold.seconds
            )
    return await outbound.offload(lambda: fenced(call, outbound.wanted))


async def _needs_marker(watch: Watch, call: Call, is_the_only_fence: bool) -> bool:
    await watch.require_allowed(call.model, call.api)
    is_proven = watch.verdict(call.model, call.api).state is State.ISOLATED
    if is_proven and not is_the_only_fence:
        return False
    if (obstacle := why_no_marker_fits(call)) is None:
        return True
    if call.api.fills_cache:
        # The check of a route that never takes a marker has gone by the clock already.
        channel = Channel.PREFIX if call.api.verbatim else Channel.UNMARKED
        await watch.require_isolated(call.model, call.api, channel, obstacle)
    return False


async def _require_fenced_media(watch: Watch, upstream: Upstream, call: Call) -> None:
    for item in call.reading.media:
        if needs_id(item) and not (item.part is not None and watch.keeps_media_ids(call.api)):
            path, remedy = item.source.path, "Send an image as Base64, or ask the operator for a dedicated upstream."
            message = f"'{path}' cannot be kept apart from other tenants' media on this route and upstream. {remedy}"
            raise BadRequestError("media_unfenced", message, path)
    has_images = any(item.kind is MediaKind.IMAGE and not item.fetched for item in call.reading.media)
    if has_images and not upstream.engine.hashes_image_files:
        await watch.require_isolated(call.model, FIRST_API, Channel.MEDIA, "The request holds an image.")


async def _grammar_hold(watch: Watch, call: Call) -> _Hold | None:
    """It applies until the canary has shown that nothing is shared, so that verdict is awaited only to count pods."""
    verdict = watch.verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if not (pods := watch.verdict(call.model, call.api).pods):
        verdict = await watch.first_verdict(call.model, FIRST_API, Channel.GRAMMAR)
    if verdict.state is State.ISOLATED:
        return None
    return _Hold(hold_seconds(verdict.seconds), pods or verdict.pods or MAX_PODS)


async def _compile(client: UpstreamClient, upstream: Upstream, replica: Replica, fenced: Fenced, pods: int) -> None:
    async def once() -> None:
        url = replica.url + fenced.route
        async with client.open(upstream, url, fenced.payload, fenced.secrets, fenced.headers) as reply:
            await reply.json()

    # Each pod has a cache of its own, and the real call may go to any.
    calls = [once() for _ in range(1 if pods == 1 else _CALLS_PER_POD * pods)]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome:
            raise outcome
