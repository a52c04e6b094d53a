"""The simulated engine answers requests, and the plugin's own routes answer for ranks that a test makes up."""

import time
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile

import httpx
from starlette.applications import Starlette

from kvfence.cli.demo import caches
from kvfence_vllm.guard import Guard, Obstacle
from kvfence_vllm.label import SaltWatch, call_id_of, label_of
from kvfence_vllm.public import Catalog, Sizes
from kvfence_vllm.routes import add_routes
from tests.support.gateway import ADMIN_KEY, eventually


@dataclass
class Rank:
    obstacle: Obstacle | None = None
    generates: bool = True
    partition_cost: float = 1
    connectors: list = field(default_factory=list)
    unfenced: dict = field(default_factory=dict)
    resident: Counter = field(default_factory=Counter)
    salts: SaltWatch = field(default_factory=SaltWatch)
    pool_tokens: int = 768
    stride_tokens: int = 10**9

    def __post_init__(self):
        self.restart()

    def restart(self):
        self.catalog = Catalog(Sizes(self.pool_tokens // 4, caches.BLOCK_TOKENS, self.stride_tokens), lambda _: None)

    def publish(self, call, prompt):
        self.catalog.begin(call, time.monotonic())
        if call.rendering.has_room:
            hashes = caches.block_hashes(prompt[: call.checkpoint], None)
            call.rendering.blocks.update(dict.fromkeys(hashes, 0))
            self.catalog.complete(call, hashes)

    def read_public(self, prompt, call_id, salt):
        owners = self.catalog.owners
        hashes = list(takewhile(owners.__contains__, caches.block_hashes(prompt[:-1], None)))
        if tokens := len(hashes) * caches.BLOCK_TOKENS:
            self.catalog.count_reuse(call_id, owners[hashes[-1]], tokens, salt)
        return tokens

    def kvfence_announce(self, wanted):
        return self._state() | self.catalog.announce(wanted, time.monotonic())

    def kvfence_reuse(self, call_ids):
        return self.catalog.take_reuse(call_ids)

    def hold(self, salt, tokens):
        self.resident[label_of(salt).partition] += tokens

    def kvfence_status(self):
        sizes = {"block_tokens": caches.BLOCK_TOKENS, "pool_tokens": self.pool_tokens, "max_request_tokens": 256}
        figures = {**sizes, "partition_cost": self.partition_cost, "resident_tokens": self.resident}
        return {
            **self._state(),
            **({} if self.obstacle else figures),
            "public": self._state() | self.catalog.status(),
            "generates": self.generates,
            "unfenced": self.unfenced,
            "unsalted_requests": self.salts.unsalted_requests,
            "unsalted_seconds_ago": self.salts.unsalted_at and time.time() - self.salts.unsalted_at,
        }

    def kvfence_erase(self, partition):
        done = {"erased": True, "freed_tokens": self.resident.pop(partition, 0), "running_tokens": 0, "zeroed": True}
        return self._state() | ({"erased": False} if self.obstacle else done)

    def _state(self):
        reason, remedy = self.obstacle or (None, None)
        return {"active": reason is None, "reason": reason, "remedy": remedy, "connectors": self.connectors}


class Plugin:
    """Installs itself in an upstream. It fails closed as the plugin does, and the first rank is the default."""

    def __init__(self, upstream, ranks=1, **options):
        self.ranks, self.media = [Rank(**options) for _ in range(ranks)], Guard("media")
        self.rank = self.ranks[0]
        self.is_attached, self.router_drops_salt = True, False
        self.shares_what_follows = False
        """Makes it a faulty one, which leaves the text after a public prefix unsalted."""
        self._chosen = ContextVar("rank")
        self._engine, self._routes = upstream.engine, Starlette()
        add_routes(self._routes, self._call_each_rank, self.media)
        self._prefill, self._engine.prefill = self._engine.prefill, self._salted_prefill
        upstream.engine = self

    async def __call__(self, scope, receive, send):
        self._chosen.set(self.ranks[int(dict(scope["headers"]).get(b"x-data-parallel-rank", 0))])
        await (self._routes if scope["path"].startswith("/v1/kvfence/") else self._engine)(scope, receive, send)

    async def _call_each_rank(self, method, *args):
        return [getattr(rank if self.is_attached else object(), method)(*args) for rank in self.ranks]

    async def _salted_prefill(self, prompt, salt):
        rank, given = self._chosen.get(), None if self.router_drops_salt else salt
        salt = rank.salts.salt_for(given)
        if call := rank.catalog.call_for(salt, prompt):
            rank.publish(call, prompt)
            return 0
        if (call_id := call_id_of(given)) and (public := rank.read_public(prompt, call_id, salt)):
            salt = "public" if self.shares_what_follows else salt
            self._engine._cache.add(prompt[:public], salt)
        return await self._prefill(prompt, salt)


async def console_page(gateway, path="/console"):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway.app.admin), base_url="http://admin") as browser:
        await browser.post("/console/sign-in", data={"key": ADMIN_KEY})
        return (await browser.get(path, follow_redirects=True)).text


async def metrics_have(gateway, line, has=True):
    async def check():
        return (line in (await gateway.admin("GET", "/metrics")).text) == has

    await eventually(check)


async def replica_of(gateway, that=lambda replica: replica["plugin"]):
    """Waits until the admin API describes the first replica so."""

    async def described():
        upstream = (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]
        # Until the engine is recognised, it is taken for one that can have no plugin.
        return upstream["engine"] == "vllm" and that(replica := upstream["replicas"][0]) and replica

    return await eventually(described)


async def standing(gateway, state, name="agent"):
    """Waits until the prefix is in this state on its first engine."""

    async def found():
        listed = (await gateway.admin("GET", "/prefixes")).json()["prefixes"]
        engines = next((one["engines"] for one in listed if one["name"] == name), ())
        return engines and engines[0]["state"] == state and engines[0]

    return await eventually(found)
