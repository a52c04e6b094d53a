"""Finds out whether an engine honours the fence, by sending one random prompt as several made-up tenants."""

import secrets
import string
from dataclasses import dataclass
from enum import StrEnum

import orjson

from kvfence.errors import UpstreamError
from kvfence.protocol.api import Api
from kvfence.protocol.call import parse_call
from kvfence.protocol.engines import Fence
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.fence import fence
from kvfence.upstream.routing import Upstream

PROMPT_WORDS = (320, 1280)
"""Single letters, so about as many tokens. The longer is for engines that cache nothing as short as the first."""
WARM_HITS = 4
MAX_COLD_CALLS = 6
MAX_WARMING_CALLS = 16
_STRANGERS_AT = (0, 2, 3, 5, 7, 10)
"""Uneven, so that behind a round-robin of two, three or four pods a stranger reaches each."""
_TRIAL_CALLS = 12


class State(StrEnum):
    ISOLATED = "isolated"
    UNVERIFIED = "unverified"
    LEAKING = "leaking"


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str
    passing: bool = False
    """Its cause may soon be gone, so it is worth checking again early."""
    unknown_model: bool = False


class Canary:
    """One check of one replica, model and route."""

    def __init__(self, client: UpstreamClient, upstream: Upstream, url: str, api: Api, model: str) -> None:
        self._client = client
        self._upstream = upstream
        self._url = url
        self._api = api
        self._fence = upstream.engine.fence_for(api.route)
        self._model = model
        self._words = 0
        self._request = b""
        self._owner_salt = secrets.token_hex(32)

    async def verdict(self) -> Verdict:
        """Raises `UpstreamError` if the engine is not up, which is no verdict."""
        try:
            return await self._trial()
        except UpstreamError as error:
            if error.is_outage:
                raise
            passing = error.status in (429, 502)
            reason = f"its call failed with {error.status}: {error.message[:300]}"
            return Verdict(State.UNVERIFIED, reason, passing, unknown_model=error.status == 404)

    async def _trial(self) -> Verdict:
        if not await self._warm():
            unseen = "engines report none for embeddings" if not self._api.generates else None
            return Verdict(State.UNVERIFIED, f"no reuse was seen: {unseen or self._upstream.engine.reuse_shown_by}")
        owner_always_reused = True
        for position in range(_TRIAL_CALLS):
            if position not in _STRANGERS_AT:
                owner_always_reused &= await self._reuses(self._owner_salt)
            elif await self._reuses(secrets.token_hex(32)):
                return Verdict(
                    State.LEAKING, f"one caller's prompt was reused for another, despite the fence ({self._fence})"
                )
        if owner_always_reused:
            return Verdict(State.ISOLATED, "a prompt was reused for its own caller, and for no other")
        reason = "reuse was erratic, as behind a URL that hides many pods; list each replica's URL"
        return Verdict(State.UNVERIFIED, reason, passing=True)

    async def _warm(self) -> bool:
        """Returns whether there was any reuse. One URL may hide several pods, each of which has to see the prompt."""
        for words in PROMPT_WORDS:
            self._draw_prompt(words)
            hits: list[bool] = []
            while (
                len(hits) < (MAX_WARMING_CALLS if any(hits) else MAX_COLD_CALLS) and sum(hits[-WARM_HITS:]) < WARM_HITS
            ):
                hits.append(await self._reuses(self._owner_salt))
            if any(hits):
                return True
        return False

    def _draw_prompt(self, words: int) -> None:
        prompt = " ".join(secrets.choice(string.ascii_letters) for _ in range(words))
        self._words, self._request = words, orjson.dumps({"model": self._model, **self._api.smallest_request(prompt)})

    async def _reuses(self, salt: str) -> bool:
        fenced = fence(parse_call(self._api, self._request), [0], self._upstream.engine, salt)
        payload = fenced.payload
        if self._fence is Fence.NO_CACHE and salt == self._owner_salt:
            # Nobody reuses anything behind this fence, so the control has to lift it.
            payload = orjson.dumps({**fenced.body, "cache_prompt": True})
        async with self._client.open(
            self._upstream, self._url + fenced.route, payload, fenced.secrets, fenced.headers
        ) as reply:
            answer = await reply.json()
        with ShapeChecked():
            usage = self._api.usage(answer)
        if not (usage.prompt_tokens and usage.cached_tokens):
            return False
        # Judged by what was not reused, since a template's header, however long, is cached for everyone.
        return usage.prompt_tokens - usage.cached_tokens < min(usage.prompt_tokens, 1.5 * self._words) / 2
