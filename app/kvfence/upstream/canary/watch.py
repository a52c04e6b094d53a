"""A look at a proof between two checks, which mostly costs one call that the engine has cached.

An engine that stops applying the salt no longer finds the owner's blocks, so the owner's repeat misses.
"""

from dataclasses import replace
from enum import Enum, auto

from kvfence.apis.registry import APIS
from kvfence.upstream.canary.client import CanaryClient, CanaryReply
from kvfence.upstream.canary.facts import plugin_behind
from kvfence.upstream.canary.linking import Reader, link, unsalted_readers
from kvfence.upstream.canary.trial import CanaryTrial
from kvfence.upstream.canary.verdict import Instrument, Verdict

_SURE_SHARE, _LINK_TRIES = 0.8, 3


class Sight(Enum):
    HELD = auto()
    """The owner's prompt was still cached."""
    COLD = auto()
    """It was not, as after an eviction or a restart, but was then reused for its owner alone."""
    LOST = auto()
    """The owner's prompt was not reused at all, so the strangers' misses tell nothing."""
    SHARED = auto()
    """A stranger reused it."""


async def look(caller: CanaryClient, proof: Verdict, with_stranger: bool) -> Sight:
    """Strangers are also sent whenever the owner misses. Raises `UpstreamError` if a call fails."""
    watch = proof.watch
    assert watch
    caller = replace(caller, header_tokens=watch.header_tokens)
    trial = CanaryTrial.of_prompt(caller, proof.words, watch)

    def is_hit(reply: CanaryReply) -> bool:
        return reply.reused if proof.instrument is Instrument.COUNT else watch.is_hit(reply.seconds)

    first = await trial.own()
    # However busy the engine was when it was timed, a miss takes longer than the work that a hit saves.
    saving = watch.miss_seconds - watch.hit_seconds
    is_sure = proof.instrument is Instrument.COUNT or first.seconds < _SURE_SHARE * saving
    if is_hit(first) and is_sure and not with_stranger:
        return Sight.HELD
    if proof.instrument is Instrument.OTHER_ROUTE:
        return await _look_from_other_route(caller, proof)
    # A stranger's miss tells nothing until the prompt is cached again.
    is_cached = is_hit(first)
    while not is_cached and len(trial.owner_seconds) <= 2 * proof.pods + 1:
        is_cached = is_hit(await trial.own())
    for _ in range(1 if is_hit(first) and (is_sure or proof.pods == 1) else proof.pods + 1):
        if is_hit(await trial.stranger()):
            return Sight.SHARED
    return Sight.HELD if is_hit(first) else Sight.COLD if is_cached else Sight.LOST


async def _look_from_other_route(caller: CanaryClient, proof: Verdict) -> Sight:
    reporting = replace(caller, api=APIS[str(caller.upstream.engine.always_reports_on)])
    readers = [*unsalted_readers(await plugin_behind(caller)), Reader.STRANGER, Reader.OWNER]
    for _ in range(_LINK_TRIES):
        _, found_by = await link(caller, reporting, proof, readers)
        if found_by:
            return Sight.HELD if found_by is Reader.OWNER else Sight.SHARED
    return Sight.LOST
