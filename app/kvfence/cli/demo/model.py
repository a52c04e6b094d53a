"""The stand-in for a language model: a word is a token, and an answer is words drawn by the prompt's hash."""

import hashlib
import math
import random
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import orjson

from kvfence.cli.demo.caches import Token

_OPENING = ("Simulated", "answer:")
_DRAWN_WORDS = 10
_VOCABULARY = (
    *("amber", "brook", "cedar", "delta", "ember", "fjord", "grove", "heron"),
    *("inlet", "juniper", "kelp", "larch", "meadow", "nettle", "otter", "pebble"),
)


@dataclass(frozen=True)
class SimulatedAnswer:
    pieces: list[str]
    """The text of each token."""
    complete: bool

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def tokenize(prompt: str | Sequence[int]) -> list[Token]:
    return [*(prompt.split() if isinstance(prompt, str) else prompt)]


def chatml(turns: Iterable[tuple[str, str]]) -> str:
    """Renders (role, text) turns as a ChatML prompt."""
    return "".join(f"<|im_start|> {role}\n{text} <|im_end|>\n" for role, text in turns) + "<|im_start|> assistant\n"


def render_chat(turns: Iterable[tuple[str, str]]) -> list[Token]:
    return tokenize(chatml(turns))


def generate(prompt: Sequence[Token], *, seed: int | None, max_tokens: int | None) -> SimulatedAnswer:
    """Returns an answer determined by the prompt and seed, or a random answer if there is no seed."""
    draws = random.Random(None if seed is None else f"{seed} {prompt}")
    first, *rest = *_OPENING, *draws.choices(_VOCABULARY, k=_DRAWN_WORDS)
    pieces = [first, *(" " + word for word in rest)]
    return SimulatedAnswer(pieces[:max_tokens], complete=max_tokens is None or max_tokens >= len(pieces))


def embed(prompt: Sequence[Token], dimensions: int) -> "array[float]":
    """Returns a unit vector that depends only on the prompt."""
    raw = [byte - 127.5 for byte in hashlib.shake_128(orjson.dumps(prompt)).digest(dimensions)]
    length = math.hypot(*raw)
    return array("f", (value / length for value in raw))
