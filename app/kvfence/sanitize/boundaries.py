"""Finds control tokens in text. Breaking each one is what guarantees that no client text opens or closes a turn."""

import re
import string
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import re2

from kvfence.sanitize.families import EVERYDAY

CONTROL_TOKEN = "control-token"
EVERYDAY_TOKEN = "everyday-token"
MAX_BROKEN_CHARS = 1024
"""How much of a stream is held back while it may still be one broken token."""
MIN_SERIES = 16
_NUMBER, _ANY_NUMBER = re.compile("[0-9]+"), "\0"
_NOTHING = r"[^\x00-\x{10ffff}]"
_ONE_CHARACTER = re.compile(r"\\+u[0-9a-fA-F]{4}|\\*.", re.DOTALL)
_GEMMA_THINKING = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>", re.DOTALL)


class Token(NamedTuple):
    rule: str
    start: int
    end: int
    cut: int
    """Where to break it: after its first character, so that no part of it is a token."""
    has_brackets: bool
    """False for a name or a JSON key that becomes a token only once a template has put a bracket beside it."""


class TokenFinder:
    """In JSON, any character of a token may be an escape, and a template may supply its angle brackets."""

    def __init__(self, tokens: Collection[str], in_json: bool = False) -> None:
        self._in_json = in_json
        spellings = _with_series_joined({*tokens, *_as_whole_keys(tokens)} if in_json else tokens)
        self._openers = {token[0] for token in spellings} | ({"\\"} if in_json and tokens else set())
        self._pattern = _any_of([_spelled(token, in_json) for token in spellings])

    def find(self, text: str) -> Iterator[Token]:
        """Overlapping ones too."""
        if any(map(text.__contains__, self._openers)):
            for start, cut, found in _matches(self._pattern, text, self._in_json):
                plain = _ONE_CHARACTER.sub(_unescaped, found) if self._in_json else found
                rule = EVERYDAY_TOKEN if plain in EVERYDAY else CONTROL_TOKEN
                yield Token(rule, start, start + len(found), cut, '"' not in (plain[0], plain[-1]))


class BrokenTokenFinder:
    """Finds tokens that have one or more breakers after their first character, written plainly or with JSON escapes.

    A request gains one breaker in each of these, and a reply loses one, so text that held one comes back as it was.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self.breaker = breaker = _breaker_for(tokens)
        breakers = f"{_literal(breaker)}+"
        spellings = _with_series_joined(tokens)
        self._pattern = _any_of([_spelled(one[0], True) + breakers + _spelled(one[1:], True) for one in spellings])
        openers, inner = (re.escape("".join(sorted(some))) for some in ({t[0] for t in tokens}, set("".join(tokens))))
        rest = rf"{re.escape(breaker)}[{inner}{re.escape(breaker)}\\u0-9a-fA-F]*+"
        self._unfinished = re.compile(
            rf"(?:[<{openers}]|\\u[0-9a-fA-F]{{4}})(?:{rest})?\Z|\\(?:u[0-9a-fA-F]{{0,3}})?\Z"
        )

    def find(self, text: str) -> Iterator[Token]:
        if self.breaker in text:
            for start, cut, found in _matches(self._pattern, text, in_json=True):
                yield Token(EVERYDAY_TOKEN, start, start + len(found), cut, True)

    def unfinished(self, text: str, start: int) -> int:
        """Where the end of the text begins to look like a broken token that more text could complete."""
        match = self._unfinished.search(text, max(start, len(text) - MAX_BROKEN_CHARS))
        return match.start() if match else len(text)


def _matches(pattern: "re2._Regexp", text: str, in_json: bool) -> Iterator[tuple[int, int, str]]:
    """The start of each match, the end of its first character, and its text."""
    data, at_byte, at_character = text.encode(), 0, 0
    while match := pattern.search(data, at_byte):
        found = match[0].decode()
        start = at_character + len(data[at_byte : match.start()].decode())
        first = _ONE_CHARACTER.findall(found)[0] if in_json else found[0]
        at_byte, at_character = match.start() + len(first.encode()), start + len(first)
        yield start, at_character, found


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


def _breaker_for(tokens: Collection[str]) -> str:
    """A visible character that makes no token when it is put after a token's first character."""

    def is_safe(breaker: str) -> bool:
        made = {token[0] + breaker + following for token in tokens for following in (token[1], breaker)}
        holders = [token for token in tokens if breaker in token]
        return not any(breaker in (token[0], token[-1]) or any(map(token.__contains__, made)) for token in holders)

    return next(filter(is_safe, "~^`!" + string.digits), "~")


def _with_series_joined(tokens: Collection[str]) -> set[str]:
    """Some tokenizers reserve more numbered tokens than RE2 takes. Each series becomes one token, with any number."""
    series = {token: token[0] + _NUMBER.sub(_ANY_NUMBER, token[1:]) for token in tokens}
    sizes = Counter(series.values())
    return {joined if sizes[joined] >= MIN_SERIES else token for token, joined in series.items()}


def _any_of(patterns: list[str]) -> "re2._Regexp":
    options = re2.Options()
    options.max_mem, options.log_errors = 256 * 2**20, False
    try:
        return re2.compile(("|".join(sorted(patterns)) or _NOTHING).encode(), options)
    except re2.error:
        raise ValueError("too many special tokens") from None


def _spelled(text: str, in_json: bool) -> str:
    digit = r"(?:[0-9]|\\+u003[0-9])" if in_json else "[0-9]"
    spell = _literal_or_escaped if in_json else _literal
    return "".join(digit + "+" if character == _ANY_NUMBER else spell(character) for character in text)


def _literal(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def _literal_or_escaped(character: str) -> str:
    """Each level of JSON inside JSON adds backslashes."""
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escape = "".join(rf"\\+u(?i:{unit})" for unit in units)
    backslashes = r"\\*" if character in '"/\\' else ""
    return f"(?:{backslashes}{_literal(character)}|{escape})"
