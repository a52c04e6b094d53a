"""RE2 patterns that keep nothing of one text for the next.

RE2 builds a pattern's DFA from the texts that it meets, so a text is matched faster once anyone has sent it. Here a
shared pattern has too little memory for a DFA, and a long text gets a DFA that is thrown away with it.
"""

from typing import Any

import re2

Regex = Any  # re2 ships no types.

# RE2 treats this as a ceiling, and does not allocate it up front.
_DFA_MEMORY = 64 << 20
# RE2 needs 12 bytes of `max_mem` to compile an instruction, and over 60 for each before it starts a DFA.
_NFA_BYTES_PER_INSTRUCTION = 40
_NFA_BASE_BYTES = 2_000
# Past this length, compiling a copy and building its DFA is quicker than the NFA.
_SHORT_BYTES_PER_INSTRUCTION = 4
_MIN_SHORT_BYTES, _MAX_SHORT_BYTES = 512, 32_768


class Pattern:
    """Immutable, and safe to share between threads. Raises ValueError, with RE2's reason, for a bad pattern."""

    def __init__(self, source: str, *, captures: bool = False, max_memory: int = _DFA_MEMORY) -> None:
        self.source = source
        self._captures = captures
        self._max_memory = max_memory
        self.size: int = self._compile(max_memory).programsize
        self._short_bytes = min(_MIN_SHORT_BYTES + _SHORT_BYTES_PER_INSTRUCTION * self.size, _MAX_SHORT_BYTES)
        self._shared = self._without_dfa()

    def regex_for(self, data: bytes) -> Regex:
        """The regex with which to search `data`. The caller must use it for no other text."""
        if self._shared is None or len(data) > self._short_bytes:
            return self._compile(self._max_memory)
        return self._shared

    def _without_dfa(self) -> Regex | None:
        try:
            regex = self._compile(_NFA_BASE_BYTES + _NFA_BYTES_PER_INSTRUCTION * self.size)
        except ValueError:
            return None  # A heavily optimised pattern needs more memory to compile than its size suggests.
        regex.search(b" ")  # RE2 finishes setting up at the first search.
        return regex

    def _compile(self, max_memory: int) -> Regex:
        options = re2.Options()
        options.log_errors, options.max_mem, options.never_capture = False, max_memory, not self._captures
        try:
            # `re2.compile` would hand every caller the same object, from a cache.
            return re2._Regexp(self.source.encode(), options)
        except re2.error as error:
            reason = error.args[0]
            raise ValueError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None
