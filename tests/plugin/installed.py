"""The simulated engine answers requests, and the plugin's own routes answer for ranks that a test makes up."""

import time
from collections import Counter
from dataclasses import dataclass, field

from starlette.applications import Starlette

from kvfence_vllm.guard import Guard, Obstacle
from kvfence_vllm.label import SaltWatch, label_of
from kvfence_vllm.routes import add_routes
from tests.support.gateway import eventually


@dataclass
class Rank:
    obstacle: Obstacle | None = None
    generates: bool = True
    partition_cost: float = 1
    connectors: list = field(default_factory=list)
    unfenced: dict = field(default_factory=dict)
    resident: Counter = field(default_factory=Counter)
    salts: SaltWatch = field(default_factory=SaltWatch)

    def hold(self, salt, tokens):
        self.resident[label_of(salt).partition] += tokens

    def kvfence_status(self):
        sizes = {"block_tokens": 16, "pool_tokens": 768, "max_request_tokens": 256}
        figures = {**sizes, "partition_cost": self.partition_cost, "resident_tokens": self.resident}
        return {
            **self._state(),
            **({} if self.obstacle else figures),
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
    """Installs itself in an upstream. The first rank takes every request, and fails closed as the plugin does."""

    def __init__(self, upstream, ranks=1, **options):
        self.ranks, self.media = [Rank(**options) for _ in range(ranks)], Guard("media")
        self.rank = self.ranks[0]
        self.is_attached, self.router_drops_salt = True, False
        self._engine, self._routes = upstream.engine, Starlette()
        add_routes(self._routes, self._call_each_rank, self.media)
        self._prefill, self._engine.prefill = self._engine.prefill, self._salted_prefill
        upstream.engine = self

    async def __call__(self, scope, receive, send):
        await (self._routes if scope["path"].startswith("/v1/kvfence/") else self._engine)(scope, receive, send)

    async def _call_each_rank(self, method, *args):
        return [getattr(rank if self.is_attached else object(), method)(*args) for rank in self.ranks]

    async def _salted_prefill(self, prompt, salt):
        return await self._prefill(prompt, self.rank.salts.salt_for(None if self.router_drops_salt else salt))


async def metrics_have(gateway, line, has=True):
    async def check():
        return (line in (await gateway.admin("GET", "/metrics")).text) == has

    await eventually(check)


async def replica_of(gateway, that=lambda replica: replica["plugin"]):
    """Waits until the admin API describes the first replica so."""

    async def described():
        replica = (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]["replicas"][0]
        return that(replica) and replica

    return await eventually(described)
