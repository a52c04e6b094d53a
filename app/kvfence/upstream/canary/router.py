"""Checks that a router passes the salt on to its pods. Their own canaries show that they honour it.

A stranger's miss behind a router proves nothing, since it may have gone to another pod. So both tests here look for
something that can happen only if the salt has arrived.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import NamedTuple

from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.facts import facts_of
from kvfence.upstream.canary.search import PromptSearch
from kvfence.upstream.canary.trial import MAX_MISSES, STRANGERS_PER_POD, CanaryTrial
from kvfence.upstream.canary.verdict import Instrument, State, Verdict

IN_USE_SECONDS = 15
"""How often a router that is in use is checked, unless every pod's plugin would catch a lost salt."""
_BAD_SALT = "no/salt" * 20
_TRIES, _PODS_AT_ONCE = 3, 16
_DROPPED = "the router drops cache_salt"


class Pod(NamedTuple):
    url: str
    words: int = 0
    """A length at which it has shown reuse."""
    is_vouched_for: bool = False
    misses_salts: bool = False


async def router_verdict(caller: CanaryClient, pods: Sequence[Pod], former: Verdict | None = None) -> Verdict:
    """`former` is a recent proof, which stands again if one cheap call bears it out."""
    if not pods:
        raise UpstreamError(502, "upstream_unreachable", "none of the router's pods answers")
    caller = await replace(caller, is_spread=True).greeted()
    if former and (is_passed_on := await _passes_on_bad_salt(caller, pods[0], 1)) is not None:
        return former if is_passed_on else _dropped(pods)
    by_reuse = await _by_reuse(caller, pods) if caller.reports_reuse else None
    # A malformed salt leaves an error in the engine's log, so it is sent only where reuse has not decided.
    if by_reuse and by_reuse.state is not State.UNVERIFIED:
        return by_reuse
    if (is_passed_on := await _passes_on_bad_salt(caller, pods[0], STRANGERS_PER_POD * len(pods))) is False:
        return _dropped(pods)
    if by_reuse:
        return by_reuse
    if is_passed_on:
        return _proof("a pod's refusal of a malformed salt came back through the router", None)
    reason = f"nothing shows that the router keeps cache_salt: {caller.upstream.engine.reuse_shown_by}"
    return Verdict(State.UNVERIFIED, reason)


async def _passes_on_bad_salt(caller: CanaryClient, pod: Pod, calls: int) -> bool | None:
    """Returns None if the engine takes any salt, or if a refusal may be the router's own."""
    if (engines_words := await replace(caller, url=pod.url).refusal_of(_BAD_SALT)) is None:
        return None
    for _ in range(calls):
        if (routers_words := await caller.refusal_of(_BAD_SALT)) != engines_words:
            return False if routers_words is None else None
    return True


async def _by_reuse(caller: CanaryClient, pods: Sequence[Pod]) -> Verdict | None:
    """Every pod is given a new prompt under one salt. A call that loses the salt, or goes to another pod, then misses.

    A router may lose it on the way to only some pods, so there are calls for each. Returns None if they reuse nothing.
    """
    words = max(pod.words for pod in pods) or await _likely_words(replace(caller, url=pods[0].url))
    calls = range(STRANGERS_PER_POD * len(pods))
    for _ in range(_TRIES):
        trial = CanaryTrial.of_prompt(caller, words)
        if not await _warm(trial, pods):
            return None
        if not await _any(not (await trial.own()).reused for _ in calls):
            return _proof("calls through the router reused what its pods held under that salt", Instrument.COUNT)
        # One stranger's hit may be its own, if the router sent its call twice.
        if all([await _any((await trial.stranger()).reused for _ in calls) for _ in range(2)]):
            return Verdict(State.LEAKING, _DROPPED)
    reason = "calls through the router missed what its pods held, so it drops cache_salt or has other pods"
    return Verdict(State.UNVERIFIED, reason)


async def _any(results: AsyncGenerator[bool, None]) -> bool:
    async with aclosing(results):
        async for result in results:
            if result:
                return True
    return False


async def _likely_words(pod: CanaryClient) -> int:
    return PromptSearch(pod, await facts_of(pod), lambda covers: None).likely_steps()[-1].words


async def _warm(trial: CanaryTrial, pods: Sequence[Pod]) -> bool:
    """Returns whether any pod now reuses the trial's prompt."""
    turns = asyncio.Semaphore(_PODS_AT_ONCE)

    async def warm(pod: Pod) -> bool:
        async with turns:
            with suppress(UpstreamError):
                return await trial.at(pod.url).warm(trial.is_hit, 0, MAX_MISSES) <= MAX_MISSES
        return False

    return any(await asyncio.gather(*map(warm, pods)))


def _proof(reason: str, instrument: Instrument | None) -> Verdict:
    return Verdict(State.ISOLATED, reason, instrument=instrument, grown_at=time.time())


def _dropped(pods: Sequence[Pod]) -> Verdict:
    if all(pod.is_vouched_for for pod in pods):
        return Verdict(State.UNVERIFIED, f"{_DROPPED}, so the pods' plugins let nothing be reused", is_contained=True)
    return Verdict(State.LEAKING, _DROPPED)
