"""Timing checks, which test whether a request is faster for one caller (a stranger) after another (its owner)."""

import base64
import os
import secrets
import string
import struct
import zlib
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from kvfence.apis.content import Json
from kvfence.errors import UpstreamError
from kvfence.upstream.canary.client import CanaryClient, CanaryReply, new_salt, random_prompt
from kvfence.upstream.canary.verdict import State, Verdict

MAX_PODS = 16
ROUNDS = 12
_PROMPT_WORDS = (320, 80, 20)
"""Prompt lengths to try, longest first. Some embedding models accept only very short prompts."""
_LONG_PROMPT_WORDS, _QUICK_SECONDS = 1280, 0.1
_MIN_CONCLUSIVE_ROUNDS = 4
_FASTER_SHARE_OF_PAIRS, _FASTER_RATIO = 0.85, 0.9
_FAR_FASTER_COPIES, _FAR_FASTER_RATIO = 2, 0.5
_MIN_COMPILE_SECONDS, _NOISY_ROUNDS = 0.02, 2
_IMAGE_SIDE = 224


class Round(NamedTuple):
    own: CanaryReply
    """The owner's repeat of its request."""
    known: CanaryReply
    """A stranger's copy of the owner's request."""
    fresh: CanaryReply


async def unmarked_verdict(caller: CanaryClient) -> Verdict:
    if caller.api.generates and caller.upstream.engine.always_shares:
        return Verdict(State.UNVERIFIED, "this engine reuses any caller's prompt")
    words = await _prompt_length(caller)
    if await _is_shared(caller, lambda: caller.api.smallest_request(random_prompt(words)), False, words):
        return Verdict(State.UNVERIFIED, "a prompt with no marker is faster once another caller has sent it")
    return Verdict(State.ISOLATED, "a prompt is no faster once another caller has sent it")


async def media_verdict(caller: CanaryClient) -> Verdict:
    def request() -> Json:
        image = {"type": "image_url", "image_url": {"url": _random_image()}}
        return {**caller.api.smallest_request(""), "messages": [{"role": "user", "content": [image]}]}

    if await _is_shared(caller, request, marked=True):
        return Verdict(State.UNVERIFIED, "an image is faster once another caller has sent it")
    return Verdict(State.ISOLATED, "an image is no faster once another caller has sent it")


async def grammar_verdict(caller: CanaryClient) -> Verdict:
    """Noise counts as `UNVERIFIED`: a wrong `ISOLATED` would remove a protection, and the reverse only costs time."""

    def request() -> Json:
        schema = {"type": "json_schema", "json_schema": {"name": "canary", "schema": _random_schema()}}
        return {**caller.api.smallest_request("a"), "response_format": schema}

    warming, rounds = await _rounds(caller, request, marked=False)
    savings = [one.fresh.seconds - one.known.seconds for one in rounds]
    # Compile times vary, so a stranger's saving counts only where it nears the owner's.
    least = max(_MIN_COMPILE_SECONDS, median(one.fresh.seconds - one.own.seconds for one in rounds) / 2)
    if sum(saving > least for saving in savings) > _NOISY_ROUNDS:
        reason = "a grammar may be faster once another caller has sent it, so each first use is held to a fixed time"
        known, fresh = median(one.known.seconds for one in rounds), median(one.fresh.seconds for one in rounds)
        # Each pod compiled the owner's grammar once.
        pods = sum(one.seconds > (known + fresh) / 2 for one in warming)
        return Verdict(State.UNVERIFIED, reason, pods=max(pods, 1), seconds=fresh)
    return Verdict(State.ISOLATED, "a grammar is no faster once another caller has sent it")


async def _is_shared(caller: CanaryClient, draw: Callable[[], Json], marked: bool, words: int = 0) -> bool:
    """A positive result makes the gateway refuse requests, so one that may be chance must occur twice."""
    for _ in range(2):
        _, rounds = await _rounds(caller, draw, marked)
        if _is_conclusive(rounds) or (words and any(one.known.reused(words) for one in rounds)):
            return True
        if not _copies_are_faster(rounds):
            return False
    return True


def _copies_are_faster(rounds: list[Round]) -> bool:
    """Whether most copies were a little faster, or a few far faster, since a busy engine often evicts the original."""
    known, fresh = [one.known.seconds for one in rounds], [one.fresh.seconds for one in rounds]
    faster = sum(copy < new for copy in known for new in fresh) / len(rounds) ** 2
    far_faster = sum(copy < _FAR_FASTER_RATIO * min(fresh) for copy in known)
    is_mostly_faster = faster >= _FASTER_SHARE_OF_PAIRS and median(known) <= _FASTER_RATIO * median(fresh)
    return is_mostly_faster or far_faster >= _FAR_FASTER_COPIES


async def _rounds(
    caller: CanaryClient, draw: Callable[[], Json], marked: bool
) -> tuple[list[CanaryReply], list[Round]]:
    """Returns the replies to the owner's warm-up calls, and the timed rounds."""

    async def as_stranger(request: Json) -> CanaryReply:
        return await caller.send(caller.isolated(request, new_salt(), marked))

    request = draw()
    owners = caller.isolated(request, new_salt(), marked)
    warming = [await caller.send(owners) for _ in range(MAX_PODS)]
    rounds: list[Round] = []
    while len(rounds) < ROUNDS and not _is_conclusive(rounds):
        # The owner sends again just before each copy, since some engines remember only their last prompt.
        own = await caller.send(owners)
        rounds.append(Round(own, await as_stranger(request), await as_stranger(draw())))
    return warming, rounds


def _is_conclusive(rounds: list[Round]) -> bool:
    """Whether every copy was far faster than every new request, so that no more rounds are needed."""
    if len(rounds) < _MIN_CONCLUSIVE_ROUNDS:
        return False
    slowest_copy, quickest_new = max(one.known.seconds for one in rounds), min(one.fresh.seconds for one in rounds)
    return quickest_new > max(2 * slowest_copy, slowest_copy + _QUICK_SECONDS)


async def _prompt_length(caller: CanaryClient) -> int:
    """The longest prompt that the model takes, and that keeps the check short."""
    for words in _PROMPT_WORDS[:-1]:
        if (seconds := await _seconds_for(caller, words)) is not None:
            is_quick = words == _PROMPT_WORDS[0] and seconds < _QUICK_SECONDS
            return _LONG_PROMPT_WORDS if is_quick and await _seconds_for(caller, _LONG_PROMPT_WORDS) else words
    return _PROMPT_WORDS[-1]


async def _seconds_for(caller: CanaryClient, words: int) -> float | None:
    """Returns how long a new prompt of this length takes, or None if the engine refuses it."""
    try:
        request = caller.api.smallest_request(random_prompt(words))
        return (await caller.send(caller.isolated(request, new_salt(), marked=False))).seconds
    except UpstreamError as error:
        if error.is_transient or error.status == 404:
            raise
        return None


def _random_schema() -> Json:
    """A pattern with bounded repeats is slow to compile. Its letters are new, since single rules are cached too."""
    letters = "".join(secrets.SystemRandom().sample(string.ascii_letters, 44))
    name = random_prompt(8).replace(" ", "")
    field = {"type": "string", "pattern": f"^[{letters} ]{{1,24}}{name}$"}
    return {"type": "object", "properties": {name: field}, "required": [name], "additionalProperties": False}


def _random_image() -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", _IMAGE_SIDE, _IMAGE_SIDE, 8, 2, 0, 0, 0)
    rows = (b"\0" + os.urandom(3 * _IMAGE_SIDE)) * _IMAGE_SIDE
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()
