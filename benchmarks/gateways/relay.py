"""The floor: kvfence's server and transport with nothing between them, but for parsing each event of a stream."""

import asyncio
import sys

import orjson
import uvloop

from kvfence.apis.sse import EventDecoder
from kvfence.server.connection import connection_of
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream.transport import PooledTransport, Request


class Relay:
    def __init__(self, upstream):
        self._url = f"{upstream}/v1/chat/completions"
        self._transport = PooledTransport()

    async def __call__(self, scope, receive, send):
        response = await self._transport.send(Request(self._url, await _body(receive), {}))
        kind = response.headers["content-type"]
        start = {
            "type": "http.response.start",
            "status": response.status,
            "headers": [(b"content-type", kind.encode())],
        }
        try:
            connection_of(scope).hold_head()
            await send(start)
            if kind == "text/event-stream":
                await _relay_events(response, send)
            else:
                await send({"type": "http.response.body", "body": b"".join([part async for part in _chunks(response)])})
        finally:
            response.close()


async def _body(receive):
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    return b"".join(message.get("body", b"") for message in messages)


async def _chunks(response):
    while chunk := await response.read():
        yield chunk


async def _relay_events(response, send):
    decoder = EventDecoder()
    while chunk := await response.read():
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
