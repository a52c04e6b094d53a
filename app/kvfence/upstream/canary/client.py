"""The client that sends the canary's requests."""

import secrets
import string
import time
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import orjson

from kvfence.apis.base import Api, Usage
from kvfence.apis.call import parse_call
from kvfence.apis.content import Json
from kvfence.auth.salts import labelled_salt
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.fence import IsolatedRequest, fence
from kvfence.upstream.media import tag_images
from kvfence.upstream.routing import Upstream

_PARTITION, _SALT_SECONDS = "0" * 16, 300


class CanaryReply(NamedTuple):
    usage: Usage
    seconds: float

    def reused(self, words: int) -> bool:
        """Whether the prompt was cached. Goes by the uncached tokens, since a template's header is cached for all."""
        prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        return bool(prompt and cached and prompt - cached < min(prompt, 1.5 * words) / 2)


@dataclass(frozen=True)
class CanaryClient:
    """Calls one model on one route of one replica."""

    client: UpstreamClient
    upstream: Upstream
    url: str
    api: Api
    model: str

    def on(self, api: Api) -> Self:
        return replace(self, api=api)

    def isolated(self, request: Json, salt: str, marked: bool) -> IsolatedRequest:
        call = parse_call(self.api, orjson.dumps({"model": self.model, **request}))
        tag_images(call.content.media, salt)
        return fence(call, [0], self.upstream.engine, salt, marked)

    async def send(self, isolated: IsolatedRequest) -> CanaryReply:
        began = time.perf_counter()
        url = self.url + isolated.route
        async with self.client.open(self.upstream, url, isolated.payload, isolated.secrets, isolated.headers) as reply:
            answer = await reply.json()
        with ShapeChecked():
            return CanaryReply(self.api.usage(answer), time.perf_counter() - began)


def new_salt() -> str:
    """To the vLLM plugin the canary is one more tenant, whose blocks soon expire."""
    return labelled_salt(secrets.token_bytes(32), _PARTITION, int(time.time()) + _SALT_SECONDS)


def random_prompt(words: int) -> str:
    """Returns words of one letter each, so that the prompt has about one token per word."""
    return " ".join(secrets.choice(string.ascii_letters) for _ in range(words))
