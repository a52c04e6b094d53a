"""Judges a trial in which each reply is plainly a hit or a miss, as where the engine reports cached tokens."""

import math

from kvfence.upstream.canary.trial import (
    MAX_MISSES,
    MAX_PODS,
    OWNERS_PER_STRANGER,
    PROOF_CHANCE,
    STRANGERS_PER_POD,
    CanaryTrial,
    chance_that_best_are_ours,
)
from kvfence.upstream.canary.verdict import Instrument, State, Verdict

_STRANGERS_PER_BATCH, _MAX_BATCHES = 4, 4


async def count_verdict(trial: CanaryTrial, misses: int, ranks: int = 0) -> Verdict:
    """Takes a trial whose owner has just had its first hit. `ranks` is how many the plugin says there are."""
    pods = await trial.warm(trial.is_hit, misses, MAX_MISSES)
    if pods > MAX_MISSES:
        return _erratic(
            f"as behind a URL that hides over {MAX_PODS} pods; list each replica's URL, or set pods",
            MAX_PODS,
        )
    chance, strangers = 1.0, 0
    while chance > PROOF_CHANCE:
        if strangers == _MAX_BATCHES * _STRANGERS_PER_BATCH:
            return _erratic("as on an engine that evicts a prompt at once", pods)
        if (hits := await _owner_hits_in_batch(trial)) is None:
            return await _confirmed_leak(trial, pods)
        strangers += _STRANGERS_PER_BATCH
        chance *= chance_that_best_are_ours(hits, OWNERS_PER_STRANGER * _STRANGERS_PER_BATCH, _STRANGERS_PER_BATCH)
    # One pod among many may be the one that leaks. These calls come in a row, so a round-robin takes them to each.
    if await _any_stranger_reuses(trial, STRANGERS_PER_POD * pods - strangers):
        return await _confirmed_leak(trial, pods)
    if pods > ranks > 0:
        pods = await _counted_again(trial, pods, ranks)
    reason = "a prompt was reused for its own caller, and for no other"
    return Verdict(State.ISOLATED, reason, pods=pods, instrument=Instrument.COUNT, watch=trial.watch())


async def _owner_hits_in_batch(trial: CanaryTrial) -> int | None:
    """Returns None as soon as a stranger reuses the prompt."""
    hits = 0
    for is_stranger in trial.turns(_STRANGERS_PER_BATCH):
        if not is_stranger:
            hits += trial.is_hit(await trial.own())
        elif trial.is_hit(await trial.stranger()):
            return None
    return hits


async def _any_stranger_reuses(trial: CanaryTrial, strangers: int) -> bool:
    for _ in range(strangers):
        if trial.is_hit(await trial.stranger()):
            return True
    return False


async def _confirmed_leak(trial: CanaryTrial, pods: int) -> Verdict:
    """One stranger's hit may be its own, if a proxy sent its call twice."""
    if not await _any_stranger_reuses(trial, STRANGERS_PER_POD * (pods + MAX_PODS)):
        return _erratic("since one stranger's call was reused, and no later one", pods)
    reason = f"one caller's prompt was reused for another, despite the fence ({trial.caller.fence})"
    return Verdict(State.LEAKING, reason, pods=pods)


async def _counted_again(trial: CanaryTrial, pods: int, ranks: int) -> int:
    """More misses than the plugin has ranks need not be more pods. They may be evictions, or a hybrid's."""
    again = trial.another()
    pods = min(pods, await again.warm(again.is_hit, 0, MAX_MISSES))
    if ranks < pods <= 2 * ranks and not await _second_send_ever_hits(trial, STRANGERS_PER_POD * pods):
        return math.ceil(pods / 2)
    return pods


async def _second_send_ever_hits(trial: CanaryTrial, tries: int) -> bool:
    """Tells a hybrid, whose first hit is the third send, from twice as many pods."""
    salts = [trial.caller.new_owner() for _ in range(tries)]
    for _ in range(2):
        for salt in trial.caller.draws.sample(salts, tries):
            if (await trial.caller.ask(trial.request, salt)).reused:
                return True
    return False


def _erratic(cause: str, pods: int) -> Verdict:
    return Verdict(State.UNVERIFIED, f"reuse was erratic, {cause}", is_weak=True, pods=pods)
