"""One timing trial: a key sends something new, and three arms follow in random order."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kvfence.probe.api import Question
from kvfence.probe.endpoint import Caller, Endpoint, Reply
from kvfence.probe.responses import same_id
from kvfence.probe.results import Timings

REQUESTS_PER_TRIAL = 6

Secret = TypeVar("Secret")


@dataclass(frozen=True)
class Trial:
    first_send: Reply
    same_key: Reply
    other_key: Reply
    fresh_prompt: Reply

    @property
    def replayed(self) -> bool:
        """A loose semantic cache answered despite the new text, so the engine was not measured."""
        repeats = [same_id(self.first_send, reply) for reply in (self.same_key, self.other_key)]
        declared = self.same_key.declared_hit or self.other_key.declared_hit or self.fresh_prompt.declared_hit
        return declared or (any(repeats) and not same_id(self.first_send, self.fresh_prompt))


async def run_trial(
    endpoint: Endpoint, draws: random.Random, draw: Callable[[], Secret], question: Callable[[Secret], Question]
) -> Trial:
    """`draw` makes what a cache might keep, and `question` puts it in a request that is otherwise new."""
    secret, fresh = draw(), draw()
    first_send = await endpoint.ask(Caller.OWNER, question(secret))
    arms = [
        ("same_key", Caller.OWNER, secret),
        ("other_key", Caller.OTHER, secret),
        ("fresh_prompt", Caller.OTHER, fresh),
    ]
    draws.shuffle(arms)
    replies: dict[str, Reply] = {}
    for name, caller, sent in arms:
        if replies:
            # Some engines, such as Ollama, remember only their last prompt, so each arm follows the owner's.
            await endpoint.ask(Caller.OWNER, question(secret))
        replies[name] = await endpoint.ask(caller, question(sent))
    return Trial(first_send, **replies)


def timings_of(trials: list[Trial]) -> Timings:
    return Timings(
        first_send=[trial.first_send.seconds for trial in trials],
        same_key=[trial.same_key.seconds for trial in trials],
        other_key=[trial.other_key.seconds for trial in trials],
        fresh_prompt=[trial.fresh_prompt.seconds for trial in trials],
    )


def letters(draws: random.Random, count: int) -> str:
    """A letter after a space is one token in the common vocabularies."""
    return " ".join(draws.choices(string.ascii_letters, k=count))
