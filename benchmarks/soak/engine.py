"""An upstream whose answer is a function of the request and of the tenant that the gateway names."""

import asyncio
import hashlib
import random
from contextlib import asynccontextmanager

import jwt
from aiohttp import web

from kvfence.auth.assertions import ASSERTION_HEADER
from tests.support.gateway import CHAT
from tests.support.upstream import DONE, USAGE, chunk, completion, event

COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
FAILURE_RATE = 0.03

_AS_WORDS = str.maketrans("0123456789abcdef", "ghijklmnopqrstu ")
"""Most of a run would otherwise go to decoding hex, which few answers are."""


def right_answer(tenant, path, body):
    """The text, or the vectors."""

    def digest(*asked):
        return hashlib.sha256(repr((tenant, path, body["model"], *asked)).encode())

    if path == EMBEDDINGS:
        return [[byte / 256 for byte in digest(text).digest()[:8]] for text in body["input"]]
    text = digest(body["messages"][-1]["content"] if path == CHAT else body["prompt"], body["max_tokens"]).hexdigest()
    return text.translate(_AS_WORDS) * max(1, body["max_tokens"] // len(text))


class Engine:
    def __init__(self, seed):
        self.failed = set()
        """The ids of the requests that it failed on purpose. No other may fail."""
        self.salt_owners = {}
        self.shared_salts = 0
        self._random = random.Random(seed)

    @asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.add_routes([web.post(path, self._reply) for path in (CHAT, COMPLETIONS, EMBEDDINGS)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _reply(self, request):
        body = await request.json()
        claims = jwt.decode(request.headers[ASSERTION_HEADER], options={"verify_signature": False})
        self.shared_salts += self.salt_owners.setdefault(body["cache_salt"], claims["tenant"]) != claims["tenant"]
        answer = right_answer(claims["tenant"], request.path, body)
        await asyncio.sleep(self._random.uniform(0, 0.02))
        failure = self._random.choice(["error", "garbage", "cut"]) if self._random.random() < FAILURE_RATE else None
        if failure:
            self.failed.add(claims["request_id"])
        if body.get("stream") and failure in (None, "cut"):
            events = _events(request.path, answer)
            return await _stream(request, events[:2] if failure else events)
        if failure:
            return web.Response(status=500 if failure == "error" else 200, text='{"choices": [')
        return web.json_response(_plain(request.path, answer))


def _text_completion(text, finish_reason):
    choices = [{"index": 0, "text": text, "finish_reason": finish_reason}]
    return {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m", "choices": choices}


def _plain(path, answer):
    if path == CHAT:
        return completion(answer)
    if path == COMPLETIONS:
        return {**_text_completion(answer, "stop"), "usage": USAGE}
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(answer)]
    return {"object": "list", "model": "m", "data": data, "usage": {"prompt_tokens": 9, "total_tokens": 9}}


def _events(path, answer):
    pieces = [(answer[:20], None), (answer[20:40], None), (answer[40:], "stop")]
    if path == CHAT:
        events = [chunk({"role": "assistant", "content": text}, finish) for text, finish in pieces]
        return [*events, chunk(usage=USAGE), DONE]
    usage = event({**_text_completion("", None), "choices": [], "usage": USAGE})
    return [*[event(_text_completion(*piece)) for piece in pieces], usage, DONE]


async def _stream(request, events):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    try:
        await response.prepare(request)
        for piece in events:
            await response.write(piece)
            await asyncio.sleep(0.001)
    except ConnectionError:
        pass
    return response
