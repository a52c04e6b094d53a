"""Runs each upstream's canary once."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from kvfence.check.result import Result
from kvfence.errors import UpstreamError
from kvfence.protocol.apis import APIS
from kvfence.protocol.engines import AUTO, recognised
from kvfence.upstream.canary.caller import Caller
from kvfence.upstream.canary.check import check
from kvfence.upstream.canary.verdict import Channel, State, Verdict
from kvfence.upstream.catalog import model_names_at, models_everywhere
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.routing import Router, Upstream, replica_urls
from kvfence.upstream.transport import PooledTransport
from kvfence.upstream.watch import FIRST_API, MODELS_AT_START

CHECK_SECONDS = 600
_LEAK_FIX = (
    "Upgrade the engine, turn off its KV connector, correct `engine:`, or give each tenant one with dedicated_to."
)


async def check_upstreams(router: Router) -> list[Result]:
    client = UpstreamClient(PooledTransport())
    try:
        checks = [_upstream(client, upstream) for upstream in router.upstreams]
        return [result for results in await asyncio.gather(*checks) for result in results]
    finally:
        await client.close()


async def _upstream(client: UpstreamClient, upstream: Upstream) -> list[Result]:
    try:
        urls = await replica_urls(upstream)
    except OSError:
        return [Result(upstream.name, "fault", "Its name has no address.", "Start the engine, or correct its url.")]
    found = []
    with suppress(UpstreamError):
        upstream = replace(upstream, found_engine=recognised(await models_everywhere(client, upstream)))
        found = [_engine(upstream)]
    checked = await asyncio.gather(*[_replica(client, upstream, url) for url in urls])
    return [*found, *(result for results in checked for result in results)]


def _engine(upstream: Upstream) -> Result:
    named, found = upstream.policy.engine, upstream.found_engine
    if named not in (AUTO, found) and "generic" not in (named, found):
        return Result(upstream.name, "warning", f"The policy says {named}, and it says {found}.", "Remove `engine:`.")
    how = "as the policy says" if named != AUTO else "by its own word"
    if named == AUTO and upstream.engine_name == "generic":
        how = "unknown to kvfence"
    return Result(upstream.name, "ok", f"Engine: {upstream.engine_name}, {how}.")


async def _replica(client: UpstreamClient, upstream: Upstream, url: str) -> list[Result]:
    subject = f"{upstream.name} {url}"
    try:
        models = await model_names_at(client, upstream, url)
    except UpstreamError as error:
        return [Result(subject, "fault", error.message, "Start the engine, or correct its url or key.")]
    if upstream.canary is None and upstream.policy.dedicated_to:
        return [Result(subject, "ok", "Reachable, and dedicated to one tenant.")]
    if upstream.canary is None:
        return [Result(subject, "warning", "Reachable. Its canary is off.", "Set canary: true.")]
    callers = [Caller(client, upstream, url, api, model) for model in models[:MODELS_AT_START] for api in APIS.values()]
    results = [result for caller in callers if caller.api.generates and (result := await _route(caller))]
    return results or [Result(subject, "fault", "It serves none of its models.", "Correct `models` in the policy.")]


async def _route(caller: Caller) -> Result | None:
    upstream, api = caller.upstream, caller.api
    subject = f"{upstream.name} {caller.url}\n{caller.model}\n{api.route}"
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            verdict = await check(caller, Channel.PREFIX)
    except (UpstreamError, TimeoutError) as error:
        return Result(subject, "fault", str(error) or "The canary did not finish in time.", "See the engine's log.")
    # Few engines have every route.
    return _result(subject, verdict, upstream) if api is FIRST_API or not verdict.unknown_model else None


def _result(subject: str, verdict: Verdict, upstream: Upstream) -> Result:
    if verdict.state is State.ISOLATED:
        return Result(subject, "ok", f"isolated: {verdict.reason}.")
    if verdict.state is State.LEAKING:
        return Result(subject, "fault", f"leaking: {verdict.reason}.", _LEAK_FIX)
    required = upstream.canary is not None and upstream.canary.require_verified
    fix = "Remove that cause, or turn require_verified off." if required else ""
    outcome = "Requests are refused." if required else "Requests carry a marker."
    return Result(subject, "fault" if required else "warning", f"unverified: {verdict.reason}. {outcome}", fix)
