"""Tells in one pass which of many patterns may match a text, so that RE2 need not read clean text at all."""

import threading
from collections.abc import Sequence

import hyperscan

from kvfence.sanitize.signatures.skeleton import PatternSkeletons, text_skeleton

_FLAGS = hyperscan.HS_FLAG_DOTALL | hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_SINGLEMATCH


class Prefilter:
    """Hyperscan compiles its automata in full ahead of time, so no text makes another quicker to scan."""

    def __init__(self, patterns: Sequence[str]) -> None:
        skeletons = PatternSkeletons()
        expressions = [(one, index) for index, pattern in enumerate(patterns) for one in skeletons.of(pattern)]
        self._database = _compile(expressions)
        filtered = {index for _, index in expressions} if self._database else set()
        self._unfiltered = set(range(len(patterns))) - filtered
        self._thread = threading.local()

    def candidates(self, data: bytes) -> set[int]:
        """The index of every pattern that matches, and perhaps of some that do not."""
        found = set(self._unfiltered)
        if self._database:
            if not hasattr(self._thread, "scratch"):
                self._thread.scratch = hyperscan.Scratch(self._database)
            self._database.scan(text_skeleton(data), _note_match, context=found, scratch=self._thread.scratch)
        return found


def _note_match(index: int, start: int, end: int, flags: int, found: object) -> None:
    assert isinstance(found, set)
    found.add(index)


def _compile(expressions: list[tuple[str, int]]) -> hyperscan.Database | None:
    if not expressions:
        return None
    database = hyperscan.Database()
    try:
        database.compile([one.encode() for one, _ in expressions], [index for _, index in expressions], flags=_FLAGS)
    except hyperscan.error:
        return None  # One is too large for Hyperscan, so RE2 reads every text for these patterns.
    return database
