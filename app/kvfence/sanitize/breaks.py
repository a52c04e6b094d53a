"""Decides where a passage has to be broken, given all the ways in which a template may join and trim its parts."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from kvfence.protocol.reading import Passage, Voice
from kvfence.sanitize.boundaries import EVERYDAY_TOKEN, Token, after_removals
from kvfence.sanitize.edits import Joined, Span
from kvfence.sanitize.vocabulary import Vocabulary


class Break(NamedTuple):
    rule: str
    spans: list[Span]
    """The token's share of each part."""
    at: Span
    is_whole: bool
    """The whole token stands in one part, so a reply that copies it can be recognised by its text."""


def tokens_in(passage: Passage, parts: list[str], vocabulary: Vocabulary) -> Iterator[Token]:
    """Those that are already broken too. Positions are those of the parts, trimmed and joined."""
    finder = vocabulary.finder(with_markers=passage.voice is not Voice.OWN, in_json=passage.escaped)
    # Some templates trim each part before they join them, and others put a `>` straight after a tool's name.
    text = (parts[0].strip() if len(parts) == 1 else "".join(map(str.strip, parts))) + ">"
    for token in chain(finder.find(text), vocabulary.broken.find(text)):
        if token.end < len(text):
            yield token
        elif token.rule != EVERYDAY_TOKEN:
            yield token._replace(has_brackets=False)


def breaks_for(tokens: list[Token], parts: list[str]) -> list[Break]:
    joined, next_cut, breaks = Joined(parts, trimmed=True), math.inf, []
    for token in sorted(tokens, key=lambda token: -token.cut):
        # A later break that falls inside this token serves it too, and a second one could not be undone.
        if token.end <= next_cut:
            next_cut, spans = token.cut, list(joined.spans(token.start, token.end))
            part, _, cut = next(joined.spans(token.cut - 1, token.cut))
            breaks.append(Break(token.rule, spans, Span(part, cut, cut), token.has_brackets and len(spans) == 1))
    return breaks[::-1]


def hides_a_turn_token(passage: Passage, parts: list[str], vocabulary: Vocabulary) -> bool:
    """Whether one would form once a template has left something out. No honest text does, so it is refused."""
    if passage.voice is Voice.RAW:
        return False
    views = list(after_removals("".join(parts))) if passage.voice is Voice.OWN else []
    if len(parts) > 2:
        # Engines join parts of one kind, and vLLM leaves out a client's billing line.
        kept = [
            (spot.key, part.strip())
            for part, spot in zip(parts, passage.spots, strict=True)
            if not part.startswith("x-anthropic-billing-header")
        ]
        views += ["".join(part for key, part in kept if key == kind) for kind in {key for key, _ in kept}]
    return any(any(vocabulary.finder().find(view)) for view in views)
