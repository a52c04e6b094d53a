"""Compares two like vLLMs, each behind a gateway. Only the second has the plugin.

python -m benchmarks.plugin.engines STOCK_URL PLUGIN_URL [--chart docs/plugin.svg] [--rounds 6]
"""

import argparse
import asyncio
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.plugin.chart import chart
from tests.support.flood import Tenant, new_prompt
from tests.support.gateway import base_policy, merged
from tests.support.process import gateway_process

TENANTS = tuple("abcdefgh")
BURSTS, BURST_PROMPTS, LONG_TOKENS = 6, 8, 1000
MIN_RATIO = 0.97


async def during_a_flood(http, url, model):
    quiet, busy, prefix, points = Tenant(http, url, model, "a"), Tenant(http, url, model, "b"), new_prompt(1030), []
    await quiet.ask(prefix)
    for burst in range(BURSTS + 1):
        points.append((burst * BURST_PROMPTS, (await quiet.ask(prefix)).seconds))
        await busy.flood(BURST_PROMPTS if burst < BURSTS else 0, LONG_TOKENS)
    return points


async def tokens_per_second(http, url, model):
    """Eight tenants at once each send two new prompts, and get 48 tokens for each."""

    async def work(tenant):
        answers = [await tenant.ask(new_prompt(200), max_tokens=48, ignore_eos=True) for _ in range(2)]
        return sum(answer.total_tokens for answer in answers)

    began = time.perf_counter()
    tokens = await asyncio.gather(*(work(Tenant(http, url, model, name)) for name in TENANTS))
    return sum(tokens) / (time.perf_counter() - began)


async def compare(urls, model, options):
    async with httpx.AsyncClient(timeout=600) as http:
        series = {name: await during_a_flood(http, url, model) for name, url in urls.items()}
        for name, points in series.items():
            print(f"{name}: time to first token, ms:", *(round(seconds * 1000) for _, seconds in points), flush=True)
        if options.chart:
            options.chart.write_text(chart(series))
        ratios = []
        for number in range(1 + options.rounds):
            order = list(urls)[:: 1 if number % 2 else -1]
            rates = {name: await tokens_per_second(http, urls[name], model) for name in order}
            ratios.append(rates["With the plugin"] / rates["Stock vLLM"])
            print("Tokens a second:", {name: round(rates[name]) for name in urls}, flush=True)
    ratios = sorted(ratios[1:])  # The first round only warms them up.
    print(f"With the plugin, against stock: {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})")
    return int(statistics.median(ratios) < MIN_RATIO)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plugin.engines")
    parser.add_argument("urls", nargs=2, metavar="URL", help="stock vLLM's, then that of the one with the plugin")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    model = httpx.get(options.urls[0] + "/v1/models").json()["data"][0]["id"]
    with ExitStack() as stack:
        urls = {}
        for name, url in zip(("Stock vLLM", "With the plugin"), options.urls, strict=True):
            # No salt rotates in the run, and no canary adds to the load.
            policy = merged(base_policy(url, TENANTS), {"cache_policy": {"default": {"ttl_seconds": 10**8}}})
            urls[name] = stack.enter_context(gateway_process(policy)).url
        return asyncio.run(compare(urls, model, options))


sys.exit(main())
