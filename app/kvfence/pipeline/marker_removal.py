"""Takes the secret marker out of a reply that repeats it."""

import re

from kvfence.sanitize.substitutions import Undoer

FEWEST_DIGITS = 8
"""A repeat that is cut short before this many digits cannot be told from the model's own text."""
_CLOSING = re.compile(r"\]?(?:\n|\\n)?")
_UNFINISHED_CLOSING = re.compile(r"\]?\\?")
_ESCAPED_DIGITS = (rb"\u003", rb"\u005", rb"\u006")
"""JSON may spell a digit, or the bracket, as an escape."""


class MarkerRemover(Undoer):
    def __init__(self, digits: str) -> None:
        self.digits, self.head = digits, digits[:FEWEST_DIGITS]
        bare = [digits[:length] for length in range(1, FEWEST_DIGITS)]
        self.starts = sorted(["[", *bare, *(f"[{start}" for start in bare)], key=len, reverse=True)
        """The ends of a text that may grow into a repeat, longest first."""
        self._signs = [self.head.encode(), *_ESCAPED_DIGITS, *(f'{start}"'.encode() for start in ("[", *bare))]

    def stream(self, in_json: bool = False) -> "_MarkerStream":
        return _MarkerStream(self)

    def may_change(self, text: str) -> bool:
        return self.head in text

    def may_change_json(self, raw: bytes) -> bool:
        return self.is_in(raw) or any(map(raw.__contains__, _ESCAPED_DIGITS))

    def may_change_events(self, raw: bytes) -> bool:
        """Looks for a repeat, or a string that ends in the start of one. A string before a colon is only a key."""
        return any(map(raw.replace(b'":', b":").__contains__, self._signs))

    def is_in(self, serialised: bytes) -> bool:
        return self.head.encode() in serialised


class _MarkerStream:
    def __init__(self, marker: MarkerRemover) -> None:
        self._marker = marker
        self._held = ""

    @property
    def is_unfinished(self) -> bool:
        return bool(self._held)

    def feed(self, fragment: str, last: bool = False) -> str:
        text, kept, position = self._held + fragment, [], 0
        while (start := text.find(self._marker.head, position)) >= 0:
            kept.append(text[position:start].removesuffix("["))
            end = self._end_of_digits(text, start)
            if not last and _UNFINISHED_CLOSING.fullmatch(text, end):
                self._held = text[start:]
                return "".join(kept)
            position = closing.end() if (closing := _CLOSING.match(text, end)) else end
        rest = text[position:]
        self._held = "" if last else next(filter(rest.endswith, self._marker.starts), "")
        return "".join(kept) + rest.removesuffix(self._held)

    def _end_of_digits(self, text: str, start: int) -> int:
        digits = self._marker.digits
        while not text.startswith(digits, start):
            digits = digits[:-1]
        return start + len(digits)
