"""An inference server with no model in it, and caches that leak just as real ones do."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from kvfence.cli.demo.agent_apis import AgentApis
from kvfence.cli.demo.caches import PrefixCache, Sleep, Token, UnsaltedCache, grammar_keys, media_keys
from kvfence.cli.demo.openai_api import OpenAiApi, error_reply
from kvfence.cli.demo.rag_apis import RagApis
from kvfence.errors import RequestError

MODEL = "simulated"


class SimulatedEngine:
    """An ASGI app. The costs, `honours_salt` and `reports_cached_tokens` may be changed while it runs."""

    def __init__(
        self,
        *,
        seconds_per_token: float = 0,
        seconds_per_file: float = 0,
        seconds_per_grammar: float = 0,
        honours_salt: bool = True,
        reports_cached_tokens: bool = True,
        any_model: bool = False,
        max_blocks: int = 65_536,
        sleep: Sleep = asyncio.sleep,
    ) -> None:
        self.model = MODEL
        self.seconds_per_token = seconds_per_token
        self.seconds_per_file = seconds_per_file
        self.seconds_per_grammar = seconds_per_grammar
        self.honours_salt = honours_salt
        self.reports_cached_tokens = reports_cached_tokens
        self._any_model = any_model
        self._cache = PrefixCache(max_blocks)
        self._media = UnsaltedCache(sleep)
        self._grammars = UnsaltedCache(sleep)
        self._sleep = sleep
        routes = [*OpenAiApi(self).routes(), *AgentApis(self).routes(), *RagApis(self).routes()]
        self._app = Starlette(
            routes=[Route("/health", _health), *routes],
            exception_handlers={RequestError: error_reply},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def serves(self, model: str) -> bool:
        return self._any_model or model == self.model

    async def prepare(self, body: dict[str, Any]) -> None:
        """Sleeps for each media file and grammar that is not cached."""
        await self._media.load(media_keys(body.get("messages")), self.seconds_per_file)
        await self._grammars.load(grammar_keys(body), self.seconds_per_grammar)

    async def prefill(self, prompt: Sequence[Token], salt: str | None) -> int:
        """Sleeps for each token that is not cached, and returns the number of cached tokens."""
        salt = salt if self.honours_salt else None
        cached = self._cache.cached_tokens(prompt, salt)
        await self._sleep((len(prompt) - cached) * self.seconds_per_token)
        self._cache.add(prompt, salt)
        return cached


async def _health(request: Request) -> Response:
    return Response()
