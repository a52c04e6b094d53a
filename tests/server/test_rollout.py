"""Real `kvfence serve` processes are stopped under load, as a rollout stops them."""

import asyncio
import json
import os
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
from starlette.responses import StreamingResponse

from kvfence.server.connection_table import ConnectionTable
from kvfence.server.listener import bind, listening
from tests.support.gateway import ANY_PORT, CHAT, base_policy, chat, eventually, key_of, sampled
from tests.support.process import gateway_process
from tests.support.relay import relay_to
from tests.support.upstream import DONE, chunk, completion

STREAM_SECONDS = float(os.environ.get("KVFENCE_TEST_STREAM_SECONDS", "0"))
"""How long each stream goes on after its gateway's SIGTERM, at the least."""
CLIENTS = 6


def port_of(served):
    return urlsplit(served.url).port


class Engine:
    """Counts aloud. An answer to `long` goes on until the test ends it."""

    def __init__(self):
        self.may_end = asyncio.Event()

    async def __call__(self, scope, receive, send):
        is_long = b"long" in (await receive())["body"]
        await StreamingResponse(self._count(is_long), media_type="text/event-stream")(scope, receive, send)

    async def _count(self, is_long):
        count = 0
        while count < 3 or (is_long and not self.may_end.is_set()):
            yield chunk({"content": f"{count} "})
            count += 1
            await asyncio.sleep(0.05)
        yield chunk({"content": "end"}, finish_reason="stop") + DONE


async def read_whole(stream):
    *numbers, last = "".join([one.choices[0].delta.content or "" async for one in stream if one.choices]).split()
    assert (numbers, last) == ([str(count) for count in range(len(numbers))], "end")


async def test_a_rolling_restart_of_two_gateways_under_load_cuts_no_stream(upstream, redis_url):
    """The relay is the Service: it sends new connections to a ready gateway, and leaves open ones where they are."""
    upstream.pages[CHAT] = engine = Engine()
    settings = {"redis_url": redis_url, "secret": os.urandom(32).hex(), "grace_seconds": 600}
    answered, is_over = [], asyncio.Event()

    async def ask(sdk, content):
        return await sdk.chat.completions.create(**sampled(content), stream=True)

    async def keep_asking(sdk):
        while not is_over.is_set():
            answered.append(await read_whole(await ask(sdk, "short")))

    with ExitStack() as processes:

        async def start():
            return await asyncio.to_thread(
                processes.enter_context, gateway_process(base_policy(upstream.url), **settings)
            )

        old = await asyncio.gather(start(), start())
        async with relay_to(port_of(old[0])) as service, asyncio.TaskGroup() as load:
            sdk = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{service.port}/v1", api_key=key_of("a"))
            for _ in range(2):
                load.create_task(keep_asking(sdk))
            staying = old[1]
            for stopping in old:
                engine.may_end.clear()
                long = [load.create_task(read_whole(await ask(sdk, "long"))) for _ in range(CLIENTS)]
                service.target = port_of(staying)
                stopping.process.terminate()
                await eventually(lambda stopping=stopping: stopping.events("draining"))
                wanted = len(answered) + CLIENTS
                await eventually(lambda wanted=wanted: len(answered) >= wanted)
                await asyncio.sleep(STREAM_SECONDS)
                assert (stopping.process.poll(), any(task.done() for task in long)) == (None, False)
                engine.may_end.set()
                await asyncio.gather(*long)
                assert await asyncio.to_thread(stopping.process.wait, 30) == 0
                statuses = [record["status"] for record in stopping.events("request", "audit")]
                assert statuses.count(200) >= CLIENTS
                assert stopping.events("checkpoint", "audit")[-1]["final"]
                if stopping is old[0]:
                    staying = await start()
            is_over.set()
        await sdk.close()


async def test_a_clients_pool_of_idle_connections_does_not_use_up_its_retries(upstream, gateway):
    upstream.pages[CHAT] = engine = Engine()
    with gateway_process(base_policy(upstream.url), grace_seconds=600) as stopping:
        async with relay_to(port_of(stopping)) as service:
            address = f"http://127.0.0.1:{service.port}/v1"
            async with openai.AsyncOpenAI(base_url=address, api_key=key_of("a")) as sdk:
                long = await sdk.chat.completions.create(**sampled("long"), stream=True)
                await asyncio.gather(*(sdk.models.list() for _ in range(CLIENTS)))
                service.target = urlsplit(gateway.url).port
                stopping.process.terminate()
                await eventually(lambda: stopping.events("draining"))
                assert (await sdk.models.list()).data
                engine.may_end.set()
                await read_whole(long)


async def test_a_slow_reader_gets_the_end_of_its_reply(upstream, gateway):
    """The request has ended, but more of its reply is left than the kernel's buffers take."""
    upstream.will(completion(answer := "word " * 10_000))
    body = json.dumps(chat()).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: t\r\napi-key: {key_of('a')}\r\ncontent-length: {len(body)}\r\n\r\n"
    listener, connections = bind(ANY_PORT), ConnectionTable()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    async with listening(gateway.app.public, listener, connections=connections):
        with socket.socket() as client, client.makefile("rb") as reader:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            client.connect(listener.getsockname())
            client.sendall(head.encode() + body)
            await asyncio.to_thread(client.recv, 1, socket.MSG_PEEK)
            draining = asyncio.create_task(gateway.app.drain.wait(600, connections))
            await asyncio.wait([draining], timeout=0.3)
            assert not draining.done()
            assert answer.encode() in await asyncio.to_thread(reader.read)
            await draining
