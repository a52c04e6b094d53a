"""Checks whether the sizes of a stream's events show the lengths of their tokens to someone who watches the network."""

import math
import random
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import orjson

from kvfence.cli.probe.api import ProbeApi, ProbeQuestion
from kvfence.cli.probe.endpoint import Endpoint, KeyHolder, ProbeError
from kvfence.cli.probe.results import Check, ProbeVerdict
from kvfence.cli.probe.timing import LEAK_P, sign_test

NAME = "stream_sizes"
MAX_REQUESTS = 160
ANSWER_TOKENS = 96
PAIRS = 500
TOLERATED_EDGE = 0.15
"""The most by which an isolated endpoint's guesses may differ from chance."""
_BOUND_DEVIATIONS = 2.58
"""For 99% confidence."""
_TRIES_TO_SEE_A_PAIR = 4
_SUBJECTS = ("a lighthouse", "a chemist", "an orchestra", "a locomotive", "a glacier", "an astronomer", "a library")


@dataclass(frozen=True)
class SizedToken:
    length: int
    """The bytes of text in an event."""
    size: int
    """The bytes that the event takes on the network."""


async def check_streams(endpoint: Endpoint, draws: random.Random) -> Check:
    guesses: list[int] = []
    try:
        for sent in range(1, MAX_REQUESTS + 1):
            text = f"Tell story number {draws.randrange(10**6)}, at length. It is about {draws.choice(_SUBJECTS)}."
            stream, is_compressed = await endpoint.stream(KeyHolder.OWNER, ProbeQuestion(text, ANSWER_TOKENS, 1))
            guesses += guesses_from(sized_tokens(endpoint.api, stream, is_compressed))
            if len(guesses) >= PAIRS or (not guesses and sent == _TRIES_TO_SEE_A_PAIR):
                break
    except ProbeError as error:
        return Check(NAME, ProbeVerdict.INCONCLUSIVE, f"A stream failed: {error}")
    return judge_guesses(guesses)


def sized_tokens(api: ProbeApi, stream: bytes, is_compressed: bool) -> list[SizedToken]:
    """A comment counts towards the event before it, since some servers pad with those."""
    tokens: list[SizedToken] = []
    gzip = zlib.compressobj()
    for event in stream.replace(b"\r\n", b"\n").split(b"\n\n"):
        size = len(gzip.compress(event) + gzip.flush(zlib.Z_SYNC_FLUSH) if is_compressed else event)
        if data := b"".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")):
            tokens.append(SizedToken(_text_length(api, data), size))
        elif tokens:
            tokens[-1] = replace(tokens[-1], size=tokens[-1].size + size)
    return [token for token in tokens if token.length]


def _text_length(api: ProbeApi, data: bytes) -> int:
    try:
        return len(api.streamed_text(orjson.loads(data)).encode())
    except (ValueError, LookupError, TypeError, AttributeError):
        return 0


def guesses_from(tokens: Iterable[SizedToken]) -> Iterator[int]:
    """Guesses that the larger of two events holds the longer text. Yields 1 if so, -1 if not, and 0 for equal sizes.

    The two are neighbours, so that a size which drifts is no evidence. No event is used twice.
    """
    first = None
    for token in tokens:
        if first and first.length != token.length:
            agreement = (token.length - first.length) * (token.size - first.size)
            yield (agreement > 0) - (agreement < 0)
            first = None
        else:
            first = token


def judge_guesses(guesses: list[int]) -> Check:
    pairs = len(guesses)
    if 2 * 0.5**pairs >= LEAK_P:
        detail = f"The streams had {pairs} pairs of events with texts of unequal length, too few to show a leak."
        return Check(NAME, ProbeVerdict.INCONCLUSIVE, detail, {"pairs": pairs})
    # A guess that is always wrong tells as much as one that is always right.
    p = min(1, 2 * min(sign_test(guesses), sign_test([-guess for guess in guesses])))
    accuracy = 0.5 + sum(guesses) / pairs / 2
    figures = {"pairs": pairs, "accuracy": accuracy, "p": p}
    summary = f"The larger event held the longer token in {accuracy:.0%} of {pairs} pairs, where chance is 50%"
    if p < LEAK_P:
        return Check(NAME, ProbeVerdict.LEAK, f"{summary} (p = {p:.1e}).", figures)
    if abs(accuracy - 0.5) + _BOUND_DEVIATIONS * 0.5 / math.sqrt(pairs) < TOLERATED_EDGE:
        return Check(NAME, ProbeVerdict.ISOLATED, f"{summary}.", figures)
    return Check(NAME, ProbeVerdict.INCONCLUSIVE, f"{summary}. That neither shows a leak nor rules one out.", figures)
