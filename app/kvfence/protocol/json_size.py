"""What JSON will cost once it is parsed, worked out from its bytes."""

from typing import Self

_WINDOW_BYTES = 64 * 2**10
# Measured on CPython, with the objects that note where each text of a request is.
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES = 40, 120, 240


class JsonSize:
    """Counts the values in JSON that may arrive in chunks. Keys count as strings."""

    def __init__(self) -> None:
        self.commas = self.containers = self._quotes = 0
        self._escaping = b""

    @property
    def strings(self) -> int:
        return self._quotes // 2

    @property
    def parsed_bytes(self) -> int:
        """Of the objects alone, without the characters of the strings."""
        return _VALUE_BYTES * self.commas + _STRING_BYTES * self.strings + _CONTAINER_BYTES * self.containers

    def feed(self, raw: bytes | bytearray) -> Self:
        for start in range(0, len(raw), _WINDOW_BYTES):
            self._count(self._escaping + raw[start : start + _WINDOW_BYTES])
        return self

    def _count(self, window: bytes) -> None:
        if b"\\" in window:
            window = window.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping = b"\\" if window.endswith(b"\\") else b""
        stretches = window.split(b'"')
        outside_strings = b"".join(stretches[self._quotes % 2 :: 2])
        self._quotes += len(stretches) - 1
        self.commas += outside_strings.count(b",")
        self.containers += outside_strings.count(b"[") + outside_strings.count(b"{")
