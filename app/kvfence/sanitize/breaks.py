"""Decides where a passage has to be broken, given all the ways in which a template may join and trim its parts."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from kvfence.protocol.reading import Passage, Voice
from kvfence.sanitize.boundaries import EVERYDAY_TOKEN, Token, after_removals
from kvfence.sanitize.edits import Joined, Span
from kvfence.sanitize.vocabulary import Vocabulary

_MAX_BEGUN = 64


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
    views = after_removals("".join(parts)) if passage.voice is Voice.OWN else ()
    return any(any(vocabulary.finder().find(view)) for view in views) or (
        len(parts) > 1 and could_join(parts, vocabulary)
    )


def could_join(parts: list[str], vocabulary: Vocabulary) -> bool:
    """Whether any of the parts, in order, spell a turn token. A template leaves out kinds that it does not know."""
    begun: set[str] = set()
    for part in parts:
        # vLLM also cuts a client's billing line off the start of a part.
        for text in (part, part.partition("\n")[2]) if part.startswith("x-anthropic-billing-header") else (part,):
            text = text.strip()
            continued = [start + text[: vocabulary.longest] for start in begun]
            if len(begun) > _MAX_BEGUN or any(map(vocabulary.starts_with_turn, continued)):
                return True
            begun.update(filter(vocabulary.begins_turn, [*continued, *vocabulary.open_ends(text)]))
    return False
