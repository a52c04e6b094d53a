"""An upstream that answers at once, and at whatever size is asked. The simulator takes the gateway's own calls."""

import asyncio
import base64
import json
import os

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.server.listener import listening, run_until_signal
from tests.support.upstream import DONE, USAGE, chunk, completion

CANNED = "@canned"
"""A request of the benchmark has this in its text."""
DIMENSIONS = 3072
TOKENS_PER_CHOICE = 2000


class Engine:
    def __init__(self):
        self._simulator = SimulatedEngine()
        self._model_lists = 0

    async def __call__(self, scope, receive, send):
        raw = await Request(scope, receive).body()
        unread = [{"type": "http.request", "body": raw}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        self._model_lists += scope["path"] == "/v1/models"
        if scope["path"] == "/model-lists":
            app = JSONResponse(self._model_lists)
        else:
            app = _reply(orjson.loads(raw)) if CANNED.encode() in raw else self._simulator
        await app(scope, receive_again, send)


def _reply(body):
    """`max_tokens` is a stream's length in seconds, and a plain answer's in bytes."""
    if "input" in body:
        length = {"content-length": str(sum(map(len, _vectors(body))))}
        return StreamingResponse(_vectors(body), headers=length, media_type="application/json")
    if body.get("stream"):
        return StreamingResponse(_tokens(body["max_tokens"]), media_type="text/event-stream")
    if body.get("logprobs"):
        return StreamingResponse(_choices_with_logprobs(body), media_type="application/json")
    return Response(orjson.dumps(completion("ship " * (body["max_tokens"] // 5))), media_type="application/json")


async def _tokens(seconds):
    for _ in range(seconds * 4):
        yield chunk({"content": " ship"})
        await asyncio.sleep(0.25)
    yield chunk(finish_reason="stop") + chunk(usage=USAGE) + DONE


async def _choices_with_logprobs(body):
    token = {"token": " ship", "logprob": -0.0123456789, "bytes": list(b" ship")}
    logprobs = {"content": [{**token, "top_logprobs": [token] * body["top_logprobs"]}] * TOKENS_PER_CHOICE}
    choice = orjson.dumps({**completion(" ship" * TOKENS_PER_CHOICE)["choices"][0], "logprobs": logprobs})
    yield b'{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"m","choices":['
    for index in range(body["n"]):
        yield b"," * (index > 0) + choice.replace(b'"index":0', b'"index":%d' % index, 1)
    yield b'],"usage":%b}' % orjson.dumps(USAGE)


def _vectors(body):
    as_text = body.get("encoding_format") == "base64"
    vector = json.dumps(base64.b64encode(bytes(4 * DIMENSIONS)).decode() if as_text else [-0.0123456789] * DIMENSIONS)
    yield b'{"object":"list","model":"m","data":['
    for index in range(len(body["input"])):
        yield f'{"," * (index > 0)}{{"object":"embedding","index":{index},"embedding":{vector}}}'
    yield b'],"usage":{"prompt_tokens":9,"total_tokens":9}}'


def serve(listener):
    async def main(stop):
        async with listening(Engine(), listener):
            await stop.wait()

    os.nice(5)
    run_until_signal(main)
