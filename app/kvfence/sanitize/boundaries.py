"""Finds control tokens in text. Breaking each one is what guarantees that no client text opens or closes a turn."""

import re
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import re2

from kvfence.sanitize.families import EVERYDAY

CONTROL_TOKEN = "control-token"
EVERYDAY_TOKEN = "everyday-token"
_FIRST_CHARACTER = re.compile(r"\\+u[0-9a-fA-F]{4}|\\*.", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Token:
    rule: str
    start: int
    end: int
    cut: int
    """Where to break it: after its first character, so that no part of it is a token."""


class TokenFinder:
    def __init__(self, tokens: Collection[str]) -> None:
        self._openers = {token[0] for token in tokens}
        self._plain = _any_of(["".join(map(_literal, token)) for token in tokens])
        self._escaped = _any_of(["".join(map(_literal_or_escaped, token)) for token in tokens])

    def find(self, text: str, escaped: bool = False) -> Iterator[Token]:
        """Overlapping ones too. In `escaped` text, any character of a token may be a JSON escape."""
        escaped = escaped and "\\" in text and bool(self._openers)
        if not (escaped or any(opener in text for opener in self._openers)):
            return
        pattern = self._escaped if escaped else self._plain
        data, at_byte, at_character = text.encode(), 0, 0
        while match := pattern.search(data, at_byte):
            found = match[0].decode()
            start = at_character + len(data[at_byte : match.start()].decode())
            first = _FIRST_CHARACTER.findall(found)[0] if escaped else found[0]
            at_byte, at_character = match.start() + len(first.encode()), start + len(first)
            yield Token(EVERYDAY_TOKEN if found in EVERYDAY else CONTROL_TOKEN, start, start + len(found), at_character)


def breaker_for(tokens: Collection[str]) -> str:
    """A visible character that is in no token, so that inserting it cannot make one."""
    used = set("".join(tokens))
    return next((character for character in "~^`!" + string.digits if character not in used), "~")


def _any_of(patterns: list[str]) -> "re2._Regexp":
    options = re2.Options()
    options.max_mem = 256 * 2**20  # Some tokenizers reserve thousands of tokens.
    return re2.compile("|".join(sorted(patterns)).encode(), options)


def _literal(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def _literal_or_escaped(character: str) -> str:
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escape = "".join(rf"\\{{1,2}}u(?i:{unit})" for unit in units)
    backslashes = r"\\{0,3}" if character in '"/\\' else ""
    return f"(?:{backslashes}{_literal(character)}|{escape})"
