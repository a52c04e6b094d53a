"""Makes the edits to one request, and remembers them so that the reply can be turned back.

A whole token gets a breaker, which its text alone is enough to undo. Anything else gets a placeholder. Placeholders are
numbered in order of appearance, so a conversation's earlier turns are edited in the same way each time they are sent.
"""

import re
from collections.abc import Sequence

from kvfence.sanitize.boundaries import BrokenTokenFinder
from kvfence.sanitize.breaks import Break
from kvfence.sanitize.edits import Span, merged, rewritten

REMOVED = "[removed by kvfence]"
SEAM = "{kvfence}"
"""Stands for no text. It breaks a token that is not whole in one place, such as one that is split across parts."""

PLACEHOLDER = re.compile(r"\[removed by kvfence(?: [0-9]{1,9})?\]|\{kvfence(?: [0-9]{1,9})?\}")


class Substitutions:
    def __init__(self, broken: BrokenTokenFinder) -> None:
        self.broken = broken
        self.has_breakers = False
        self.has_placeholders = False
        self.originals: dict[str, str] = {}
        """The client's text for each placeholder. One that the client wrote stands for itself."""
        self._placeholders: dict[str, str] = {}
        self._numbers: dict[str, int] = {}

    @property
    def any_made(self) -> bool:
        return self.has_breakers or self.has_placeholders

    def strip(self, parts: list[str], spans: Sequence[Span]) -> list[str]:
        """Replaces the spans, and any of the client's text that would be mistaken for another's placeholder."""
        look_alikes = [
            Span(index, *match.span())
            for index, part in enumerate(parts)
            if "kvfence" in part
            for match in PLACEHOLDER.finditer(part)
        ]
        if not (spans or look_alikes):
            return parts
        replaced = merged([*spans, *look_alikes])
        return rewritten(parts, [(one, self._placeholder(parts[one.part][one.start : one.end])) for one in replaced])

    def break_tokens(self, parts: list[str], breaks: Sequence[Break]) -> list[str]:
        self.has_breakers = True
        breaker = self.broken.breaker
        return rewritten(parts, [(one.at, breaker if one.is_whole else self._placeholder("")) for one in breaks])

    def _placeholder(self, original: str) -> str:
        if original not in self._placeholders:
            is_itself = original not in self.originals and PLACEHOLDER.fullmatch(original)
            placeholder = original if is_itself else self._unused(REMOVED if original else SEAM)
            self._placeholders[original], self.originals[placeholder] = placeholder, original
            self.has_placeholders |= not is_itself
        return self._placeholders[original]

    def _unused(self, first: str) -> str:
        placeholder = first
        while placeholder in self.originals:
            number = self._numbers[first] = self._numbers.get(first, 1) + 1
            placeholder = f"{first[:-1]} {number}{first[-1]}"
        return placeholder
