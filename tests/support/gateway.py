"""A whole gateway on a loopback port, with tenants `a` and `b`."""

import asyncio
import json
import secrets
import time
from contextlib import asynccontextmanager

import httpx
import openai
import yaml

from kvfence.app import gateway_app
from kvfence.auth.keys import digest_of
from kvfence.server.listener import listening
from kvfence.settings import Address, Settings

ANY_PORT = Address("127.0.0.1", 0)
ADMIN_KEY = "the-admin-key-of-these-tests"
CHAT = "/v1/chat/completions"
HIT, MISS = "kvfence; hit", "kvfence; fwd=miss"


def key_of(tenant):
    return f"kvf_key-of-{tenant}"


def chat(content="Hello?", **fields):
    """At temperature 0, so that it is cached."""
    return {"model": "m", "messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def sampled(content="Hello?", **fields):
    """With no temperature, which Anthropic's SDK has no argument for."""
    return {"model": "m", "messages": chat(content)["messages"], **fields}


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return {**base, **{name: merged(base.get(name), value) for name, value in changes.items()}}


def base_policy(upstream_url, tenants=("a", "b")):
    return {
        "upstreams": {"main": {"url": upstream_url, "canary": False}},
        "tenants": {name: {"keys": [digest_of(key_of(name))]} for name in tenants},
    }


async def eventually(check, seconds=60):
    """Waits until the check, plain or async, returns something true."""
    async with asyncio.timeout(seconds):
        while True:
            result = check()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


class Clock:
    """The real time, plus what a test has skipped."""

    def __init__(self):
        self.skipped = 0

    def __call__(self):
        return time.time() + self.skipped


class Running:
    def __init__(self, url, app, settings, policy, clock, http):
        self.url, self.app, self.settings, self.policy, self.clock, self.http = url, app, settings, policy, clock, http

    def sdk(self, tenant="a"):
        return openai.AsyncOpenAI(
            base_url=self.url + "/v1", api_key=key_of(tenant), max_retries=0, http_client=self.http
        )

    async def request(self, method, path, tenant="a", headers=None, **options):
        headers = {"authorization": f"Bearer {key_of(tenant)}", **(headers or {})}
        return await self.http.request(method, path, headers=headers, **options)

    async def post(self, body=None, tenant="a", path=CHAT, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(chat() if body is None else body)
        return await self.request("POST", path, tenant, headers, content=content)

    async def admin(self, method, path, key=ADMIN_KEY, headers=None, **options):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app.admin), base_url="http://admin") as client:
            headers = {"authorization": f"Bearer {key}", **(headers or {})}
            return await client.request(method, path, headers=headers, **options)

    async def status_of(self, *args, **options):
        reply = await self.post(*args, **options)
        assert reply.status_code == 200, reply.text
        return reply.headers["cache-status"]

    def audit(self, event="request"):
        lines = self.settings.audit_log.read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def new_verdicts(self):
        return [run for run in self.audit("canary") if run["changed"]]

    async def ready(self):
        async def is_ready():
            return (await self.http.get("/readyz")).is_success

        await eventually(is_ready)
        return self

    async def record_of(self, reply):
        request_id = reply.headers["x-request-id"]
        return (await eventually(lambda: [r for r in self.audit() if r["request_id"] == request_id]))[0]

    async def reload(self, **changes):
        before = self.app.policy.current
        self.policy = merged(self.policy, changes)
        write_policy(self.settings.policy, self.policy)
        await eventually(lambda: self.app.policy.current is not before)


def write_policy(path, policy):
    path.write_text(yaml.safe_dump(policy, sort_keys=False))


@asynccontextmanager
async def running_gateway(folder, policy, transport=None, **settings):
    folder = folder / secrets.token_hex(4)
    folder.mkdir()
    write_policy(folder / "policy.yaml", policy)
    settings = {"secret": secrets.token_hex(32), "audit_log": folder / "audit.jsonl", **settings}
    settings, clock = Settings(policy=folder / "policy.yaml", **settings), Clock()
    async with (
        gateway_app(settings, transport, clock) as app,
        listening(app.public, ANY_PORT, grace_seconds=1) as url,
        httpx.AsyncClient(base_url=url, timeout=60, verify=False, limits=httpx.Limits(max_connections=None)) as http,
    ):
        yield Running(url, app, settings, policy, clock, http)


def apart_from_identity(reply):
    """A hit has ids and a time of its own."""
    if isinstance(reply, list):
        return list(map(apart_from_identity, reply))
    if not isinstance(reply, dict):
        return reply
    own = ("id", "call_id", "created", "created_at")
    return {name: apart_from_identity(value) for name, value in reply.items() if name not in own}
