"""Judges a trial by the clock. Load only ever adds to a time, so the quickest calls are the ones that are compared."""

from kvfence.upstream.canary.trial import (
    MAX_PODS,
    PROOF_CHANCE,
    STRANGERS_PER_POD,
    CanaryTrial,
    chance_that_best_are_ours,
)
from kvfence.upstream.canary.verdict import Instrument, State, Verdict

MAX_ROUNDS = 12
_QUICKER_RATIO, _LEAST_SAVING_SECONDS = 0.9, 0.002
_CONTROL_ROUNDS, _CONTROL_SHARE, _CONTROL_SLACK = 3, 0.25, 2
"""Without the slack, a few calls to an engine that often evicts could pass for no reuse at all."""
_SHARED_CHANCE = 0.002


def is_quicker(seconds: float, than: float) -> bool:
    return seconds < min(_QUICKER_RATIO * than, than - _LEAST_SAVING_SECONDS)


async def clock_verdict(trial: CanaryTrial, misses: int, miss_seconds: float) -> Verdict | None:
    """Takes a trial whose owner has just had a quick reply. Returns None if the owner's replies are not quick."""
    pods = min(await trial.warm(lambda reply: is_quicker(reply.seconds, miss_seconds), misses, MAX_PODS), MAX_PODS)
    own, known, fresh = list[float](), list[float](), list[float]()
    while len(fresh) < MAX_ROUNDS:
        fresh.append((await trial.fresh()).seconds)
        await trial.own()  # Some engines remember only their last prompt.
        for is_stranger in trial.turns(1):
            (known if is_stranger else own).append((await (trial.stranger() if is_stranger else trial.own())).seconds)
        if _chance(known, fresh) <= _SHARED_CHANCE:
            reason = "a request is faster once another caller has sent it"
            return Verdict(State.UNVERIFIED, reason, pods=pods, instrument=Instrument.CLOCK)
        if len(fresh) >= _CONTROL_ROUNDS and _count_quicker(own, fresh) < _CONTROL_SHARE * len(own) - _CONTROL_SLACK:
            return None
        if _chance(own, known) <= PROOF_CHANCE and not is_quicker(min(known), min(fresh)):
            return await _on_every_pod(trial, pods, known)
    return _noisy(pods)


async def _on_every_pod(trial: CanaryTrial, pods: int, known: list[float]) -> Verdict:
    watch = trial.watch()
    for _ in range(STRANGERS_PER_POD * pods - len(known)):
        if watch.is_hit((await trial.stranger()).seconds):
            return _noisy(pods)
    reason = "a request was faster for its own caller, and for no other"
    return Verdict(State.ISOLATED, reason, pods=pods, instrument=Instrument.CLOCK, watch=watch)


def _noisy(pods: int) -> Verdict:
    reason = "some requests were faster once another caller had sent them, or the engine is too busy to time"
    return Verdict(State.UNVERIFIED, reason, is_weak=True, pods=pods, instrument=Instrument.CLOCK)


def _count_quicker(ours: list[float], theirs: list[float]) -> int:
    return sum(is_quicker(seconds, min(theirs)) for seconds in ours)


def _chance(ours: list[float], theirs: list[float]) -> float:
    return chance_that_best_are_ours(_count_quicker(ours, theirs), len(ours), len(theirs))
