"""Checks whether an image or a schema that one key sent becomes cheaper for another key."""

import random
import string
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvfence.cli.probe.api import ProbeQuestion, UnsupportedError
from kvfence.cli.probe.endpoint import Endpoint, RefusedError
from kvfence.cli.probe.results import ArmTimings, Check, ProbeVerdict
from kvfence.cli.probe.timing import TimedChannel, judge_timings
from kvfence.cli.probe.trial import Trial, letters, run_trial, timings_of

MIN_TRIALS = 24
"""A sign test needs 22 trials to show a leak at a third of the family-wise significance level."""
MAX_TRIALS = 40
PROMPT_TOKENS = 12
# Encoding an image or compiling a schema takes far longer than this, so a smaller saving is not a cache hit.
_LEAST_SAVING_SECONDS = 0.001
IMAGE_PIXELS = 512
_TILE_PIXELS = 32
_PATTERN_RUNS = 16
_EXTRA_CHARACTERS = 18


@dataclass(frozen=True)
class Attachment:
    subject: TimedChannel
    tokens: int
    """The approximate number of tokens that the attachment adds to a prompt."""
    draw: Callable[[random.Random], ProbeQuestion]
    """Makes a question with a new random attachment and no text."""


MEDIA = Attachment(
    TimedChannel("media_timing", "image", MAX_TRIALS, _LEAST_SAVING_SECONDS),
    tokens=350,
    draw=lambda draws: ProbeQuestion("", temperature=1, png=random_png(draws)),
)
GRAMMAR = Attachment(
    TimedChannel("grammar_timing", "schema", MAX_TRIALS, _LEAST_SAVING_SECONDS),
    tokens=0,
    draw=lambda draws: ProbeQuestion("", temperature=1, schema=random_schema(draws)),
)
ATTACHMENTS = (MEDIA, GRAMMAR)


async def check_attachment(
    endpoint: Endpoint, draws: random.Random, attachment: Attachment, count: int, leak_p: float
) -> tuple[Check, ArmTimings]:
    def question(drawn: ProbeQuestion) -> ProbeQuestion:
        return replace(drawn, text=letters(draws, PROMPT_TOKENS))

    trials: list[Trial] = []
    try:
        for _ in range(count):
            trials.append(await run_trial(endpoint, draws, partial(attachment.draw, draws), question))
    except (UnsupportedError, RefusedError) as error:
        return _cut_short(attachment.subject, len(trials), error), timings_of([])
    timings = timings_of([trial for trial in trials if not trial.replayed])
    return judge_timings(timings, attachment.subject, leak_p), timings


def _cut_short(subject: TimedChannel, trials: int, error: UnsupportedError | RefusedError) -> Check:
    """An attachment that is refused outright cannot leak, but a refusal after a served trial is inconclusive."""
    if isinstance(error, UnsupportedError):
        return Check(subject.name, ProbeVerdict.NO_CACHE, f"This API has no place for the {subject.noun}.")
    if trials:
        return Check(subject.name, ProbeVerdict.INCONCLUSIVE, f"Trial {trials + 1} was refused ({error.said}).")
    return Check(subject.name, ProbeVerdict.NO_CACHE, f"The {subject.noun} was refused ({error.said}).")


def random_png(draws: random.Random) -> bytes:
    """Returns a PNG of flat tiles: a few kB, but as costly to an image encoder as a photograph of the same size."""
    tiles = range(IMAGE_PIXELS // _TILE_PIXELS)
    # A scanline opens with its filter type, and 0 is none.
    scanlines = (b"\0" + b"".join(draws.randbytes(3) * _TILE_PIXELS for _ in tiles) for _ in tiles)
    pixels = zlib.compress(b"".join(scanline * _TILE_PIXELS for scanline in scanlines))
    header = struct.pack(">2I5B", IMAGE_PIXELS, IMAGE_PIXELS, 8, 2, 0, 0, 0)  # 8-bit RGB, not interlaced
    return b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")


def random_schema(draws: random.Random) -> dict[str, Any]:
    """Returns a schema for one string, whose pattern is costly to compile.

    xgrammar tries the vocabulary at each state of a pattern, and a run of letters and spaces lets most tokens go far.
    It also caches single rules, so the randomness is in the character classes and not in a name beside them.
    """
    pattern = "-".join(f"[a-z {_extra_characters(draws)}]+" for _ in range(_PATTERN_RUNS))
    return {
        "type": "object",
        "properties": {"code": {"type": "string", "pattern": f"^{pattern}$"}},
        "required": ["code"],
        "additionalProperties": False,
    }


def _extra_characters(draws: random.Random) -> str:
    return "".join(draws.sample(string.ascii_uppercase + string.digits, _EXTRA_CHARACTERS))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
