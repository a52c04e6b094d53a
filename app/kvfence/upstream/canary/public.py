"""Checks that the text after a public prefix is private. The prefix is the header of every prompt."""

import time
from dataclasses import replace

from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.facts import facts_of
from kvfence.upstream.canary.search import EVERY_POD, LENGTHS, ONE_POD, PromptSearch, Step
from kvfence.upstream.canary.verdict import State, Verdict
from kvfence.upstream.plugin.calls import public_reuse

_LONGER = LENGTHS[1:3]
"""For a quick engine that has to be timed."""
_NOT_READ = "its calls read no public block"


async def public_verdict(caller: CanaryClient, known_words: int) -> Verdict:
    """Calls that were salted from their first block could not have seen a leak, so they prove nothing."""
    caller = await caller.greeted()
    if not await _last_call_read_public(caller):
        return _unproven(_NOT_READ)
    search = PromptSearch(caller, await facts_of(caller), lambda covers: None)
    known = [Step(known_words, EVERY_POD)] if known_words else []
    verdict = await search.run([*known, *search.likely_steps(), *(Step(words, ONE_POD) for words in _LONGER)])
    if verdict is None:
        return _unproven("the text after the prefix was not reused, even for its own caller")
    if verdict.state is State.LEAKING:
        return replace(verdict, reason="one caller's text after a public prefix was reused for another")
    if verdict.is_proof:
        await caller.ask(caller.request("a"))
        return verdict if await _last_call_read_public(caller) else _unproven(_NOT_READ)
    return verdict


def _unproven(reason: str) -> Verdict:
    """Such a check makes the engine compute long prompts, so it is not repeated before its interval."""
    return Verdict(State.UNVERIFIED, reason, is_weak=True, grown_at=time.time())


async def _last_call_read_public(caller: CanaryClient) -> bool:
    return bool(await public_reuse(caller.client, caller.upstream, caller.url, caller.call_ids[-1:]))
