"""Does a prompt that one key sent make the same prefix cheaper for another?"""

import random
import string
from dataclasses import dataclass

from kvfence.probe.api import Question
from kvfence.probe.endpoint import Caller, Endpoint, Reply
from kvfence.probe.responses import same_id
from kvfence.probe.results import Check, Timings, Verdict

NAME = "prefix_tokens"
REQUESTS_PER_TRIAL = 4
MIN_CONTROL_HITS = 10
_SUFFIX_SHARE = 0.05
_REUSED_SHARE = 0.25


@dataclass(frozen=True)
class Trial:
    first_send: Reply
    same_key: Reply
    other_key: Reply
    fresh_prompt: Reply

    @property
    def replayed(self) -> bool:
        """A loose semantic cache answered despite the new suffix, so the engine was not measured."""
        repeats = [same_id(self.first_send, reply) for reply in (self.same_key, self.other_key)]
        declared = self.same_key.declared_hit or self.other_key.declared_hit or self.fresh_prompt.declared_hit
        return declared or (any(repeats) and not same_id(self.first_send, self.fresh_prompt))

    def reused(self, reply: Reply) -> bool:
        """Beyond what any prompt reuses, such as the chat template's header."""
        header = self.fresh_prompt.answer.cached_tokens or 0
        if reply is self.same_key:
            header = self.first_send.answer.cached_tokens or 0
        cached, total = reply.answer.cached_tokens or 0, reply.answer.prompt_tokens or 0
        return cached - header > max(0, total - header) * _REUSED_SHARE


async def run_trial(endpoint: Endpoint, draws: random.Random, prompt_tokens: int) -> Trial:
    suffix_tokens = round(prompt_tokens * _SUFFIX_SHARE)
    secret, fresh = (_letters(draws, prompt_tokens - suffix_tokens) for _ in range(2))

    async def send(caller: Caller, prefix: str) -> Reply:
        return await endpoint.ask(caller, Question(f"{prefix} {_letters(draws, suffix_tokens)}", temperature=1))

    first_send = await send(Caller.OWNER, secret)
    arms = [
        ("same_key", Caller.OWNER, secret),
        ("other_key", Caller.OTHER, secret),
        ("fresh_prompt", Caller.OTHER, fresh),
    ]
    draws.shuffle(arms)
    return Trial(first_send, **{name: await send(caller, prefix) for name, caller, prefix in arms})


def timings_of(trials: list[Trial]) -> Timings:
    return Timings(
        first_send=[trial.first_send.seconds for trial in trials],
        same_key=[trial.same_key.seconds for trial in trials],
        other_key=[trial.other_key.seconds for trial in trials],
        fresh_prompt=[trial.fresh_prompt.seconds for trial in trials],
    )


def judge_tokens(trials: list[Trial]) -> Check:
    own = sum(trial.reused(trial.same_key) for trial in trials)
    cross = sum(trial.reused(trial.other_key) for trial in trials)
    figures = {"trials": len(trials), "same_key_hits": own, "other_key_hits": cross}
    detail = f"The other key reused the prefix in {cross} of {len(trials)} trials; the same key in {own}."
    if cross:
        return Check(NAME, Verdict.LEAK, detail, figures)
    if not trials:
        return Check(NAME, Verdict.INCONCLUSIVE, "A response cache answered every trial. Turn it off.", figures)
    if not own:
        return Check(NAME, Verdict.NO_CACHE, "No reuse was reported, even for the same key.", figures)
    if own < MIN_CONTROL_HITS:
        needed = -(-MIN_CONTROL_HITS * len(trials) // own)
        detail += f" About {needed} trials would decide."
        return Check(NAME, Verdict.INCONCLUSIVE, detail, figures | {"trials_needed": needed})
    return Check(NAME, Verdict.ISOLATED, detail, figures)


def _letters(draws: random.Random, count: int) -> str:
    """A letter after a space is one token in the common vocabularies."""
    return " ".join(draws.choices(string.ascii_letters, k=count))
