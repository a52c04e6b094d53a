"""The floor: kvfence's server and HTTP client with nothing between them, but for parsing each event of a stream."""

import asyncio
import sys

import orjson
import uvloop

from kvfence.apis.sse import EventDecoder
from kvfence.policy.models import UpstreamPolicy
from kvfence.server.connection import connection_of
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream.client import MAX_REPLY_BYTES, UpstreamClient
from kvfence.upstream.routing import Upstream
from kvfence.upstream.transport import PooledTransport


class Relay:
    def __init__(self, upstream):
        self._url = f"{upstream}/v1/chat/completions"
        self._upstream = Upstream("main", UpstreamPolicy(url=upstream), None, None)
        self._client = UpstreamClient(PooledTransport())

    async def __call__(self, scope, receive, send):
        async with self._client.open(self._upstream, self._url, await _body(receive)) as reply:
            kind = b"text/event-stream" if reply.is_stream else b"application/json"
            connection_of(scope).hold_head()
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
            if reply.is_stream:
                await _relay_events(reply, send)
            else:
                await send({"type": "http.response.body", "body": await reply.read(MAX_REPLY_BYTES)})


async def _body(receive):
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    return b"".join(message.get("body", b"") for message in messages)


async def _relay_events(reply, send):
    decoder = EventDecoder()
    while chunk := await reply.next_chunk():
        for event in decoder.feed(chunk):
            if event.data != b"[DONE]":
                orjson.loads(event.data)
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})


async def main(port, upstream):
    async with listening(Relay(upstream), Address("127.0.0.1", int(port))):
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
