"""Runs each upstream's canary once, and reports the vLLM plugin's state and problems."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

from kvfence.admin.prefixes import UNSERVED_FIX
from kvfence.apis.engines import AUTO, Fence, recognised
from kvfence.apis.registry import APIS
from kvfence.auth.tenant import Tenant
from kvfence.cli.check.prefixes import PrefixCheck, prefixes_for
from kvfence.cli.check.result import CheckResult
from kvfence.errors import UpstreamError
from kvfence.pipeline.snapshot import PolicySnapshot
from kvfence.upstream.addresses import SHARED_FIX, AddressBook
from kvfence.upstream.canary.check import Hints, check
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.monitor import MODELS_AT_START
from kvfence.upstream.canary.router import Pod, router_verdict
from kvfence.upstream.canary.target import FIRST_API
from kvfence.upstream.canary.verdict import LEAK_FIX, Channel, State, Verdict, failed_verdict, pods_counted_by
from kvfence.upstream.catalog import model_names_at, models_everywhere
from kvfence.upstream.client import UpstreamClient
from kvfence.upstream.plugin.calls import plugin_status
from kvfence.upstream.plugin.status import PluginStatus, partitioned_on
from kvfence.upstream.public.prefix import PreparedPrefix
from kvfence.upstream.routing import Upstream, engine_urls
from kvfence.upstream.transport import PooledTransport

CHECK_SECONDS = 600
_TENANTS_SHOWN = 5
_PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy", "HTTP_PROXY", "http_proxy")

Emit = Callable[[CheckResult], None]


async def check_upstreams(snapshot: PolicySnapshot) -> AsyncIterator[CheckResult]:
    """Checks all replicas at once, and yields each result as it comes."""
    client, found = UpstreamClient(PooledTransport()), asyncio.Queue[CheckResult | None]()
    await (addresses := AddressBook()).look_up(snapshot.router.upstreams)
    sharing = addresses.sharing(snapshot.router.upstreams)
    upstreams = [replace(one, shares_address=one.name in sharing) for one in snapshot.router.upstreams]
    checks = asyncio.gather(*(_upstream(client, snapshot, one, found.put_nowait) for one in upstreams))
    checks.add_done_callback(lambda _: found.put_nowait(None))
    try:
        while result := await found.get():
            yield result
        for name in sorted(set(snapshot.policy.public_prefixes).difference(*await checks)):
            yield CheckResult(name, "warning", "No upstream serves a model of this public prefix.", UNSERVED_FIX)
    finally:
        checks.cancel()
        await client.close()


async def _upstream(client: UpstreamClient, snapshot: PolicySnapshot, upstream: Upstream, emit: Emit) -> list[str]:
    """Returns the names of the public prefixes whose models it serves."""
    if upstream.shares_address:
        emit(
            CheckResult(upstream.name, "warning", "It is not dedicated: another upstream has its address.", SHARED_FIX)
        )
    if not (urls := await engine_urls(upstream)):
        fix = f"Start the engine, or correct its {'pods' if upstream.policy.pods else 'url'}."
        emit(CheckResult(upstream.name, "fault", "Its name has no address.", fix))
        return []
    with suppress(UpstreamError):
        upstream = replace(upstream, found_engine=recognised(await models_everywhere(client, upstream)))
        emit(_engine(upstream))
    prefixes = await prefixes_for(client, snapshot, upstream)

    async def check_replica(url: str) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        async for result in _replica(client, upstream, url, verdicts):
            emit(result)
        for result in await _plugin(client, snapshot, upstream, url, prefixes, pods_counted_by(verdicts.values())):
            emit(result)
        return verdicts

    found = dict(zip(urls, await asyncio.gather(*map(check_replica, urls)), strict=True))
    for url in upstream.policy.url if upstream.policy.pods else ():
        async for result in _router(client, upstream, url, found):
            emit(result)
    return [prefix.name for prefix in prefixes]


async def _plugin(
    client: UpstreamClient,
    snapshot: PolicySnapshot,
    upstream: Upstream,
    url: str,
    prefixes: Sequence[PreparedPrefix],
    pods: int,
) -> list[CheckResult]:
    subject, tenants = f"{upstream.name} {url}\nKV cache", snapshot.directory.in_use()
    try:
        models = await model_names_at(client, upstream, url)
    except UpstreamError:
        return []  # `_replica` has reported it.
    partitioned = partitioned_on(upstream, models, snapshot.router, tenants)
    try:
        status = await plugin_status(client, upstream, url)
    except UpstreamError as error:
        return [CheckResult(subject, "fault" if partitioned else "warning", error.message, "See the engine's log.")]
    public = PrefixCheck(client, upstream, url, status)
    found = [result async for result in public.run([one for one in prefixes if one.model in models], pods)]
    if faults := list(_plugin_faults(subject, status, partitioned, public.tokens)):
        return [*faults, *found]
    return [CheckResult(subject, "ok", _pool_finding(status, tenants)), *found] if upstream.engine.has_plugin else found


def _engine(upstream: Upstream) -> CheckResult:
    named, found = upstream.policy.engine, upstream.found_engine
    if named not in (AUTO, found) and "generic" not in (named, found):
        return CheckResult(
            upstream.name, "warning", f"The policy says {named}, and it says {found}.", "Remove `engine:`."
        )
    how = "as the policy says" if named != AUTO else "by its own word"
    if named == AUTO and upstream.engine_name == "generic":
        how = "unknown to kvfence"
    return CheckResult(upstream.name, "ok", f"Engine: {upstream.engine_name}, {how}.")


async def _replica(
    client: UpstreamClient, upstream: Upstream, url: str, verdicts: dict[str, Verdict]
) -> AsyncIterator[CheckResult]:
    subject = f"{upstream.name} {url}"
    try:
        models = await model_names_at(client, upstream, url)
    except UpstreamError as error:
        yield CheckResult(subject, "fault", error.message, _way_to_reach(upstream, error))
        return
    if upstream.canary is None and upstream.is_dedicated:
        yield CheckResult(subject, "ok", "Reachable, and dedicated to one tenant.")
    elif upstream.canary is None:
        yield CheckResult(subject, "warning", "Reachable. Its canary is off.", "Set canary: true.")
    elif not models:
        yield CheckResult(subject, "fault", "It serves none of its models.", "Correct `models` in the policy.")
    else:
        for model, api in product(models[:MODELS_AT_START], APIS.values()):
            caller = CanaryClient(client, upstream, url, api, model)
            if api.generates and (result := await _route(caller, partial(_own_verdict, caller, verdicts))):
                yield result


async def _router(
    client: UpstreamClient, upstream: Upstream, url: str, found: Mapping[str, Mapping[str, Verdict]]
) -> AsyncIterator[CheckResult]:
    """`found` has each pod's first verdict for each model."""
    models = list(dict.fromkeys(model for verdicts in found.values() for model in verdicts))
    try:
        await model_names_at(client, upstream, url)
    except UpstreamError as error:
        yield CheckResult(f"{upstream.name} {url}", "fault", error.message, "Start the router, or correct its url.")
        return
    vouched = dict(
        zip(found, await asyncio.gather(*(_is_vouched_for(client, upstream, pod) for pod in found)), strict=True)
    )
    for model, api in product(models[:MODELS_AT_START], APIS.values()):
        caller = CanaryClient(client, upstream, url, api, model)
        pods = [Pod(pod, verdicts[model].words, vouched[pod]) for pod, verdicts in found.items() if model in verdicts]
        run = partial(router_verdict, caller, pods) if caller.fence is Fence.SALT else partial(_own_verdict, caller, {})
        if api.generates and (result := await _route(caller, run)):
            yield result


async def _is_vouched_for(client: UpstreamClient, upstream: Upstream, url: str) -> bool:
    with suppress(UpstreamError):
        return (await plugin_status(client, upstream, url)).vouches
    return False


def _way_to_reach(upstream: Upstream, error: UpstreamError) -> str:
    variable = next((name for name in _PROXY_VARIABLES if os.environ.get(name)), None)
    if variable and error.never_sent and not upstream.proxy:
        return f"{variable} is set, but kvfence uses only the upstream's `proxy` setting. Set that, or correct its url."
    return "Start the engine, or correct its url or key."


async def _own_verdict(caller: CanaryClient, verdicts: dict[str, Verdict]) -> Verdict:
    """`verdicts` keeps each model's first. The length at which it showed reuse serves for the other routes."""
    first = verdicts.get(caller.model)
    verdict = await check(caller, Channel.PREFIX, Hints(first.words if first else 0))
    verdicts.setdefault(caller.model, verdict)
    return verdict


async def _route(caller: CanaryClient, run: Callable[[], Awaitable[Verdict]]) -> CheckResult | None:
    upstream, api = caller.upstream, caller.api
    subject = f"{upstream.name} {caller.url}\n{caller.model}\n{api.route}"
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            verdict = await run()
    except TimeoutError:
        return CheckResult(subject, "fault", "The canary did not finish in time.", "See the engine's log.")
    except UpstreamError as error:
        # Few engines have every route, so a missing route is reported only for the first API.
        if error.status == 404 and api is not FIRST_API:
            return None
        if error.is_outage or (error.status >= 500 and api is FIRST_API):
            return CheckResult(subject, "fault", error.message, "See the engine's log.")
        verdict = failed_verdict(error)
    return _result(subject, verdict, upstream)


def _result(subject: str, verdict: Verdict, upstream: Upstream) -> CheckResult:
    if verdict.is_proof:
        return CheckResult(subject, "ok", f"{verdict.state}: {verdict.reason}.")
    if verdict.state is State.LEAKING:
        return CheckResult(subject, "fault", f"leaking: {verdict.reason}.", LEAK_FIX)
    required = upstream.canary is not None and upstream.canary.require_verified
    fix = "Remove that cause, or turn require_verified off." if required else ""
    outcome = "Requests are refused." if required else "Requests carry a marker."
    return CheckResult(subject, "fault" if required else "warning", f"unverified: {verdict.reason}. {outcome}", fix)


def _plugin_faults(
    subject: str, status: PluginStatus, partitioned: list[Tenant], public_tokens: int
) -> Iterator[CheckResult]:
    """`partitioned` has the tenants that have `engine_tokens` on this replica."""
    for _, reason, remedy in status.problems:
        yield CheckResult(subject, "fault", f"{reason[0].upper()}{reason[1:]}.", remedy)
    if why := status.why_unmet(partitioned, public_tokens):
        fix = status.unmet_fix
        yield CheckResult(subject, "fault", f"engine_tokens cannot be honoured, since {why}.", fix)


def _pool_finding(status: PluginStatus, tenants: Collection[Tenant]) -> str:
    if status.ranks and not status.is_active:
        return f"The plugin is installed, and has no KV cache to share out: {status.why_off}."
    if not status.is_active:
        return f"Tenants share one KV pool, since the plugin is off: {status.why_off}."
    resident = sorted(((status.resident_tokens.get(one.partition, 0), one.id) for one in tenants), reverse=True)
    largest = ", ".join(f"{name} {tokens:,}" for tokens, name in resident[:_TENANTS_SHOWN] if tokens)
    return f"The plugin is active, with a pool of {status.pool_tokens:,} tokens. Most resident: {largest or 'none'}."
