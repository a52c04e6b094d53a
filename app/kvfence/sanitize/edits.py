"""Decides where a passage must be broken, however a template joins its parts, and rewrites those parts."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from kvfence.apis.content import Passage, TextSource
from kvfence.sanitize.boundaries import EVERYDAY_TOKEN, ControlToken, after_removals
from kvfence.sanitize.vocabulary import Vocabulary

_MAX_BEGUN = 64


class Span(NamedTuple):
    part: int
    start: int
    end: int


class Joined:
    """Parts as a template might join them: with a separator, and perhaps with each one trimmed."""

    def __init__(self, parts: Sequence[str], separator: str = "", trimmed: bool = False) -> None:
        self._parts = [part.strip() for part in parts] if trimmed else parts
        self._indents = [len(part) - len(part.lstrip()) if trimmed else 0 for part in parts]
        self._starts = list(accumulate((len(part) + len(separator) for part in self._parts[:-1]), initial=0))
        self.text = separator.join(self._parts)

    def spans(self, start: int, end: int) -> Iterator[Span]:
        """Maps a range of the joined text to a span in each part that it covers."""
        for part in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)):
            first, last = max(start - self._starts[part], 0), min(end - self._starts[part], len(self._parts[part]))
            if first < last:
                yield Span(part, first + self._indents[part], last + self._indents[part])


def merged(spans: Iterable[Span]) -> list[Span]:
    apart: list[Span] = []
    for span in sorted(spans):
        if apart and apart[-1].part == span.part and span.start < apart[-1].end:
            apart[-1] = apart[-1]._replace(end=max(apart[-1].end, span.end))
        else:
            apart.append(span)
    return apart


def rewritten(parts: Sequence[str], edits: Iterable[tuple[Span, str]]) -> list[str]:
    """Returns the parts with each span replaced. The spans must not overlap."""
    pieces: list[list[str]] = [[] for _ in parts]
    reached = [0] * len(parts)
    for (part, start, end), replacement in sorted(edits):
        pieces[part] += parts[part][reached[part] : start], replacement
        reached[part] = end
    return ["".join(done) + text[end:] for done, text, end in zip(pieces, parts, reached, strict=True)]


class Break(NamedTuple):
    rule: str
    spans: list[Span]
    """The token's span in each part that it touches."""
    at: Span
    is_whole: bool
    """The whole token stands in one part, so a reply that copies it can be recognised by its text."""


def as_rendered(parts: list[str]) -> str:
    """Some templates trim each part before they join them, and others put a `>` straight after a tool's name."""
    return (parts[0].strip() if len(parts) == 1 else "".join(map(str.strip, parts))) + ">"


def tokens_in(passage: Passage, parts: list[str], vocabulary: Vocabulary) -> Iterator[ControlToken]:
    """Yields the control tokens, including those already broken. Positions refer to the parts, trimmed and joined."""
    finder = vocabulary.finder(with_markers=passage.text_source is not TextSource.OWN, in_json=passage.escaped)
    text = as_rendered(parts)
    for token in chain(finder.find(text), vocabulary.broken.find(text)):
        if token.end < len(text):
            yield token
        elif token.rule != EVERYDAY_TOKEN:
            yield token._replace(has_brackets=False)


def breaks_for(tokens: list[ControlToken], parts: list[str]) -> list[Break]:
    joined, next_cut, breaks = Joined(parts, trimmed=True), math.inf, []
    for token in sorted(tokens, key=lambda token: -token.cut):
        # A later break that falls inside this token serves it too, and a second one could not be undone.
        if token.end <= next_cut:
            next_cut, spans = token.cut, list(joined.spans(token.start, token.end))
            part, _, cut = next(joined.spans(token.cut - 1, token.cut))
            breaks.append(Break(token.rule, spans, Span(part, cut, cut), token.has_brackets and len(spans) == 1))
    return breaks[::-1]


def hides_a_turn_token(passage: Passage, parts: list[str], vocabulary: Vocabulary) -> bool:
    """Whether a turn token would form once a template removes some text. Honest text never does this."""
    if passage.text_source is TextSource.RAW:
        return False
    views = after_removals("".join(parts)) if passage.text_source is TextSource.OWN else ()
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
            ends = vocabulary.open_ends(text)
            if not (begun or ends):
                continue
            continued = [start + text[: vocabulary.longest] for start in begun]
            if len(begun) > _MAX_BEGUN or any(map(vocabulary.starts_with_turn, continued)):
                return True
            begun.update(filter(vocabulary.begins_turn, [*continued, *ends]))
    return False
