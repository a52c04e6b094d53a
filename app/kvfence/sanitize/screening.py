"""Rules out most texts in a pass or two, so that the exact and slow searches read only the rest."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import hyperscan

SEPARATOR = "\n\0\n"
"""Stands between texts that are searched as one. Each starts and ends a line, and no phrase reaches the next."""
BATCH_CHARS = 16_384


def suspects(texts: Sequence[str], is_suspect: Callable[[str], bool]) -> list[bool]:
    """Tests neighbouring texts together, since most are tiny and a test has a fixed cost. Each gets its batch's result.

    If `is_suspect` holds for a text, it must hold for any batch with that text in it.
    """
    starts = [0, *accumulate([len(text) + len(SEPARATOR) for text in texts])]
    results: list[bool] = []
    while (first := len(results)) < len(texts):
        end = max(bisect_right(starts, starts[first] + BATCH_CHARS) - 1, first + 1)
        results += [is_suspect(SEPARATOR.join(texts[first:end]))] * (end - first)
    return results


class Scanner:
    """A Hyperscan database. It is compiled in full ahead of time, so no text makes another quicker to scan.

    Each scan lets another thread take the GIL, so scan few long texts rather than many short ones.
    """

    def __init__(self, expressions: Sequence[tuple[str, int]], flags: int = 0) -> None:
        """Each expression comes with an id, which others may share. Raises `hyperscan.error` if one is too large."""
        self._database = hyperscan.Database()
        sources, ids = zip(*expressions, strict=True)
        self._database.compile([one.encode() for one in sources], ids, flags=flags | hyperscan.HS_FLAG_SINGLEMATCH)
        self._thread = threading.local()

    def ids_in(self, data: bytes) -> set[int]:
        """The ids of the expressions that match."""
        found: set[int] = set()
        self._database.scan(data, _add_match, 0, found, self._scratch())
        return found

    def finds_any(self, data: bytes) -> bool:
        try:
            self._database.scan(data, _stop, 0, None, self._scratch())
        except hyperscan.ScanTerminated:
            return True
        return False

    def _scratch(self) -> hyperscan.Scratch:
        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = hyperscan.Scratch(self._database)
        scratch: hyperscan.Scratch = self._thread.scratch
        return scratch


def escaped(data: bytes) -> str:
    """The expression that matches these bytes."""
    return "".join(chr(byte) if bytes([byte]).isalpha() else f"\\x{byte:02x}" for byte in data)


def _add_match(index: int, start: int, end: int, flags: int, found: object) -> None:
    assert isinstance(found, set)
    found.add(index)


def _stop(index: int, start: int, end: int, flags: int, context: object) -> bool:
    return True
