"""The client that sends the canary's requests."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple, Self

import orjson

from kvfence.apis.base import Api, Usage
from kvfence.apis.call import parse_call
from kvfence.apis.content import Json
from kvfence.apis.engines import Fence
from kvfence.apis.openings import followed_by
from kvfence.auth.scope import labelled_salt
from kvfence.errors import UpstreamError
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.fence import IsolatedRequest, fence
from kvfence.upstream.hints import routing_hints
from kvfence.upstream.media import tag_images
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.public.prefix import OWN_PARTITION, PreparedPrefix, new_call_id
from kvfence.upstream.routing import Upstream

CALL_SECONDS = 120
NO_SALT = ""
"""Stands for an owner's salt that a router has dropped."""
_SALT_SECONDS = 600
_MARKER_SPREAD = 16
"""Two markers can differ by this many tokens."""


class CanaryReply(NamedTuple):
    seconds: float
    reused: bool
    """Whether the engine says that some of the random text was cached."""
    usage: Usage


@dataclass(frozen=True)
class CanaryClient:
    """Calls one model on one route of one replica."""

    client: UpstreamClient
    upstream: Upstream
    url: str
    api: Api
    model: str
    prefix: PreparedPrefix | None = None
    """Each prompt then follows this public prefix, and may read it."""
    call_ids: list[str] = field(default_factory=list)
    marked: bool = False
    is_reasoning_model: bool = False
    header_tokens: int = 0
    """What the template and the marker add to a prompt. A header may be cached for all, and is nobody's secret."""
    reports_reuse: bool = False
    is_spread: bool = False
    """Whether each call is a new conversation to a router, which then spreads them over its pods."""
    draws: Random = field(default_factory=secrets.SystemRandom)

    @property
    def fence(self) -> Fence:
        return self.upstream.engine.fence_for(self.api.route)

    async def greeted(self) -> Self:
        """Learns from a prompt of one word what the route accepts, adds and reports."""
        try:
            usage = (await self.ask(self.request("a"))).usage
        except UpstreamError as error:
            if error.status != 400 or self.is_reasoning_model:
                raise
            return await replace(self, is_reasoning_model=True).greeted()
        return replace(self, header_tokens=usage.prompt_tokens or 0, reports_reuse=usage.cached_tokens is not None)

    def request(self, prompt: str) -> Json:
        if self.prefix:
            return followed_by(self.api, self.prefix.body, prompt)
        smallest = self.api.smallest_request(prompt)
        return self.api.for_reasoning_model(smallest) if self.is_reasoning_model else smallest

    def new_owner(self) -> str:
        """An owner's salt outlasts the time until the next check, since its prompt is watched until then."""
        return _new_salt(self.upstream.canary.interval_seconds if self.upstream.canary else 0)

    async def ask(self, request: Json, owner: str | None = None) -> CanaryReply:
        """Without an owner the caller is a stranger, whose salt is new at each try."""
        return await despite_shedding(lambda: self.ask_once(request, owner))

    async def ask_once(self, request: Json, owner: str | None) -> CanaryReply:
        return await self._send(self._isolated(request, owner))

    async def refusal_of(self, salt: str) -> str | None:
        """Returns the words with which a call under this salt is refused, or None if it is served."""
        isolated = self._isolated(self.request("a"), None)
        try:
            await despite_shedding(lambda: self._send(isolated.with_body({**isolated.body, "cache_salt": salt})))
        except UpstreamError as error:
            if error.upstream_status not in (400, 422):
                raise
            return error.message
        return None

    def _isolated(self, request: Json, owner: str | None) -> IsolatedRequest:
        salt = owner or _new_salt()
        if self.prefix:
            self.call_ids.append(call_id := new_call_id())
            return fence(self.prefix.call_with(request), [0], self.upstream.engine, salt, False, call_id)
        call = parse_call(self.api, orjson.dumps({"model": self.model, **request}))
        tag_images(call.content.media, salt)
        isolated = fence(call, [0], self.upstream.engine, salt, self.marked)
        if self.is_spread and (router := self.upstream.policy.router):
            isolated.headers = {**isolated.headers, **routing_hints(router, OWN_PARTITION, secrets.token_hex(), "")}
        if owner == NO_SALT:
            return isolated.with_body({name: value for name, value in isolated.body.items() if name != "cache_salt"})
        if owner and self.fence is Fence.NO_CACHE:
            # This fence turns caching off, so the owner's control has to turn it back on.
            return isolated.with_body({**isolated.body, "cache_prompt": True})
        return isolated

    async def _send(self, isolated: IsolatedRequest) -> CanaryReply:
        began, url = time.perf_counter(), self.url + isolated.route
        sending = self.client.open(self.upstream, url, isolated.payload, isolated.secrets, isolated.headers)
        try:
            async with asyncio.timeout(CALL_SECONDS), sending as reply:
                answer = await reply.json()
        except TimeoutError:
            raise UpstreamError(504, "upstream_timeout", f"The upstream did not answer in {CALL_SECONDS} s.") from None
        with ShapeChecked():
            usage = self.api.usage(answer)
        # After a public prefix there is no marker, and even the first private block must not be shared.
        reused = (usage.cached_tokens or 0) > self.header_tokens + (0 if self.prefix else _MARKER_SPREAD)
        return CanaryReply(time.perf_counter() - began, reused, usage)


def _new_salt(extra_seconds: float = 0) -> str:
    """To the vLLM plugin the canary is one more tenant, whose blocks soon expire."""
    return labelled_salt(secrets.token_bytes(32), OWN_PARTITION, int(time.time() + _SALT_SECONDS + extra_seconds))
