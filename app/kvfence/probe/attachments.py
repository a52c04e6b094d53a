"""Does an image or a schema that one key sent become cheaper for another?"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvfence.probe.api import Question, UnsupportedError
from kvfence.probe.endpoint import Endpoint, RefusedError
from kvfence.probe.results import Check, Timings, Verdict
from kvfence.probe.samples import random_png, random_schema
from kvfence.probe.timing import Subject, judge_timings
from kvfence.probe.trial import Trial, letters, run_trial, timings_of

MIN_TRIALS = 24
"""A leak at a third of the family-wise level takes 22."""
MAX_TRIALS = 40
PROMPT_TOKENS = 12
# Encoding the image or compiling the schema takes far longer, so a smaller saving comes from neither cache.
_LEAST_SAVING_SECONDS = 0.001


@dataclass(frozen=True)
class Attachment:
    subject: Subject
    tokens: int
    """Roughly what it adds to a prompt."""
    draw: Callable[[random.Random], Question]
    """A question that has a new one, and no text yet."""


MEDIA = Attachment(
    Subject("media_timing", "image", MAX_TRIALS, _LEAST_SAVING_SECONDS),
    tokens=350,
    draw=lambda draws: Question("", temperature=1, png=random_png(draws)),
)
GRAMMAR = Attachment(
    Subject("grammar_timing", "schema", MAX_TRIALS, _LEAST_SAVING_SECONDS),
    tokens=0,
    draw=lambda draws: Question("", temperature=1, schema=random_schema(draws)),
)
ATTACHMENTS = (MEDIA, GRAMMAR)


async def check_attachment(
    endpoint: Endpoint, draws: random.Random, attachment: Attachment, count: int, leak_p: float
) -> tuple[Check, Timings]:
    def question(drawn: Question) -> Question:
        return replace(drawn, text=letters(draws, PROMPT_TOKENS))

    trials: list[Trial] = []
    try:
        for _ in range(count):
            trials.append(await run_trial(endpoint, draws, partial(attachment.draw, draws), question))
    except (UnsupportedError, RefusedError) as error:
        return _cut_short(attachment.subject, len(trials), error), timings_of([])
    timings = timings_of([trial for trial in trials if not trial.replayed])
    return judge_timings(timings, attachment.subject, leak_p), timings


def _cut_short(subject: Subject, trials: int, error: UnsupportedError | RefusedError) -> Check:
    """What a key may not send cannot pass between the keys. A refusal after it was served says no such thing."""
    if isinstance(error, UnsupportedError):
        return Check(subject.name, Verdict.NO_CACHE, f"This API has no place for the {subject.noun}.")
    if trials:
        return Check(subject.name, Verdict.INCONCLUSIVE, f"Trial {trials + 1} was refused ({error.said}).")
    return Check(subject.name, Verdict.NO_CACHE, f"The {subject.noun} was refused ({error.said}).")
