"""What the sanitizer knows of a model: its control tokens, and how to count tokens."""

import hashlib
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

from kvfence.apis.content import weight_of
from kvfence.sanitize.boundaries import REMOVABLE, BrokenTokenFinder, TokenFinder, TokenTraces
from kvfence.sanitize.families import HTML_TAGS, MARKERS, TURN_TOKENS

TokenCounter = Callable[[Sequence[str]], int]

PLACEHOLDER_WORD = "kvfence"
"""Every placeholder for removed text holds this word."""


def estimate_tokens(texts: Sequence[str], more_weight: int = 0) -> int:
    return math.ceil((weight_of(texts) + more_weight) / 8)


class Vocabulary:
    """A model's control tokens and token counter. The default has the tokens of every known family."""

    def __init__(
        self,
        turns: Collection[str] = TURN_TOKENS,
        markers: Collection[str] = MARKERS,
        count: TokenCounter = estimate_tokens,
    ) -> None:
        self._finders = {
            (with_markers, in_json): TokenFinder({*turns, *markers} if with_markers else turns, in_json)
            for with_markers in (False, True)
            for in_json in (False, True)
        }
        self.tokens = frozenset({*turns, *markers})
        self.broken = BrokenTokenFinder(self.tokens)
        self.traces = TokenTraces(self.tokens, self.broken.breaker, (*REMOVABLE, PLACEHOLDER_WORD))
        """A text that has none of these needs no edit, unless it matches a signature."""
        self._turns = sorted(turns)
        self.longest = max(map(len, turns), default=0)
        self._opener = re.compile("|".join(map(re.escape, {token[0] for token in turns})))
        self.count = count
        self.fingerprint = hashlib.sha256(repr((sorted(turns), sorted(markers))).encode()).digest()

    def finder(self, with_markers: bool = False, in_json: bool = False) -> TokenFinder:
        return self._finders[with_markers, in_json]

    def begins_turn(self, text: str) -> bool:
        """Whether some turn token starts with this text."""
        at = bisect_left(self._turns, text)
        return bool(text) and at < len(self._turns) and self._turns[at].startswith(text)

    def starts_with_turn(self, text: str) -> bool:
        return any(token.start == 0 for token in self.finder().find(text))

    def open_ends(self, text: str) -> list[str]:
        """The ends of the text that start as a turn token does."""
        return [text[found.start() :] for found in self._opener.finditer(text, max(len(text) - self.longest, 0))]

    @classmethod
    def of_model(cls, added_tokens: Mapping[str, bool], chat_template: str, count: TokenCounter) -> Self:
        """Builds a model's vocabulary. `added_tokens` maps each added token to whether it is marked special.

        The mark alone is not enough. DeepSeek leaves it off its role tokens, and Llama 2's `[INST]` is plain text that
        only its template gives a meaning.
        """
        known = TURN_TOKENS | MARKERS
        tokens = {token for token in known if token in chat_template} | (known - HTML_TAGS).intersection(added_tokens)
        tokens |= {token.strip() for token, special in added_tokens.items() if special or token[:2] in ("<|", "<｜")}
        breakable = {token for token in tokens if len(token) > 1}
        return cls(breakable - MARKERS, breakable & MARKERS, count)
