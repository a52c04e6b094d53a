"""Runs one row against a new gateway, while another tenant goes about its business."""

import asyncio
import os
import secrets
import statistics
import time
from collections import Counter
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field

import uvloop

from benchmarks.fairness.client import BYSTANDER, FILLERS, LIMITED, OFFENDER, Client, Target, asking
from benchmarks.fairness.rows import MIB, ROWS
from kvfence.server.connection_table import raise_open_file_limit
from tests.support.gateway import base_policy
from tests.support.process import gateway_process, resident_bytes
from tests.support.redis import redis_server

MEMORY_CAP, ROW_SECONDS, REQUEST_SECONDS = 2048 * MIB, 180, 5
MAX_RESIDENT, MAX_MEDIAN_SECONDS, MAX_SECONDS = 1280 * MIB, 0.1, 1


@dataclass
class Result:
    name: str
    peak: int = 0
    hits: list = field(default_factory=list)
    misses: list = field(default_factory=list)
    failures: Counter = field(default_factory=Counter)
    """Of the other tenant's requests, or of the run."""
    outcomes: Counter = field(default_factory=Counter)

    @property
    def problems(self):
        checks = {
            "too much memory": self.peak > MAX_RESIDENT,
            "slow hits": statistics.median(self.hits) > MAX_MEDIAN_SECONDS or max(self.hits) > MAX_SECONDS,
            "slow misses": max(self.misses) > MAX_SECONDS,
            f"failures: {dict(self.failures)}": self.failures,
            "unexpected outcomes": not self.outcomes or set(self.outcomes) - ROWS[self.name].outcomes,
        }
        return [problem for problem, is_found in checks.items() if is_found]

    def __str__(self):
        times = [f"{each * 1000:.0f}" for each in (statistics.median(self.hits), max(self.hits), max(self.misses))]
        outcomes = ", ".join(f"{count} × {outcome}" for outcome, count in self.outcomes.most_common())
        cells = [self.name, str(self.peak // MIB), *times, outcomes, "; ".join(self.problems) or "none"]
        return f"| {' | '.join(cells)} |"


def run_row(name, engine_url, offenders, seconds):
    """`offenders` is a pool of processes, so that the act does not hold up the loop that takes the times."""
    row, result = ROWS[name], Result(name)
    policy = base_policy(engine_url, [OFFENDER, LIMITED, BYSTANDER, *FILLERS])
    policy["upstreams"]["main"] = {"url": engine_url, **(row.upstream or {})}
    policy["limit_policy"] = {LIMITED: {"requests_per_minute": 1}}
    caps = [f"--{name}={most}" for name, most in (("nofile", row.open_files), ("data", row.data_bytes)) if most]
    prefix = ["prlimit", *caps] if caps else []
    settings = {"admin_listen": "127.0.0.1:0"}
    with ExitStack() as stack:
        if row.redis_memory:
            redis = stack.enter_context(redis_server("--maxmemory", row.redis_memory))
            settings |= {"redis_url": redis.url, "secret": secrets.token_hex(32)}
        gateway = stack.enter_context(gateway_process(policy, prefix, **settings))
        admin_url = gateway.events("listening")[0]["admin_url"]
        target = Target(gateway.url, admin_url, engine_url, str(gateway.folder / "policy.yaml"), seconds)
        uvloop.run(_observe(target, gateway.process, lambda: offenders.submit(offend, name, target), result))
        result.failures.update(event["event"] for event in gateway.events("request_crashed"))
    return result


def offend(name, target):
    async def act():
        async with aclosing(Client(target)) as client:
            try:
                await asyncio.wait_for(ROWS[name].act(client), ROW_SECONDS)
            except (TimeoutError, OSError) as error:
                client.outcomes[type(error).__name__] += 1
        return client.outcomes

    os.setpriority(os.PRIO_PROCESS, 0, 5)
    raise_open_file_limit()
    return uvloop.run(act())


async def _observe(target, process, start_act, result):
    async with aclosing(Client(target)) as client, asyncio.TaskGroup() as tasks:
        hit = asking()
        await client.ask(hit, BYSTANDER)
        act = asyncio.wrap_future(start_act())

        async def keep_asking(body, expected, times, pause, **headers):
            """The last request comes after the act, so it shows that the entry is still there."""
            is_last = False
            while not is_last:
                is_last, began = act.done(), time.monotonic()
                try:
                    outcome = await asyncio.wait_for(client.ask(body(), BYSTANDER, **headers), REQUEST_SECONDS)
                except TimeoutError:
                    outcome = "timeout"
                times.append(time.monotonic() - began)
                result.failures.update([] if outcome == expected else [f"{outcome} for a {expected}"])
                await asyncio.sleep(pause)

        tasks.create_task(keep_asking(lambda: hit, "hit", result.hits, 0.02))
        tasks.create_task(keep_asking(lambda: hit, "hit", result.hits, 0.1, connection="close"))
        tasks.create_task(keep_asking(asking, "200", result.misses, 0.2))
        await _cap_memory(process, act, result)
        result.outcomes = await act


async def _cap_memory(process, act, result):
    is_last = False
    while not is_last and process.poll() is None:
        is_last, result.peak = act.done(), resident_bytes(process.pid, "VmHWM")
        if result.peak > MEMORY_CAP:
            process.kill()
            process.wait()
        await asyncio.sleep(0.02)
