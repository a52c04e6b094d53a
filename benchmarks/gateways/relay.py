"""The floor: kvfence's server and transport with nothing between them, but for parsing each event of a stream."""

import asyncio
import sys

import httpx
import orjson
import uvloop

from kvfence.apis.sse import EventDecoder
from kvfence.server.connection import connection_of
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream.transport import PooledTransport


class Relay:
    def __init__(self, upstream):
        self._url = httpx.URL(f"{upstream}/v1/chat/completions")
        self._transport = PooledTransport()

    async def __call__(self, scope, receive, send):
        request = httpx.Request("POST", self._url, stream=httpx.ByteStream(await _body(receive)))
        response = await self._transport.handle_async_request(request)
        kind = response.headers["content-type"]
        start = {
            "type": "http.response.start",
            "status": response.status_code,
            "headers": [(b"content-type", kind.encode())],
        }
        try:
            connection_of(scope).hold_head()
            await send(start)
            if kind == "text/event-stream":
                await _relay_events(response, send)
            else:
                await send({"type": "http.response.body", "body": b"".join([part async for part in response.stream])})
        finally:
            await response.aclose()


async def _body(receive):
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    return b"".join(message.get("body", b"") for message in messages)


async def _relay_events(response, send):
    decoder = EventDecoder()
    async for chunk in response.stream:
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
