"""Runs rounds of traffic, each with one fault of Redis, and reports what went wrong."""

import asyncio
import itertools
import os
import random
import secrets
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp

from benchmarks.soak.engine import Engine
from benchmarks.soak.faults import TOPOLOGIES
from benchmarks.soak.hostile import Hostile
from benchmarks.soak.traffic import HOSTILE, TENANTS, THROTTLED, Request, WrongReplyError, any_request, outcome_of
from kvfence.server.heap import TRIM_SECONDS
from tests.support.gateway import CHAT, base_policy, chat, eventually, merged
from tests.support.process import gateway_process, resident_bytes

MIN_REQUESTS, MAX_REQUESTS = 1000, 1_000_000
ROUND_REQUESTS, ROUND_SECONDS, REQUEST_SECONDS, RECOVERY_SECONDS = 2500, 300, 60, 30
MAX_ROUNDS = 40
CLIENTS = 32
WARM_UP_ROUNDS, MAX_GROWTH = 8, 0.05
POLICY = {
    "upstreams": {"main": {"engine": "vllm", "assert_tenant": True, "max_concurrency": 8}},
    "cache_policy": {"default": {"max_entries": 100}, HOSTILE: {"max_entries": 10_000}},
    "limit_policy": {
        "default": {"requests_per_minute": 10**6, "tokens_per_minute": 10**9, "max_concurrency": 1000},
        THROTTLED: {"requests_per_minute": 10},
        HOSTILE: {"max_concurrency": 8},
    },
}


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    hostile: Counter = field(default_factory=Counter)
    """How the hostile tenant's requests ended. They come on top of the others."""
    faults: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    resident_mib: list = field(default_factory=list)
    """Each gateway's, after each round."""
    seconds: float = 0

    def __str__(self):
        memory = [" ".join(f"{size:.1f}" for size in sizes) for sizes in zip(*self.resident_mib, strict=True)]
        lines = [
            f"{self.outcomes.total()} requests in {self.seconds:.0f} s: {dict(self.outcomes.most_common())}",
            f"The hostile tenant: {dict(self.hostile.most_common())}",
            f"Redis: {dict(self.faults)}",
            *[f"Resident MiB by round: {sizes}" for sizes in memory],
            f"{len(self.problems)} problems",
        ]
        return "\n".join([*lines, *self.problems[:20]])


async def soak(topology, requests, seed):
    """Memory is judged only in a run that outlasts the warm-up."""
    began, report, engine, chance = time.monotonic(), Report(), Engine(seed), random.Random(seed)
    async with AsyncExitStack() as stack:
        redis = TOPOLOGIES[topology](stack)
        policy = merged(base_policy(await stack.enter_async_context(engine.serving()), [*TENANTS, HOSTILE]), POLICY)
        settings = {"redis_url": await redis.start(), "secret": secrets.token_hex(32), "audit_log": os.devnull}
        gateways = [stack.enter_context(gateway_process(policy, **settings)) for _ in range(2)]
        http = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(REQUEST_SECONDS)
            )
        )
        clients = Clients(http, [gateway.url for gateway in gateways], engine, report, random.Random(seed))
        rounds = max(len(redis.faults), min(requests // ROUND_REQUESTS, MAX_ROUNDS))
        for number, fault in zip(range(rounds), itertools.cycle(redis.faults)):
            batch = [any_request(chance) for _ in range(number, requests, rounds)]
            try:
                await clients.round(batch, fault)
            except TimeoutError:
                report.problems.append(f"Redis {fault.__name__}: traffic stalled, or hits did not return")
            if report.problems:
                break
            if rounds > WARM_UP_ROUNDS and number + 1 in (WARM_UP_ROUNDS, rounds):
                # These two are compared, so they must not hold what the round's last uploads have just freed.
                await asyncio.sleep(TRIM_SECONDS + 1)
            report.resident_mib.append([resident_bytes(gateway.process.pid) / 2**20 for gateway in gateways])
        report.problems += [line for gateway in gateways for line in errors_in(gateway.log)]
    if engine.shared_salts:
        report.problems.append(f"{engine.shared_salts} calls carried another tenant's salt")
    report.problems += growth(report.resident_mib)
    report.seconds = time.monotonic() - began
    return report


class Clients:
    def __init__(self, http, urls, engine, report, chance):
        self._http, self._urls, self._engine, self._report = http, urls, engine, report
        self._hostile, self._chance = Hostile(self._send), chance
        report.hostile = self._hostile.outcomes

    async def round(self, batch, fault):
        """The fault strikes with requests in flight and lasts for the second quarter, so Redis recovers under load."""
        pending, done = enumerate(batch), self._report.outcomes
        before = done.total()

        def reached(part):
            return eventually(lambda: done.total() - before >= len(batch) * part, ROUND_SECONDS)

        async with asyncio.timeout(ROUND_SECONDS), asyncio.TaskGroup() as clients:
            for _ in range(CLIENTS):
                clients.create_task(self._send_all(pending))
            clients.create_task(self._misbehave(reached))
            await reached(1 / 4)
            async with fault():
                self._report.faults[fault.__name__] += 1
                await reached(1 / 2)
        await eventually(self._hits_are_shared, RECOVERY_SECONDS)

    async def _misbehave(self, reached):
        """Each act meets each gateway once a round, in an order that changes, so that it also meets each fault."""
        # The first stays first: a fault during a flood can leave the tenant's slots taken, and then it gets no reply.
        first, *others = itertools.product(self._hostile.acts, self._urls)
        turns = [first, *self._chance.sample(others, len(others))]
        for number, (act, url) in enumerate(turns, 1):
            try:
                async with act(url):
                    await reached(number / len(turns))
            except (WrongReplyError, OSError) as error:
                self._report.problems.append(f"{act.__name__}: {error!r}")

    async def _send_all(self, pending):
        for number, request in pending:
            self._report.outcomes.update([await self._send(self._urls[number % 2], request)])

    async def _hits_are_shared(self):
        request = Request(TENANTS[-1], CHAT, chat(secrets.token_hex(8), max_tokens=16))
        return [await self._send(url, request) for url in self._urls] == ["miss", "hit"]

    async def _send(self, url, request):
        try:
            return await outcome_of(self._http, url, request, self._engine.failed)
        except (WrongReplyError, aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
            self._report.problems.append(f"{request}: {error!r}")
            return "wrong"


def errors_in(log):
    """A 500 that no client stayed to read is still in the gateway's log."""
    return [line[:500] for line in log.splitlines() if '"level":"error"' in line or line.startswith("Traceback")]


def growth(resident_mib):
    if len(resident_mib) <= WARM_UP_ROUNDS:
        return []
    return [
        f"A gateway grew from {warm:.1f} to {last:.1f} MiB after the warm-up"
        for warm, last in zip(resident_mib[WARM_UP_ROUNDS - 1], resident_mib[-1], strict=True)
        if last > warm * (1 + MAX_GROWTH)
    ]
