"""Finds control tokens in text. Breaking each one is what guarantees that no client text opens or closes a turn."""

import re
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import re2

from kvfence.sanitize.families import EVERYDAY

CONTROL_TOKEN = "control-token"
EVERYDAY_TOKEN = "everyday-token"
_ONE_CHARACTER = re.compile(r"\\+u[0-9a-fA-F]{4}|\\*.", re.DOTALL)
_GEMMA_THINKING = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Token:
    rule: str
    start: int
    end: int
    cut: int
    """Where to break it: after its first character, so that no part of it is a token."""


class TokenFinder:
    """In JSON, any character of a token may be an escape, and a template may supply its angle brackets."""

    def __init__(self, tokens: Collection[str], in_json: bool = False) -> None:
        tokens = {*tokens, *_as_whole_keys(tokens)} if in_json else tokens
        self._in_json = in_json
        self._openers = {token[0] for token in tokens} | ({"\\"} if in_json and tokens else set())
        self._pattern = _any_of(["".join(map(_literal_or_escaped if in_json else _literal, token)) for token in tokens])

    def find(self, text: str) -> Iterator[Token]:
        """Overlapping ones too."""
        if not any(map(text.__contains__, self._openers)):
            return
        data, at_byte, at_character = text.encode(), 0, 0
        while match := self._pattern.search(data, at_byte):
            found = match[0].decode()
            start = at_character + len(data[at_byte : match.start()].decode())
            first = _ONE_CHARACTER.findall(found)[0] if self._in_json else found[0]
            at_byte, at_character = match.start() + len(first.encode()), start + len(first)
            plain = _ONE_CHARACTER.sub(_unescaped, found) if self._in_json else found
            yield Token(EVERYDAY_TOKEN if plain in EVERYDAY else CONTROL_TOKEN, start, start + len(found), at_character)


def after_removals(text: str) -> Iterator[str]:
    """The text as templates leave it that cut things out, and so join what was on either side."""
    if "channel" in text:
        yield _GEMMA_THINKING.sub("", text)
    if "think" in text or "/system_override" in text:
        for switch in ("/no_think", "/think", "/system_override"):
            text = text.replace(switch, "")
            yield text


def _as_whole_keys(tokens: Collection[str]) -> Iterator[str]:
    """Some templates write a key as `<KEY>` or `<parameter=KEY>`."""
    for token in tokens:
        if token[0] + token[-1] == "<>" and token not in EVERYDAY:
            yield token[:-1] + '"'
            # Without its bars, it would be an ordinary key.
            if token[1] in "|｜":
                yield from ('"' + token[1:], f'"{token[1:-1]}"')


def _unescaped(character: re.Match[str]) -> str:
    return chr(int(character[0][-4:], 16)) if len(character[0]) >= 6 else character[0][-1]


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
