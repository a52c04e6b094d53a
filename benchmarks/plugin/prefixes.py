"""Twenty tenants with a common opening, on two like vLLMs with a small pool. Only the second has the plugin.

python -m benchmarks.plugin.prefixes STOCK_URL PLUGIN_URL [--tokens 4000] [--chart docs/prefixes.svg]
"""

import argparse
import asyncio
import json
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.plugin.chart import bars
from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.opening import PublicOpening
from kvfence.cli.probe.run import ProbePlan, run_probe
from tests.support.flood import new_prompt
from tests.support.gateway import CHAT, base_policy, eventually, key_of, merged
from tests.support.process import gateway_process

TENANTS, NEWCOMERS = [f"t{number}" for number in range(20)], [f"n{number}" for number in range(5)]
TURNS, AT_ONCE, QUESTION_TOKENS, ANSWER_TOKENS = 2, 4, 100, 16
UNSALTED, SALTED, KVFENCE = "No salt, which leaks", "A salt for each tenant", "kvfence"
LEAST_REUSE, LEAST_RATE, LEAST_HEAD_START = 0.95, 2, 5


class Figures(NamedTuple):
    reuse: float
    requests_per_second: float
    first_token_seconds: float


def body_of(model, opening, question):
    return {"model": model, "messages": [{"role": "system", "content": opening}, {"role": "user", "content": question}]}


async def measure(http, url, model, opening, salts):
    async def ask(tenant, max_tokens=ANSWER_TOKENS):
        fields = {"max_tokens": max_tokens, "ignore_eos": True, "cache_salt": salts.get(tenant)}
        body, began = body_of(model, opening, new_prompt(QUESTION_TOKENS)) | fields, time.perf_counter()
        reply = await http.post(url + CHAT, json=body, headers={"x-api-key": key_of(tenant)})
        return reply.raise_for_status().json()["usage"], time.perf_counter() - began

    async def work(queue):
        return [(await ask(tenant))[0] for tenant in queue]

    await ask(TENANTS[0])  # The unsalted engine, too, starts with the opening cached.
    waits = [(await ask(tenant, 1))[1] for tenant in NEWCOMERS]
    queue, began = iter(TENANTS * TURNS), time.perf_counter()
    usages = [usage for part in await asyncio.gather(*(work(queue) for _ in range(AT_ONCE))) for usage in part]
    cached = sum((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) for usage in usages)
    reuse = cached / sum(usage["prompt_tokens"] for usage in usages)
    return Figures(reuse, len(usages) / (time.perf_counter() - began), statistics.median(waits))


async def through_kvfence(http, url, model, opening, file):
    """The canary is on, and the prefix is read only once that has proven it."""
    file.write_text(json.dumps(body := body_of(model, opening, "Hello")))
    changes = {
        "upstreams": {"main": {"canary": True}},
        "cache_policy": {"default": {"ttl_seconds": 10**8}},
        "public_prefixes": {"app": {"request": str(file)}},
    }
    with gateway_process(merged(base_policy(url, TENANTS + NEWCOMERS), changes)) as gateway:
        await eventually(lambda: asyncio.sleep(1, _is_proven(gateway)), 900)
        figures = await measure(http, gateway.url, model, opening, {})
        target = Target(gateway.url, key_of("t0"), key_of("t1"), model=model, api=APIS["chat"])
        plan = ProbePlan(10, 400, only=frozenset({"prefix_tokens", "public_tail"}), opening=PublicOpening(body))
        return figures, {check.verdict for check in (await run_probe(target, plan)).checks}


def _is_proven(gateway):
    runs = gateway.events("canary", "audit") if (gateway.folder / "audit").exists() else []
    proven = {(run["channel"], run["route"]) for run in runs if run["verdict"] == "isolated"}
    return len(proven) > 4 and any(channel == "public" for channel, _ in proven)


async def compare(stock, plugin, options):
    async with httpx.AsyncClient(timeout=900) as http:
        model, opening = (await http.get(stock + "/v1/models")).json()["data"][0]["id"], new_prompt(options.tokens)
        salts = {tenant: secrets.token_hex(16) for tenant in TENANTS + NEWCOMERS}
        ways = {UNSALTED: await measure(http, stock, model, opening, {})}
        ways[SALTED] = await measure(http, stock, model, opening, salts)
        with tempfile.TemporaryDirectory() as folder:
            ways[KVFENCE], verdicts = await through_kvfence(http, plugin, model, opening, Path(folder) / "app.json")
    return ways, verdicts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plugin.prefixes")
    parser.add_argument("urls", nargs=2, metavar="URL", help="stock vLLM's, then that of the one with the plugin")
    parser.add_argument("--tokens", type=int, default=4000, help="the length of the opening")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    ways, verdicts = asyncio.run(compare(*options.urls, options))
    print("| | Prompt tokens reused | Requests a second | A new tenant's first token |\n|---|--:|--:|--:|")
    for name, (reuse, rate, seconds) in ways.items():
        print(f"| {name} | {reuse:.1%} | {rate:.2f} | {seconds:.2f} s |")
    print("The probe says:", *verdicts)
    if options.chart:
        panels = {
            "Prompt tokens reused": "{:.0%}",
            "Requests a second": "{:.2f}",
            "A new tenant's first token": "{:.2f} s",
        }
        title = f"{len(TENANTS)} tenants with a common opening of {options.tokens:,} tokens"
        options.chart.write_text(bars(title, panels, ways))
    ours, salted = ways[KVFENCE], ways[SALTED]
    return not (
        ours.reuse >= LEAST_REUSE * ways[UNSALTED].reuse
        and ours.requests_per_second >= LEAST_RATE * salted.requests_per_second
        and ours.first_token_seconds * LEAST_HEAD_START <= salted.first_token_seconds
        and verdicts == {"isolated"}
    )


sys.exit(main())
