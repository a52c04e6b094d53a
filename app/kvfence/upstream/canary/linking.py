"""Reads on a route that reports cached tokens what was written on one that does not."""

from dataclasses import replace
from enum import Enum, auto

from kvfence.upstream.canary.client import NO_SALT, CanaryClient
from kvfence.upstream.canary.trial import CanaryTrial
from kvfence.upstream.canary.verdict import Instrument, State, Verdict
from kvfence.upstream.own_calls import despite_shedding
from kvfence.upstream.plugin.status import PluginStatus

_WRITES_PER_POD, _TRIES = 3, 5


class Reader(Enum):
    OWNER = auto()
    STRANGER = auto()
    UNSALTED = auto()


def unsalted_readers(plugin: PluginStatus) -> list[Reader]:
    """Where the plugin fails closed, a read with no salt could find nothing, and would be reported as a problem."""
    return [] if plugin.fails_closed else [Reader.UNSALTED]


async def linked_verdict(
    caller: CanaryClient, reporting: CanaryClient, proof: Verdict, plugin: PluginStatus
) -> Verdict | None:
    """Carries a proof over from the reporting route. Returns None if the two routes share no blocks.

    A read may find its own blocks if a proxy sends it twice, so each outcome must be seen twice, and the other never.
    """
    found: list[Reader] = []
    unsalted, hits_needed = unsalted_readers(plugin), 2
    for _ in range(_TRIES):
        trial, found_by = await link(caller, reporting, proof, [Reader.OWNER, *unsalted])
        found += [found_by] if found_by else []
        # Without that reader, a miss is the only sign of a write that lost its salt.
        hits_needed += not (found_by or unsalted)
        if found.count(Reader.UNSALTED) == 2:
            reason = f"a prompt sent with a salt was reused on {reporting.api.route} without one"
            return Verdict(State.LEAKING, reason, words=proof.words)
        if found == [Reader.OWNER] * hits_needed:
            await trial.own()
            assert proof.watch
            reason = f"{reporting.api.route} reused this route's prompt for its own caller, and for no other"
            watch = replace(trial.watch(), miss_seconds=min(trial.owner_seconds[0], proof.watch.miss_seconds))
            return replace(proof, reason=reason, instrument=Instrument.OTHER_ROUTE, watch=watch)
    return None


async def link(
    caller: CanaryClient, reporting: CanaryClient, proof: Verdict, readers: list[Reader]
) -> tuple[CanaryTrial, Reader | None]:
    """Writes a new prompt to every pod, and returns its trial with the first of the readers to find it cached.

    A second read would find what the first left, so if one fails, all begins again with another prompt.
    """

    async def write_and_read() -> tuple[CanaryTrial, Reader | None]:
        trial = CanaryTrial.of_prompt(caller, proof.words)
        for _ in range(_WRITES_PER_POD * proof.pods - 1):
            await trial.own()
        salts = {Reader.OWNER: trial.owner, Reader.STRANGER: None, Reader.UNSALTED: NO_SALT}
        for reader in readers:
            if (await reporting.ask_once(reporting.request(trial.prompt), salts[reader])).reused:
                return trial, reader
        return trial, None

    return await despite_shedding(write_and_read)
