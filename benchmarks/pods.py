"""Counts what gateways ask of the pods behind a router, for several numbers of each.

Run from the checkout: python -m benchmarks.pods [--pods 20 200] [--gateways 1 3] [--seconds 30]
"""

import argparse
import asyncio
import json
import secrets
import time
from collections import Counter
from contextlib import AsyncExitStack
from itertools import count, product
from pathlib import Path

import httpx
import orjson

from kvfence.server.listener import listening
from tests.support.admin import bearer
from tests.support.fleet import Fleet
from tests.support.gateway import ADMIN_KEY, ANY_PORT, CHAT, base_policy, key_of, merged, sampled
from tests.support.process import gateway_process
from tests.support.redis import redis_server

PROOF_SECONDS = 900


class Pods:
    """/pod7 is one engine with the plugin, and /router takes them in turn."""

    def __init__(self, number):
        self.engines, self.asked, self._turns = [], Counter(), count()
        for _ in range(number):
            self.add()

    def add(self):
        self.engines.append(Fleet(has_plugin=True, salt_watch=_KeepsSalts()))

    async def __call__(self, scope, receive, send):
        _, name, path = scope["path"].split("/", 2)
        payload = (await receive()).get("body", b"")
        is_router = name == "router"
        engine = self.engines[next(self._turns) % len(self.engines) if is_router else int(name.removeprefix("pod"))]
        if not is_router:
            self.asked["calls" if payload else "polls"] += 1
        status, body = engine.reply_to("/" + path, payload)
        if status == 200 and path == "v1/models":
            body = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 40_960}]}
        elif status == 200 and "/" + path == CHAT:
            body |= {"choices": [{"index": 0, "message": {"content": "x"}, "finish_reason": "stop"}]}
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": body if isinstance(body, bytes) else orjson.dumps(body)})


class _KeepsSalts:
    unsalted_at, unsalted_requests = None, 0

    def salt_for(self, salt):
        return salt


def cpu_seconds(served):
    fields = Path(f"/proc/{served.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


async def until_proven(http, gateways, pods):
    began = time.monotonic()
    for served in gateways:
        while time.monotonic() < began + PROOF_SECONDS:
            reply = await http.get(served.events("listening")[0]["admin_url"] + "/upstreams", headers=bearer(ADMIN_KEY))
            (upstream,) = reply.json()["upstreams"]
            every = upstream["routers"] + upstream["replicas"]
            if len(every) == pods + 1 and all(
                [one["verdict"] for one in each["canary"]] == ["isolated"] * 4 for each in every
            ):
                break
            await asyncio.sleep(0.5 + pods / 100)
    return time.monotonic() - began


async def in_use(http, gateways, seconds):
    """Each gateway gets five requests a second."""
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        for served in gateways:
            (await http.post(served.url + CHAT, json=sampled(), headers=bearer(key_of("a")))).raise_for_status()
        await asyncio.sleep(0.2)


async def measure(number, gateway_count, seconds):
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(listening(pods := Pods(number), ANY_PORT))
        http = await stack.enter_async_context(httpx.AsyncClient(timeout=120))
        main = {"url": f"{url}/router", "pods": [f"{url}/pod{n}" for n in range(number)], "canary": True}
        policy = merged(base_policy(url), {"upstreams": {"main": main}})
        settings = {"redis_url": stack.enter_context(redis_server()).url, "secret": secrets.token_hex(32)}
        gateways = []
        for _ in range(gateway_count):
            process = gateway_process(policy, admin_listen="127.0.0.1:0", admin_key=ADMIN_KEY, **settings)
            gateways.append(await asyncio.to_thread(process.__enter__))
            stack.push_async_callback(asyncio.to_thread, process.__exit__, None, None, None)
        proof_seconds, first = await until_proven(http, gateways, number), pods.asked["calls"]
        pods.asked.clear()
        cpu = sum(map(cpu_seconds, gateways))
        await in_use(http, gateways, seconds)
        cpu, per_pod_minute = sum(map(cpu_seconds, gateways)) - cpu, 60 / seconds / number
        figures = {
            "pods": number,
            "gateways": gateway_count,
            "seconds to prove all": round(proof_seconds),
            "calls to prove a pod": round(first / number),
            "calls a minute to a pod": round(pods.asked["calls"] * per_pod_minute, 1),
            "polls a minute of a pod": round(pods.asked["polls"] * per_pod_minute, 1),
            "cores for a gateway": round(cpu / seconds / gateway_count, 2),
        }
        print(json.dumps(figures), flush=True)


async def main(pods, gateways, seconds):
    for number, gateway_count in product(pods, gateways):
        await measure(number, gateway_count, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--gateways", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--seconds", type=int, default=30)
    asyncio.run(main(**vars(parser.parse_args())))
