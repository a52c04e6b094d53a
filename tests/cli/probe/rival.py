"""A small gateway with caches of many kinds, whose latency passes on a clock of its own."""

import hashlib
import random
import uuid
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse

from kvfence.cli.probe.endpoint import ProbeClock


def exact(body):
    return str(body)


def semantic(body):
    return body["messages"][-1]["content"].replace("How can", "How do")


def by_opening(body):
    return body["messages"][-1]["content"][:100]


@dataclass
class Rival:
    cache_key: object = None
    shared_entries: bool = False
    shared_room: bool = False
    shared_prefixes: bool = False
    reports_tokens: bool = True
    capacity: int = 10_000
    ttl: float = 1e9
    shows: str = "id"
    """How a hit shows: id, header or nothing."""
    samples: bool = False
    fixed_id: str | None = None
    limit_every: int = 0
    model: str = "m"

    def __post_init__(self):
        self.now, self.calls, self.pauses = 0, 0, []
        self.rooms, self.prefixes = defaultdict(OrderedDict), set()
        self.noise = random.Random(0)
        self.clock = ProbeClock(lambda: self.now, self._sleep)

    async def _sleep(self, seconds):
        self.pauses.append(seconds)
        self.now += seconds

    async def __call__(self, scope, receive, send):
        await (await self._reply(Request(scope, receive)))(scope, receive, send)

    async def _reply(self, request):
        if request.method == "GET":
            return JSONResponse({"data": [{"id": self.model}]})
        self.calls += 1
        self.now += 0.01 + self.noise.random() / 100
        if self.limit_every and self.calls % self.limit_every == 0:
            return JSONResponse({}, 429, {"retry-after": "7"})
        body, tenant = await request.json(), request.headers.get("authorization")
        if "response_format" in body or isinstance(body["messages"][-1]["content"], list):
            return JSONResponse({"error": {"message": "This model takes plain text."}}, 400)
        if not self.cache_key:
            return JSONResponse(self._generate(body, tenant))
        room = self.rooms[None if self.shared_room or self.shared_entries else tenant]
        key = (None if self.shared_entries else tenant, self.cache_key(body))
        hit = key in room and self.now - room[key][0] < self.ttl
        if not hit:
            room[key] = self.now, self._generate(body, tenant)
        room.move_to_end(key)
        if len(room) > self.capacity:
            room.popitem(last=False)
        reply = room[key][1] if self.shows == "id" else room[key][1] | {"id": uuid.uuid4().hex}
        return JSONResponse(reply, headers={"x-cache": "HIT" if hit else "MISS"} if self.shows == "header" else {})

    def _generate(self, body, tenant):
        prompt = " ".join(message["content"] for message in body["messages"])
        prefix = (None if self.shared_prefixes else tenant, prompt[:150])
        total = len(prompt.split())
        cached = 75 if prefix in self.prefixes and total > 75 else 3
        self.prefixes.add(prefix)
        self.now += (total - cached) / 1000
        seed = uuid.uuid4().hex if self.samples and body["temperature"] else prompt
        text = (
            body["messages"][0]["content"] if len(body["messages"]) > 1 else hashlib.sha256(seed.encode()).hexdigest()
        )
        usage = {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached}}
        return {
            "id": self.fixed_id or uuid.uuid4().hex,
            "choices": [{"message": {"content": text}}],
            "usage": usage if self.reports_tokens else None,
        }
