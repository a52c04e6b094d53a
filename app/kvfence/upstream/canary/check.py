"""Runs the canary's check of one channel."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kvfence.apis.content import Json
from kvfence.apis.engines import Fence
from kvfence.apis.registry import APIS
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.counts import count_verdict
from kvfence.upstream.canary.facts import CacheFacts, facts_of, plugin_behind
from kvfence.upstream.canary.linking import linked_verdict
from kvfence.upstream.canary.public import public_verdict
from kvfence.upstream.canary.samples import random_format, random_image
from kvfence.upstream.canary.search import EVERY_POD, LENGTHS, ONE_POD, PromptSearch, Step, verdict_if_reused
from kvfence.upstream.canary.timing import is_quicker
from kvfence.upstream.canary.trial import CanaryTrial
from kvfence.upstream.canary.verdict import ANY_LENGTH, Channel, CompileTimes, State, Verdict
from kvfence.upstream.client import suppress_lasting_errors

GROW_SECONDS = 6 * 3600
"""Where nothing is reused, the long prompts are tried again only this often, or after the engine has been away."""
_SHORT_LENGTHS = LENGTHS[:2]
_TIMED_COMPILES = 4
_SALT_IS_LOST = "nothing was reused, and the plugin sees requests with no salt, as when a router drops cache_salt"
"""A plugin that fails closed hides that. After a restart it sees no gateway's salt, and the engine shares all."""

OnProgress = Callable[[Verdict], None]


class Hints(NamedTuple):
    """What earlier checks have found, which makes this one cheaper."""

    words: int = 0
    """A length at which this model showed reuse, on any route."""
    former: Verdict | None = None


async def check(
    caller: CanaryClient, channel: Channel, hints: Hints | None = None, on_progress: OnProgress = lambda _: None
) -> Verdict:
    """Raises `UpstreamError` if a call fails. `on_progress` gets what a long check has found so far."""
    if channel is Channel.UNMARKED and caller.upstream.engine.always_shares:
        return Verdict(State.UNVERIFIED, "this engine reuses any caller's prompt")
    if channel is Channel.PUBLIC:
        return await public_verdict(caller, hints.words if hints else 0)
    has_marker = channel is Channel.PREFIX and caller.fence is Fence.MARKER and caller.api.generates
    caller = await replace(caller, marked=has_marker or channel is Channel.MEDIA).greeted()
    if channel is Channel.MEDIA:
        verdict = await _media_verdict(caller)
    elif channel is Channel.GRAMMAR:
        verdict = await _grammar_verdict(caller)
    else:
        facts = await facts_of(caller)
        verdict = await _PromptCheck(caller, channel, facts, hints or Hints()).run(on_progress)
        verdict = verdict.overruled(facts.plugin.why_distrusted)
    if channel is Channel.UNMARKED and verdict.state is State.LEAKING:
        return Verdict(State.UNVERIFIED, "a prompt with no marker is reused for any caller", words=verdict.words)
    # Only a fence that the engine applies can stop working. A marker is part of the prompt.
    return verdict if channel is Channel.PREFIX and caller.fence is not Fence.MARKER else replace(verdict, watch=None)


class _PromptCheck:
    def __init__(self, caller: CanaryClient, channel: Channel, facts: CacheFacts, hints: Hints) -> None:
        self._caller, self._facts = caller, facts
        self._takes_marker = channel is Channel.PREFIX and caller.api.generates
        former = hints.former
        self._known_steps = [Step(hints.words, EVERY_POD)] if hints.words else []
        is_recent = former and time.time() < former.grown_at + GROW_SECONDS
        self._grown = former if former and is_recent and former == self._as_now(former) else None

    async def run(self, on_progress: OnProgress) -> Verdict:
        with suppress_lasting_errors():
            if verdict := await self._by_other_route():
                return verdict
        search = PromptSearch(self._caller, self._facts, lambda covers: on_progress(self._nothing_reused(covers)))
        verdict = await search.run([*self._first_steps(search), *self._covering_steps()])
        return verdict or self._grown or replace(self._nothing_reused(search.covers), grown_at=time.time())

    def _first_steps(self, search: PromptSearch) -> list[Step]:
        """A few sends of each length find most engines' reuse, for a tenth of what it takes to rule reuse out."""
        is_hopeful = self._takes_marker and not (self._grown or self._facts.caching_is_off)
        return [
            *self._known_steps,
            *search.likely_steps(),
            *[Step(words, ONE_POD) for words in LENGTHS[1:] * is_hopeful],
        ]

    def _covering_steps(self) -> list[Step]:
        """A prompt that gets a marker in any case gains nothing from them."""
        lengths = () if self._caller.marked else _SHORT_LENGTHS if self._grown else LENGTHS
        return [Step(words, EVERY_POD) for words in lengths]

    async def _by_other_route(self) -> Verdict | None:
        caller, route = self._caller, self._caller.upstream.engine.always_reports_on
        if route in (None, caller.api.route) or caller.reports_reuse or not self._takes_marker:
            return None
        reporting = await replace(caller, api=APIS[str(route)]).greeted()
        if reporting.header_tokens != caller.header_tokens or self._facts.caching_is_off:
            return None  # The two routes have no block in common.
        search = PromptSearch(reporting, self._facts, lambda covers: None)
        proof = await search.run(self._first_steps(search))
        if proof is None or proof.state is State.LEAKING:
            return proof
        return await linked_verdict(caller, reporting, proof, self._facts.plugin) if proof.is_proof else None

    def _as_now(self, former: Verdict) -> Verdict:
        """What the engine says of its cache may have changed since then."""
        return replace(self._nothing_reused(former.covers), grown_at=former.grown_at)

    def _nothing_reused(self, covers: int) -> Verdict:
        plugin = self._facts.plugin
        is_salt_lost = plugin.misses_salts and not self._facts.caching_is_off
        return self._as_measured(covers).overruled(plugin.why_distrusted or (_SALT_IS_LOST if is_salt_lost else None))

    def _as_measured(self, covers: int) -> Verdict:
        """Where a marker fits, it is left out only if the engine itself says that it caches nothing."""
        tried = "of any length" if covers == ANY_LENGTH else f"of up to {covers:,} tokens"
        if self._takes_marker and not self._facts.caching_is_off:
            # An engine that says it caches may have more pods than the sends could warm.
            may_be_off = not (self._caller.marked or self._facts.block_tokens)
            reason = f"no reuse was seen: {self._caller.upstream.engine.reuse_shown_by}"
            return Verdict(State.UNVERIFIED, reason, is_weak=True, covers=covers if may_be_off else 0)
        return Verdict(State.UNCACHED, f"no prompt {tried} was reused, even for its own caller", True, covers=covers)


async def _media_verdict(caller: CanaryClient) -> Verdict:
    def request(seed: str) -> Json:
        return {**caller.request(""), "messages": [{"role": "user", "content": [random_image(seed)]}]}

    uncached = Verdict(State.UNCACHED, "no image was reused, even for its own caller", True, covers=ANY_LENGTH)
    return await verdict_if_reused(CanaryTrial(caller, request), EVERY_POD) or uncached


async def _grammar_verdict(caller: CanaryClient) -> Verdict:
    """Measures what sizes the hold. Nothing is proven unless the clock plainly sees a grammar being compiled."""
    trial = CanaryTrial(caller, lambda seed: {**caller.request("a"), "response_format": random_format(seed)})
    pairs = [(await caller.ask(caller.request("a")), await trial.fresh()) for _ in range(_TIMED_COMPILES)]
    plain, compiling = (sorted(reply.seconds for reply in replies) for replies in zip(*pairs, strict=True))
    times = CompileTimes(plain[0], max(compiling[0] - plain[0], 0))
    halfway = (plain[0] + compiling[0]) / 2
    trial.is_hit = lambda reply: reply.seconds < halfway
    # What the noise hides may be as large as the noise.
    at_most = replace(times, compile_seconds=max(compiling[_TIMED_COMPILES // 2] - plain[0], 0))
    noisy = Verdict(State.UNVERIFIED, "compiling a grammar is lost in the noise", is_weak=True, times=at_most)
    if not (is_quicker(plain[0], compiling[0]) and plain[_TIMED_COMPILES // 2] < halfway):
        return noisy
    for misses in range(EVERY_POD):
        if trial.is_hit(await trial.own()):
            found = await count_verdict(trial, max(misses, 1))
            if found.is_proof:
                return replace(found, reason="a grammar was faster for its own caller, and for no other", times=times)
            reason = "a grammar may be faster once another caller has sent it, so each first use is held"
            return replace(found, state=State.UNVERIFIED, reason=reason, times=times)
    # Load that has set in meanwhile would hide every hit.
    if not trial.is_hit(await caller.ask(caller.request("a"))):
        return noisy
    reason = "no grammar was reused, even for its own caller"
    uncached = Verdict(State.UNCACHED, reason, is_weak=True, covers=ANY_LENGTH, times=times)
    return uncached.overruled(_SALT_IS_LOST if (await plugin_behind(caller)).misses_salts else None)
