"""Checks the engine's own prefix-cache fence, using the cached token counts that the engine reports."""

import re
from dataclasses import replace

from kvfence.apis.engines import Fence
from kvfence.apis.registry import APIS
from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient, new_salt, random_prompt
from kvfence.upstream.canary.timing import MAX_PODS, unmarked_verdict
from kvfence.upstream.canary.verdict import State, Verdict
from kvfence.upstream.client import suppress_lasting_errors

PROMPT_WORDS = (320, 1280)
"""Prompt lengths to try. The second is for engines that cache nothing as short as the first."""
MAX_WARMING_CALLS = 256
_HITS_PER_POD = 3
_STRANGERS_PER_POD, _FEWEST_STRANGERS = 4, 6
_MAX_METRICS_BYTES = 16 * 2**20
_CACHING_OFF = re.compile(rb'^vllm:cache_config_info\{[^\n]*\benable_prefix_caching="(\w+)"', re.MULTILINE)


async def prefix_verdict(caller: CanaryClient) -> Verdict:
    engine = caller.upstream.engine
    if verdict := await _reported_verdict(caller):
        return verdict
    if caller.api.verbatim:
        return await unmarked_verdict(caller)
    if engine.fence_for(caller.api.route) is Fence.SALT:
        with suppress_lasting_errors():
            if verdict := await _cross_route_verdict(caller):
                return verdict
        if await _reports_caching_off(caller) and (await unmarked_verdict(caller)).state is State.ISOLATED:
            return Verdict(State.ISOLATED, "its prefix cache is off, and the clock agrees")
    return Verdict(State.UNVERIFIED, f"no reuse was seen: {engine.reuse_shown_by}")


class _PrefixTrial:
    """One random prompt, sent first under one salt (its owner) and then under new salts (strangers)."""

    def __init__(self, caller: CanaryClient, words: int) -> None:
        self.caller, self.words, self.pods = caller, words, 0
        self.prompt, self.owner = random_prompt(words), new_salt()
        self._fence = caller.upstream.engine.fence_for(caller.api.route)

    async def warm(self) -> bool:
        """Returns whether there was any reuse. Each pod behind the URL misses once, which is how they are counted."""
        streak = 0
        for calls in range(MAX_WARMING_CALLS):
            if streak > _HITS_PER_POD * self.pods or self.pods == calls > MAX_PODS:
                break
            reused = await self.reuses(self.owner)
            streak, self.pods = (streak + 1, self.pods) if reused else (0, self.pods + 1)
            if self.pods > 2 * MAX_PODS:
                break
        return calls > self.pods

    async def verdict(self) -> Verdict:
        # Strangers go in runs, so that behind a round-robin each run reaches every pod.
        pods = min(max(self.pods, 1), MAX_PODS)
        owner_misses = 0
        for _ in range(_FEWEST_STRANGERS if pods == 1 else _STRANGERS_PER_POD):
            for _ in range(pods):
                if await self.reuses(new_salt()):
                    reason = f"one caller's prompt was reused for another, despite the fence ({self._fence})"
                    return Verdict(State.LEAKING, reason)
            owner_misses += not await self.reuses(self.owner)
        # Where calls are spread at random, one pod may still have been cold.
        if self.pods > MAX_PODS or owner_misses > (pods > 1):
            reason = f"reuse was erratic, as behind a URL that hides over {MAX_PODS} pods; list each replica's URL"
            return Verdict(State.UNVERIFIED, reason, is_transient=True, pods=pods)
        return Verdict(State.ISOLATED, "a prompt was reused for its own caller, and for no other", pods=pods)

    async def reuses(self, salt: str | None, caller: CanaryClient | None = None) -> bool:
        """Returns whether the prompt was cached. With no salt, imitates a router that drops `cache_salt`."""
        caller = caller or self.caller
        marked = self._fence is Fence.MARKER and not caller.api.verbatim
        isolated = caller.isolated(caller.api.smallest_request(self.prompt), salt or self.owner, marked)
        if salt is None:
            isolated = isolated.with_body(
                {name: value for name, value in isolated.body.items() if name != "cache_salt"}
            )
        elif self._fence is Fence.NO_CACHE and salt == self.owner:
            # This fence turns caching off, so the owner's control request has to turn it back on.
            isolated = isolated.with_body({**isolated.body, "cache_prompt": True})
        return (await caller.send(isolated)).reused(self.words)


async def _reported_verdict(caller: CanaryClient) -> Verdict | None:
    """Returns None if the route reports no reuse."""
    for words in PROMPT_WORDS:
        trial = _PrefixTrial(caller, words)
        try:
            if await trial.warm():
                return await trial.verdict()
        except UpstreamError as error:
            may_be_too_long = caller.api.verbatim or words != PROMPT_WORDS[0]
            if error.is_transient or error.status == 404 or not may_be_too_long:
                raise
    return None


async def _cross_route_verdict(caller: CanaryClient) -> Verdict | None:
    """Proves the salt on a route that always reports reuse, then checks that this route applies the salt too."""
    route = caller.upstream.engine.always_reports_on
    if route is None or route == caller.api.route:
        return None
    reporting = caller.on(APIS[route])
    verdict = await _reported_verdict(reporting)
    if verdict is None or verdict.state is not State.ISOLATED:
        return verdict
    trial = _PrefixTrial(caller, PROMPT_WORDS[0])
    for _ in range(_HITS_PER_POD * verdict.pods - 2):
        await trial.reuses(trial.owner)
    if await trial.reuses(None, reporting):
        return Verdict(State.LEAKING, f"a prompt sent with a salt was reused on {route} without one")
    if await trial.reuses(trial.owner, reporting):
        return replace(verdict, reason=f"{route} reused this route's prompt for its own caller, and for no other")
    # The two routes render a prompt differently, so this route can only be checked by timing.
    by_timing = await unmarked_verdict(caller)
    return replace(by_timing, reason=f"the salt is proven on {route}, and here {by_timing.reason}", pods=verdict.pods)


async def _reports_caching_off(caller: CanaryClient) -> bool:
    with suppress_lasting_errors():
        async with caller.client.open(caller.upstream, caller.url + "/metrics") as reply:
            return set(_CACHING_OFF.findall(await reply.read(_MAX_METRICS_BYTES))) == {b"False"}
    return False
