"""Maps spans between a passage's parts and their joined text, and rewrites the parts."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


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
        """The share that each part has in a stretch of the text."""
        for part in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)):
            first, last = max(start - self._starts[part], 0), min(end - self._starts[part], len(self._parts[part]))
            if first < last:
                yield Span(part, first + self._indents[part], last + self._indents[part])


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    apart: list[Span] = []
    for span in sorted(spans):
        if apart and apart[-1].part == span.part and span.start < apart[-1].end:
            apart[-1] = apart[-1]._replace(end=max(apart[-1].end, span.end))
        else:
            apart.append(span)
    return apart


def rewritten(parts: Sequence[str], edits: Iterable[tuple[Span, str]]) -> list[str]:
    """Replaces each span. They must not overlap."""
    pieces: list[list[str]] = [[] for _ in parts]
    reached = [0] * len(parts)
    for (part, start, end), replacement in sorted(edits):
        pieces[part] += parts[part][reached[part] : start], replacement
        reached[part] = end
    return ["".join(done) + text[end:] for done, text, end in zip(pieces, parts, reached, strict=True)]
