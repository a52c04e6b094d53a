"""Runs each upstream's canary once."""

import asyncio

from kvfence.check.result import Level, Result
from kvfence.errors import UpstreamError
from kvfence.protocol.apis import APIS
from kvfence.upstream.canary import Canary, State, Verdict
from kvfence.upstream.catalog import model_names_at
from kvfence.upstream.client import UpstreamClient, pooled_transport
from kvfence.upstream.routing import Router, Upstream
from kvfence.upstream.watch import FIRST_API, MODELS_AT_START

CHECK_SECONDS = 600
_LEAK_FIX = (
    "Upgrade the engine, turn off its KV connector, correct `engine:`, or give each tenant one with dedicated_to."
)


async def check_upstreams(router: Router) -> list[Result]:
    client = UpstreamClient(pooled_transport())
    try:
        checks = [_replica(client, upstream, url) for upstream in router.upstreams for url in upstream.policy.url]
        return [result for results in await asyncio.gather(*checks) for result in results]
    finally:
        await client.close()


async def _replica(client: UpstreamClient, upstream: Upstream, url: str) -> list[Result]:
    subject = f"{upstream.name} {url}"
    try:
        models = await model_names_at(client, upstream, url)
        if upstream.canary is None:
            level: Level = "ok" if upstream.policy.dedicated_to else "warning"
            return [
                Result(subject, level, "Reachable. Its canary is off.", "" if level == "ok" else "Set canary: true.")
            ]
        results = [
            result for model in models[:MODELS_AT_START] for result in await _model(client, upstream, url, model)
        ]
    except (UpstreamError, TimeoutError) as error:
        finding = error.message if isinstance(error, UpstreamError) else "The canary did not finish in time."
        return [Result(subject, "fault", finding, "Start the engine, or correct its url.")]
    return results or [Result(subject, "fault", "It serves none of its models.", "Correct `models` in the policy.")]


async def _model(client: UpstreamClient, upstream: Upstream, url: str, model: str) -> list[Result]:
    results = []
    for api in APIS.values():
        if not api.generates:
            continue
        async with asyncio.timeout(CHECK_SECONDS):
            verdict = await Canary(client, upstream, url, api, model).verdict()
        # Few engines have every route.
        if api is FIRST_API or not verdict.unknown_model:
            results.append(_result(f"{upstream.name} {url}\n{model}\n{api.route}", verdict, upstream))
    return results


def _result(subject: str, verdict: Verdict, upstream: Upstream) -> Result:
    if verdict.state is State.ISOLATED:
        return Result(subject, "ok", f"isolated: {verdict.reason}.")
    if verdict.state is State.LEAKING:
        return Result(subject, "fault", f"leaking: {verdict.reason}.", _LEAK_FIX)
    required = upstream.canary is not None and upstream.canary.require_verified
    return Result(subject, "fault" if required else "warning", f"unverified: {verdict.reason}.")
