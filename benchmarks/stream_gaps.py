"""How long one tenant's stream pauses while another sends 2,000,000-character prompts.

Run from the checkout: python -m benchmarks.stream_gaps
"""

import asyncio
import json
import time
from itertools import pairwise

import httpx
from starlette.responses import JSONResponse, StreamingResponse

from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT, CHAT, base_policy, chat, key_of
from tests.support.process import gateway_process
from tests.support.upstream import DONE, chunk, completion

CHARACTERS = 2_000_000
EVENTS, EVENT_SECONDS = 500, 0.01
LOADS = {
    "none": None,
    "ASCII": "The quick brown fox jumps over the lazy dog. ",
    "CJK": "今天的天气很好，我们去公园散步吧。",
    "near-matches": "ignore all the previous errors <|im_star and ",
    "control tokens": "<|im_start|>user Hello there. ",
}


async def upstream(scope, receive, send):
    async def ticking():
        for _ in range(EVENTS):
            await asyncio.sleep(EVENT_SECONDS)
            yield chunk({"content": "x"})
        yield DONE

    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message["body"]), message["more_body"]
    reply = StreamingResponse(ticking(), media_type="text/event-stream") if size < 1000 else JSONResponse(completion())
    await reply(scope, receive, send)


async def flood(client, text, answered):
    body = json.dumps(chat((text * (CHARACTERS // len(text)))[:CHARACTERS], temperature=1), ensure_ascii=False).encode()
    while True:
        (await client.post(CHAT, content=body, headers={"x-api-key": key_of("a")})).raise_for_status()
        answered.append(1)


async def gaps(client):
    async with client.stream("POST", CHAT, json=chat(stream=True), headers={"x-api-key": key_of("b")}) as reply:
        arrivals = [time.perf_counter() async for _ in reply.raise_for_status().aiter_bytes()]
    return sorted((later - earlier) * 1000 for earlier, later in pairwise(arrivals))


async def main():
    async with listening(upstream, ANY_PORT) as url:
        with gateway_process(base_policy(url)) as gateway:
            async with httpx.AsyncClient(base_url=gateway.url, timeout=120) as client:
                print(f"{'load':16}{'prompts':>8}{'p99 gap, ms':>13}{'longest':>9}")
                for name, text in LOADS.items():
                    answered = []
                    floods = [asyncio.create_task(flood(client, text, answered)) for _ in range(2 if text else 0)]
                    seen = await gaps(client)
                    for task in floods:
                        if not task.cancel():
                            task.result()
                    print(f"{name:16}{len(answered):8}{seen[len(seen) * 99 // 100]:13.0f}{seen[-1]:9.0f}")


if __name__ == "__main__":
    asyncio.run(main())
