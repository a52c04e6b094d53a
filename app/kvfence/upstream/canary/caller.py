"""Makes the canary's calls."""

import secrets
import string
import time
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import orjson

from kvfence.protocol.api import Api, Usage
from kvfence.protocol.call import parse_call
from kvfence.protocol.reading import Json
from kvfence.upstream.client import ShapeChecked, UpstreamClient
from kvfence.upstream.fence import Fenced, fence
from kvfence.upstream.media import tag_images
from kvfence.upstream.routing import Upstream


class Outcome(NamedTuple):
    usage: Usage
    seconds: float

    def reused(self, words: int) -> bool:
        """Judged by what was not reused, since a template's header, however long, is cached for everyone."""
        prompt, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        return bool(prompt and cached and prompt - cached < min(prompt, 1.5 * words) / 2)


@dataclass(frozen=True)
class Caller:
    """Calls one model on one route of one replica."""

    client: UpstreamClient
    upstream: Upstream
    url: str
    api: Api
    model: str

    def on(self, api: Api) -> Self:
        return replace(self, api=api)

    def fenced(self, request: Json, salt: str, marked: bool) -> Fenced:
        call = parse_call(self.api, orjson.dumps({"model": self.model, **request}))
        tag_images(call.reading.media, salt)
        return fence(call, [0], self.upstream.engine, salt, marked)

    async def send(self, fenced: Fenced) -> Outcome:
        began = time.perf_counter()
        url = self.url + fenced.route
        async with self.client.open(self.upstream, url, fenced.payload, fenced.secrets, fenced.headers) as reply:
            answer = await reply.json()
        with ShapeChecked():
            return Outcome(self.api.usage(answer), time.perf_counter() - began)


def new_salt() -> str:
    return secrets.token_hex(32)


def random_prompt(words: int) -> str:
    """Single letters, so about as many tokens."""
    return " ".join(secrets.choice(string.ascii_letters) for _ in range(words))
