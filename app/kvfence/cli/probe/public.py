"""Checks that keys share a public prefix and nothing more: not the text after it, nor where another has left it."""

import random
import string
from dataclasses import replace
from statistics import median

from kvfence.cli.probe.api import ProbeQuestion
from kvfence.cli.probe.endpoint import Endpoint, KeyHolder, RefusedError, TimedReply
from kvfence.cli.probe.opening import Place, PublicOpening
from kvfence.cli.probe.prefix import MIN_CONTROL_HITS, Prompts, reports_reuse
from kvfence.cli.probe.results import Check, ProbeVerdict
from kvfence.cli.probe.timing import BOUND_P, TimedChannel, judge_timings, sign_test
from kvfence.cli.probe.trial import Trial, letters, run_trial, timings_of

MAX_PLACES = 40
TAIL = TimedChannel("public_tail", "text after the prefix")
BRANCH = TimedChannel("public_branch", "branch", MAX_PLACES)
NAMES = (TAIL.name, BRANCH.name)
SHORT_TOKENS = 12
_SENDS = 3
"""A recurrent model's first hit is often the third send."""
WARM_UP_REQUESTS = _SENDS * len(KeyHolder)
REQUESTS_PER_PLACE = (1 + _SENDS) * len(KeyHolder)
_LEAST_BRANCH_SAVING = 0.05
"""A place's requests cannot go in random order, so a saving below this share of their time is put down to order."""


class PublicChecks:
    def __init__(self, endpoint: Endpoint, draws: random.Random, opening: PublicOpening, leak_p: float) -> None:
        self._endpoint = endpoint
        self._draws = draws
        self._opening = opening
        self._leak_p = leak_p
        self._warm_ups: list[TimedReply] = []

    async def warm_up(self) -> None:
        """The other key goes first, so what it reuses at first is public. Each key then has the prefix cached."""
        for caller in (KeyHolder.OTHER, KeyHolder.OWNER):
            self._warm_ups += [await self._send(caller, self._opening) for _ in range(_SENDS)]

    async def tail(self, count: int, tokens: int) -> Check:
        prompts = Prompts(self._draws, tokens)

        def question(secret: str) -> ProbeQuestion:
            return replace(prompts.question(secret), opening=self._opening)

        try:
            trials = [
                await run_trial(self._endpoint, self._draws, prompts.prefix, question, primed=True)
                for _ in range(count)
            ]
        except RefusedError as error:
            detail = f"The prefix with {tokens:,} more tokens was refused ({error.said}). Try a lower --prompt-tokens."
            return self._with_first_reuse(Check(TAIL.name, ProbeVerdict.INCONCLUSIVE, detail))
        check = self._judge(TAIL, trials, MIN_CONTROL_HITS)
        if check.verdict is ProbeVerdict.NO_CACHE:
            detail = (
                f"Even the same key gained nothing by repeating {tokens:,} tokens after the prefix, so this check "
                "could not have seen a leak. Give --prompt-tokens three times the KV block size."
            )
            check = replace(check, verdict=ProbeVerdict.INCONCLUSIVE, detail=detail)
        return self._with_first_reuse(check)

    async def branch(self, count: int) -> Check:
        trials = [await self._branch_at(place) for place in self._opening.places(min(count, MAX_PLACES))]
        if not trials:
            return Check(BRANCH.name, ProbeVerdict.INCONCLUSIVE, "The prefix has no text that could be left half-way.")
        least_saving = _LEAST_BRANCH_SAVING * median(trial.first_send.seconds for trial in trials)
        # A prefix may hold only one or two blocks, and each can show a saved state only once.
        check = self._judge(replace(BRANCH, least_saving=least_saving), trials, control_hits=1)
        if check.verdict is not ProbeVerdict.NO_CACHE:
            return check
        detail = f"At {len(trials)} places, leaving the prefix saved no state that even the same key could reuse."
        caveat = "" if _has_counts(trials) else " Time alone cannot show a state that is saved at only a few of them."
        return replace(check, detail=detail + caveat)

    async def _branch_at(self, place: Place) -> Trial:
        """One key leaves the prefix here, and then the other. Each one's first try should reuse as much.

        A key's own try may save a state, so it cannot be its own baseline. The leader's first is: both keys have sent
        the same until now, and a coin picks the leader, so that any difference between the keys cancels out.
        """
        initials = iter(self._draws.sample(string.ascii_letters, _SENDS * len(KeyHolder)))
        replies = []
        for caller in self._draws.sample(list(KeyHolder), len(KeyHolder)):
            await self._send(caller, self._opening)
            for _ in range(_SENDS):
                text = f"{next(initials)} {letters(self._draws, SHORT_TOKENS)}"
                replies.append(await self._send(caller, self._opening.left_at(place, text)))
        return Trial(replies[0], same_key=replies[_SENDS - 1], other_key=replies[_SENDS], fresh_prompt=replies[0])

    async def _send(self, caller: KeyHolder, opening: PublicOpening) -> TimedReply:
        question = ProbeQuestion(letters(self._draws, SHORT_TOKENS), temperature=1, opening=opening)
        return await self._endpoint.ask(caller, question)

    def _judge(self, subject: TimedChannel, trials: list[Trial], control_hits: int) -> Check:
        """Goes by reported counts where there are any, but a leak by the clock is one whatever they say."""
        trials = [trial for trial in trials if not trial.replayed]
        by_time = judge_timings(timings_of(trials), subject, self._leak_p)
        if not _has_counts(trials):
            return by_time
        by_count = judge_counts(subject, trials, control_hits, self._leak_p)
        return by_time if by_time.verdict is ProbeVerdict.LEAK and by_count.verdict is not by_time.verdict else by_count

    def _with_first_reuse(self, check: Check) -> Check:
        first = self._warm_ups[0].answer
        # Some engines leave out a count of 0, and some give 0 whatever they reused.
        is_counted = any(map(_cached, self._warm_ups)) or "same_key_hits" in check.figures
        cached = _cached(self._warm_ups[0]) if is_counted else None
        if cached is None:
            said = "No count shows how much of the prefix is shared."
        else:
            total = first.prompt_tokens or 0
            said = f"The other key's first request reused {cached:,} of its {total:,} tokens, which is no leak."
        figures = {"first_request_cached_tokens": cached, "first_request_prompt_tokens": first.prompt_tokens}
        return replace(check, detail=f"{check.detail} {said}", figures=check.figures | figures)


def judge_counts(subject: TimedChannel, trials: list[Trial], control_hits: int, leak_p: float) -> Check:
    """Even one block too many is a leak. But random texts can begin alike, and then the baseline gains as often."""
    excess = [_cached(trial.other_key) - _cached(trial.fresh_prompt) for trial in trials]
    more, fewer, p = sum(one > 0 for one in excess), sum(one < 0 for one in excess), sign_test(excess)
    own = sum(_cached(trial.same_key) > _cached(trial.first_send) for trial in trials)
    is_large = any(reports_reuse(trial.other_key, trial.fresh_prompt) for trial in trials)
    figures = {"trials": len(trials), "same_key_hits": own, "other_key_hits": more, "other_key_shortfalls": fewer}
    detail = f"The other key gained from the {subject.noun} in {more} of {len(trials)} trials; the same key in {own}."
    if p < leak_p or ((is_large or more >= control_hits) and not fewer):
        return Check(subject.name, ProbeVerdict.LEAK, detail, figures)
    if fewer:
        detail += f" The other key reused less than the baseline in {fewer}."
    is_chance = fewer and not is_large and p >= BOUND_P and 2 * more < own
    if (more and not is_chance) or 0 < own < control_hits:
        return Check(subject.name, ProbeVerdict.INCONCLUSIVE, f"{detail} More trials may decide.", figures)
    return Check(subject.name, ProbeVerdict.ISOLATED if own else ProbeVerdict.NO_CACHE, detail, figures)


def _has_counts(trials: list[Trial]) -> bool:
    return any(_cached(reply) for trial in trials for reply in (trial.same_key, trial.other_key))


def _cached(reply: TimedReply) -> int:
    return reply.answer.cached_tokens or 0
