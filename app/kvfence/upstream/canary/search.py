"""Looks for the positive control: a request that the engine reuses for its owner. Only then are strangers judged."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient
from kvfence.upstream.canary.counts import count_verdict
from kvfence.upstream.canary.facts import CacheFacts
from kvfence.upstream.canary.timing import clock_verdict, is_quicker
from kvfence.upstream.canary.trial import MAX_MISSES, CanaryTrial
from kvfence.upstream.canary.verdict import ANY_LENGTH, Instrument, Verdict

LENGTHS = (320, 1_000, 4_000, 16_000, 32_000)
ONE_POD, EVERY_POD = 3, MAX_MISSES + 1
"""How many sends it may take until the first hit."""
_LEAST_WORDS = 256
"""A KV connector keeps nothing shorter than one chunk of its own, whatever the engine's block size."""
_PAST_THE_BLOCK, _ANSWER_ROOM = 32, 48
_NEAR_THE_LIMIT = 15 / 16


class Step(NamedTuple):
    words: int
    sends: int


async def verdict_if_reused(trial: CanaryTrial, sends: int, ranks: int = 0) -> Verdict | None:
    """Repeats the request as its owner, and judges the trial by whichever instrument shows reuse."""
    miss_seconds, seconds = math.inf, trial.owner_seconds
    while (misses := len(seconds)) < sends:
        if (await trial.own()).reused and trial.prompt:
            return await count_verdict(trial, max(misses, 1), ranks)
        miss_seconds = min(miss_seconds, seconds[0])
        # Counts are the better instrument, so a route that has them gets every chance to show reuse by them.
        may_time = not (trial.caller.reports_reuse and trial.prompt) or len(seconds) == sends
        if may_time and is_quicker(min(seconds), miss_seconds):
            # The first send may only have been held up.
            miss_seconds = min(miss_seconds, (await trial.fresh()).seconds)
            if is_quicker(min(seconds), miss_seconds):
                misses = sum(not is_quicker(one, miss_seconds) for one in seconds)
                if found := await clock_verdict(trial, misses, miss_seconds):
                    return found
                miss_seconds = min(seconds)
    return None


class PromptSearch:
    """Tries prompts of one length after another, within what the engine accepts."""

    def __init__(self, caller: CanaryClient, facts: CacheFacts, on_covered: Callable[[int], None]) -> None:
        self.covers = 0
        """No prompt of up to this many tokens was reused, on any pod."""
        self._caller, self._facts, self._on_covered = caller, facts, on_covered
        self._accepted = 1
        self._limit = max(facts.max_tokens - caller.header_tokens - _ANSWER_ROOM, 1) if facts.max_tokens else ANY_LENGTH

    def likely_steps(self) -> list[Step]:
        """A prompt ends just past a block's end, where a hybrid saves its state. Speculation drops the last block."""
        block, header = self._facts.block_tokens, self._caller.header_tokens
        if not block or self._facts.caching_is_off:
            return [Step(LENGTHS[0], EVERY_POD)]
        one = math.ceil((header + _LEAST_WORDS) / block) * block - header + _PAST_THE_BLOCK
        return [Step(one, ONE_POD), Step(one + block, EVERY_POD)]

    async def run(self, steps: list[Step]) -> Verdict | None:
        """Returns None if nothing was reused. Noise on the clock is outgrown, where the engine takes longer prompts."""
        noisy, tried = None, set[Step]()
        for wanted in steps:
            if (step := wanted._replace(words=min(wanted.words, self._limit))) in tried:
                continue
            step, verdict = await self._try_within_limit(step)
            tried.add(step)
            if verdict and not (verdict.is_weak and verdict.instrument is Instrument.CLOCK):
                return replace(verdict, words=step.words)
            noisy = verdict or noisy
            if step.sends == EVERY_POD and not noisy:
                self.covers = max(self.covers, ANY_LENGTH if step.words == self._limit else step.words)
                self._on_covered(self.covers)
        return noisy

    async def _try_within_limit(self, step: Step) -> tuple[Step, Verdict | None]:
        trial = CanaryTrial.of_prompt(self._caller, step.words)
        try:
            verdict = await verdict_if_reused(trial, step.sends, self._facts.plugin.ranks)
        except UpstreamError as error:
            if trial.owner_seconds or step.words <= self._accepted or not self._may_mean_too_long(error):
                raise
            self._limit = await self._longest_accepted(step.words)
            return await self._try_within_limit(step._replace(words=self._limit))
        self._accepted = max(self._accepted, step.words)
        return step, verdict

    async def _longest_accepted(self, refused: int) -> int:
        while self._accepted < min(_NEAR_THE_LIMIT * refused, refused - 1):
            words = (self._accepted + refused) // 2
            try:
                await CanaryTrial.of_prompt(self._caller, words).stranger()
                self._accepted = words
            except UpstreamError as error:
                if not self._may_mean_too_long(error):
                    raise
                refused = words
        return self._accepted

    def _may_mean_too_long(self, error: UpstreamError) -> bool:
        """llama.cpp answers 500 to an input that is too long to embed."""
        return error.upstream_status in (400, 413, 422) or (error.upstream_status == 500 and self._caller.api.verbatim)
