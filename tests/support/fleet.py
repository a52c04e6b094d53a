"""A model of what today's engines do to the canary, on a clock of its own: large blocks, ranks, and load.

It stands in for the transport, so that a thousand checks take seconds.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from types import SimpleNamespace

import httpx
import orjson

from kvfence.apis.registry import APIS
from kvfence.policy.models import UpstreamPolicy
from kvfence.upstream.canary import client
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.routing import Upstream
from tests.support.gateway import CHAT

RESPONSES = "/v1/responses"
TEMPLATE_TOKENS = 30


@dataclass
class Fleet(httpx.AsyncBaseTransport):
    block: int = 16
    ranks: int = 1
    max_model_len: int = 40_960
    salts: bool = True
    caches: bool = True
    third_send: bool = False
    """A hybrid that saves its state only where two requests branch."""
    speculates: bool = False
    """It drops the last block that matched."""
    stock: bool = False
    """Only Responses reports cached tokens."""
    describes_itself: bool = True
    has_plugin: bool = False
    salt_watch: object = None
    """The plugin's own `SaltWatch`, for an engine that fails closed. It then keeps each salt's grammars apart too."""
    routing: str = "turns"
    """`turns`, or `least busy`, where each call may leave another rank the least busy."""
    churn: float = 0.3
    sheds: float = 0
    loses: float = 0
    """The share of replies that a proxy turns into a 504 once the work is done."""
    drops_salt_on: str = ""
    fails_over: int = 10**9
    """Longer prompts get a 500."""
    evicts: float = 0
    queueing: float = 0
    """The mean of the seconds that a call waits."""
    compile_seconds: float = 0
    """For a grammar that no caller has sent to that rank."""
    draws: Random = field(default_factory=lambda: Random(0))

    def __post_init__(self):
        self.now = self.rank = self.calls = self.computed = self.longest = 0
        self._sends = Counter()

    def caller(self, monkeypatch, route=CHAT, engine="vllm"):
        monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=lambda: self.now, time=time.time))
        upstream = Upstream("main", UpstreamPolicy(url="http://fleet", engine=engine), None, None)
        return CanaryClient(UpstreamClient(self), upstream, "http://fleet", APIS[route], "m", draws=self.draws)

    async def handle_async_request(self, request):
        status, body = self.reply_to(request.url.path, request.content)
        chunks = [b"", body if isinstance(body, bytes) else orjson.dumps(body)]

        async def read_chunk():
            return chunks.pop()

        return httpx.Response(status, stream=httpx.ByteStream(chunks[-1]), extensions={"read_chunk": read_chunk})

    def reply_to(self, route, payload):
        if self.draws.random() < self.sheds:
            return self.draws.choice([429, 503]), {}
        if payload:
            reply = self._infer(route, orjson.loads(payload))
            return (504, {}) if self.loses and self.draws.random() < self.loses else reply
        if route == "/v1/models":
            return 200, {"data": [{"id": "m", "max_model_len": self.max_model_len if self.describes_itself else None}]}
        if route == "/metrics" and self.describes_itself:
            labels = f'block_size="{self.block}",enable_prefix_caching="{self.caches}",mamba_block_size="999999"'
            return 200, f"vllm:cache_config_info{{{labels}}} 1.0\n".encode()
        if route == "/v1/kvfence/status" and self.has_plugin:
            sizes = dict.fromkeys(["pool_tokens", "max_request_tokens"], 10**6) | {"block_tokens": self.block}
            rank = {"active": True, "generates": True, "resident_tokens": {}, **sizes}
            if watch := self.salt_watch:
                age = watch.unsalted_at and time.time() - watch.unsalted_at
                rank |= {"unsalted_requests": watch.unsalted_requests, "unsalted_seconds_ago": age}
            return 200, {"protocol": 1, "ranks": [rank] * self.ranks}
        return 404, {}

    def _infer(self, route, body):
        text = body.get("prompt") or body.get("input") or body["messages"][0]["content"]
        tokens = len(text) // 2 + 1 + TEMPLATE_TOKENS * (route not in ("/v1/completions", "/v1/embeddings"))
        if tokens >= self.max_model_len:
            return 400, {"error": {"message": "too long"}}
        if tokens > self.fails_over:
            return 500, {}
        salt = body.get("cache_salt") if self.salts and route != self.drops_salt_on else None
        salt = self.salt_watch.salt_for(salt) if self.salt_watch else salt
        cached = self._cached((self._next_rank(), tokens, text[:99], salt), tokens)
        self.calls, self.computed = self.calls + 1, self.computed + tokens - cached
        self.longest = max(self.longest, tokens)
        self.now += 0.02 + (tokens - cached) / 20_000 + self.queueing * self.draws.expovariate(1)
        if grammar := str(body.get("response_format", "")):
            key = self.rank, grammar, self.salt_watch and salt
            self.now += self.compile_seconds * (not self._sends[key])
            self._sends[key] += 1
        details = {"cached_tokens": cached}
        if route == RESPONSES:
            return 200, {"usage": {"input_tokens": tokens, "input_tokens_details": details}}
        if route == "/v1/messages":
            counted = {"input_tokens": tokens - cached, "cache_read_input_tokens": cached}
            return 200, {"usage": {"input_tokens": tokens} if self.stock else counted}
        return 200, {"usage": {"prompt_tokens": tokens, "prompt_tokens_details": None if self.stock else details}}

    def _next_rank(self):
        if self.routing == "turns":
            self.rank = (self.rank + 1) % self.ranks
        elif self.draws.random() < self.churn:
            self.rank = self.draws.randrange(self.ranks)
        return self.rank

    def _cached(self, key, tokens):
        self._sends[key] = 1 if self.draws.random() < self.evicts else self._sends[key] + 1
        if not self.caches or self._sends[key] < 2 + self.third_send:
            return 0
        return max((tokens - 1) // self.block - self.speculates, 0) * self.block
