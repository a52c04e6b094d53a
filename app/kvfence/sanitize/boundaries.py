"""Finds control tokens in text. Breaking each one is what guarantees that no client text opens or closes a turn."""

import re
import string
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import orjson

from kvfence.sanitize.families import EVERYDAY
from kvfence.sanitize.regex import Pattern
from kvfence.sanitize.screening import Scanner, escaped

CONTROL_TOKEN = "control-token"
EVERYDAY_TOKEN = "everyday-token"
MAX_BROKEN_CHARS = 1024
"""How much of a stream is held back while it may still be one broken token."""
MIN_SERIES = 16
_NUMBER, _ANY_NUMBER = re.compile("[0-9]+"), "\0"
_NOTHING = r"[^\x00-\x{10ffff}]"
_MAX_MEMORY = 256 << 20
_OPENING_CHARS = 6
_TRACE_CHARS = 16
_ONE_CHARACTER = re.compile(r"\\+u[0-9a-fA-F]{4}|\\*.", re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"(?<!\\)\\++(?:u[0-9a-fA-F]{0,3})?\Z")
_ESCAPE = re.compile(r"\\++(?:u([0-9a-fA-F]{4}))?")
_GEMMA_THINKING = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>", re.DOTALL)
_SWITCHES = ("/no_think", "/think", "/system_override")
REMOVABLE = ("<|channel>", "<channel|>", *_SWITCHES)
"""`after_removals` changes only a text that holds one of these."""


class ControlToken(NamedTuple):
    rule: str
    start: int
    end: int
    cut: int
    """Where to break the token: after its first character, so that no part of it is a token."""
    has_brackets: bool
    """False for a name or a JSON key that becomes a token only once a template has put a bracket beside it."""


class TokenFinder:
    """Finds control tokens. In JSON, any character may be an escape, and a template may supply the angle brackets."""

    def __init__(self, tokens: Collection[str], in_json: bool = False) -> None:
        self._in_json = in_json
        spellings = _with_series_joined({*tokens, *_as_whole_keys(tokens)} if in_json else tokens)
        self._openings = _Openings(spellings, in_json)
        self._pattern = _compile([_spelled(token, in_json) for token in spellings])

    def find(self, text: str) -> Iterator[ControlToken]:
        """Yields every token in the text, including those that overlap."""
        if self._openings.occur_in(text):
            for start, cut, found in _matches(self._pattern, text, self._in_json):
                plain = _ONE_CHARACTER.sub(_unescaped, found) if self._in_json else found
                rule = EVERYDAY_TOKEN if plain in EVERYDAY else CONTROL_TOKEN
                yield ControlToken(rule, start, start + len(found), cut, '"' not in (plain[0], plain[-1]))


class BrokenTokenFinder:
    """Finds tokens that have one or more breakers after their first character, written plainly or with JSON escapes.

    A request gains one breaker in each of these, and a reply loses one, so text that held one comes back as it was.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self.breaker = breaker = _breaker_for(tokens)
        breakers = f"{_literal(breaker)}+"
        spellings = _with_series_joined(tokens)
        self._openings = _Openings({one[0] + breaker for one in spellings}, in_json=True)
        self._pattern = _compile([[*_spelled(one[0], True), breakers, *_spelled(one[1:], True)] for one in spellings])
        openers, inner = (re.escape("".join(sorted(some))) for some in ({t[0] for t in tokens}, set("".join(tokens))))
        rest = rf"{re.escape(breaker)}[{inner}{re.escape(breaker)}\\u0-9a-fA-F]*+"
        self._tokens = sorted(tokens)
        self._opener = re.compile(rf"(?:[<{openers}]|\\u[0-9a-fA-F]{{4}})(?={re.escape(breaker)})")
        self._look_alike = re.compile(rf"[<{openers}]{rest}")
        self._unfinished = re.compile(
            rf"(?:[<{openers}]|\\u[0-9a-fA-F]{{4}})(?:{rest})?\Z|\\(?:u[0-9a-fA-F]{{0,3}})?\Z"
        )
        self._unfinished_in_json = _ends_in_json({"<", *(token[0] for token in tokens)})

    def find(self, text: str) -> Iterator[ControlToken]:
        if self.breaker in text and self._openings.occur_in(text):
            for start, cut, found in _matches(self._pattern, text, in_json=True):
                yield ControlToken(EVERYDAY_TOKEN, start, start + len(found), cut, True)

    def unfinished(self, text: str, start: int) -> int:
        """Where the end of the text begins to look like a broken token that more text could complete."""
        match = self._unfinished.search(text, max(start, len(text) - MAX_BROKEN_CHARS))
        return match.start() if match else len(text)

    def may_be_unfinished_in(self, raw: bytes) -> bool:
        """Whether a string in this JSON may be `unfinished`. The JSON holds no breaker, and no escape for ASCII."""
        return self._unfinished_in_json.search(raw) is not None

    def cut_off(self, text: str, start: int) -> tuple[int, str] | None:
        """If the text ends inside a broken token: where its breaker is, and what there is of it, without escapes."""
        for opener in self._opener.finditer(text, self.unfinished(text, start)):
            begun = _without_escapes(_UNFINISHED_ESCAPE.sub("", text[opener.start() :]))
            first, rest = begun[0], begun[2:]
            # A few tokens have the breaker as their own second character.
            if self._begins_token(first + rest) or self._begins_token(first + rest.lstrip(self.breaker)):
                return opener.end(), begun
        return None

    def look_alikes(self, text: str) -> list[str]:
        """The stretches that begin as a broken token does, without escapes."""
        return self._look_alike.findall(_without_escapes(text)) if self.breaker in text else []

    def _begins_token(self, text: str) -> bool:
        at = bisect_right(self._tokens, text)
        return at < len(self._tokens) and self._tokens[at].startswith(text)


class TokenTraces:
    """Tells in one pass that a text holds no token, plain, in JSON or broken, and none of some other `words`."""

    def __init__(self, tokens: Collection[str], breaker: str, words: Collection[str]) -> None:
        spellings = _with_series_joined({*tokens, *_as_whole_keys(tokens)})
        openings = {one.partition(_ANY_NUMBER)[0][:_TRACE_CHARS] for one in spellings}
        openings |= {token[0] + breaker for token in tokens}
        # The text is read without its backslashes, so an escape is a `u` and four digits.
        escapes = {f"(?i)u{_code_units(character)[0]}" for character in set("".join(openings))}
        plain = {escaped(one.replace("\\", "").encode()) for one in (*openings, *words)}
        self._is_everywhere = "" in plain
        """A token opens with backslashes alone."""
        # Each has its own id, since Hyperscan takes quadratic time to compile expressions that share one.
        self._scanner = Scanner([(one, index) for index, one in enumerate(sorted(plain | escapes)) if one])

    def occur_in(self, text: str) -> bool:
        data = text.encode(errors="surrogatepass").replace(b"\\", b"")
        return self._is_everywhere or self._scanner.finds_any(data)


class _Openings:
    """Rules out most texts quickly, by the first few characters of each token. RE2 without a DFA is slow."""

    def __init__(self, tokens: Collection[str], in_json: bool) -> None:
        openings = {token.partition(_ANY_NUMBER)[0][:_OPENING_CHARS] for token in tokens}
        self._in_json = in_json
        by_opener = defaultdict(list)
        for opening in openings:
            plain = self._without_backslashes(opening)
            by_opener[plain[:1]].append(list(map(re.escape, plain)))
        # `re` skips ahead to a single first character several times faster than to one of a set.
        self._plain = [(opener, re.compile(_any_of(spellings))) for opener, spellings in by_opener.items()]
        units = sorted({_code_units(character)[0] for character in "".join(openings)})
        self._escaped = re.compile(rf"\\u(?i:{'|'.join(units)})")

    def occur_in(self, text: str) -> bool:
        if self._in_json and "\\" in text:
            if self._escaped.search(text):
                return True
            text = self._without_backslashes(text)
        return any([pattern.search(text) for opener, pattern in self._plain if opener in text])  # noqa: C419

    def _without_backslashes(self, text: str) -> str:
        return text.replace("\\", "") if self._in_json else text


def _matches(pattern: Pattern, text: str, in_json: bool) -> Iterator[tuple[int, int, str]]:
    """The start of each match, the end of its first character, and its text."""
    data, at_byte, at_character = text.encode(), 0, 0
    regex = pattern.regex_for(data)
    while match := regex.search(data, at_byte):
        found = match[0].decode()
        start = at_character + len(data[at_byte : match.start()].decode())
        first = _ONE_CHARACTER.findall(found)[0] if in_json else found[0]
        at_byte, at_character = match.start() + len(first.encode()), start + len(first)
        yield start, at_character, found


def _ends_in_json(openers: Collection[str]) -> re.Pattern[bytes]:
    """Finds, in unparsed JSON, a string that may end in one of the openers or in an escape of its own."""
    endings = [re.escape(orjson.dumps(opener)[1:]) for opener in sorted({*openers, "\\"})]
    escapes = [rf"\\u(?i:{_code_units(opener)[0]})".encode() for opener in sorted(openers) if not opener.isascii()]
    return re.compile(b"|".join([*endings, *escapes, rb"\\\\u"]))


def after_removals(text: str) -> Iterator[str]:
    """Yields the text as it is after the removals that some templates make, which join what was on either side."""
    if "channel" in text:
        yield _GEMMA_THINKING.sub("", text)
    if "think" in text or "/system_override" in text:
        for switch in _SWITCHES:
            text = text.replace(switch, "")
            yield text


def _as_whole_keys(tokens: Collection[str]) -> Iterator[str]:
    """Yields the JSON keys that could form a token, since some templates write `<KEY>` or `<parameter=KEY>`."""
    for token in tokens:
        if token[0] + token[-1] == "<>" and token not in EVERYDAY:
            yield token[:-1] + '"'
            # Without its bars, it would be an ordinary key.
            if token[1] in "|｜":
                yield from ('"' + token[1:], f'"{token[1:-1]}"')


def _unescaped(character: re.Match[str]) -> str:
    return chr(int(character[0][-4:], 16)) if len(character[0]) >= 6 else character[0][-1]


def _without_escapes(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)


def _breaker_for(tokens: Collection[str]) -> str:
    """A visible character that makes no token when it is put after a token's first character."""

    def is_safe(breaker: str) -> bool:
        made = {token[0] + breaker + following for token in tokens for following in (token[1], breaker)}
        holders = [token for token in tokens if breaker in token]
        return not any(breaker in (token[0], token[-1]) or any(map(token.__contains__, made)) for token in holders)

    return next(filter(is_safe, "~^`!" + string.digits), "~")


def _with_series_joined(tokens: Collection[str]) -> set[str]:
    """Collapses each numbered series of tokens into one wildcard token, since some are too long for RE2."""
    series = {token: token[0] + _NUMBER.sub(_ANY_NUMBER, token[1:]) for token in tokens}
    sizes = Counter(series.values())
    return {joined if sizes[joined] >= MIN_SERIES else token for token, joined in series.items()}


def _compile(spellings: Sequence[Sequence[str]]) -> Pattern:
    try:
        return Pattern(_any_of(spellings) if spellings else _NOTHING, max_memory=_MAX_MEMORY)
    except ValueError:
        raise ValueError("too many special tokens") from None


def _any_of(spellings: Sequence[Sequence[str]]) -> str:
    """A pattern in the shape of a trie, so that few branches are live at once. The shorter of two tokens wins."""
    shared = [pieces[0] for pieces in takewhile(lambda pieces: len(set(pieces)) == 1, zip(*spellings, strict=False))]
    if any(len(spelling) == len(shared) for spelling in spellings):
        return "".join(shared)
    branches = defaultdict(list)
    for spelling in spellings:
        branches[spelling[len(shared)]].append(spelling[len(shared) :])
    return f"{''.join(shared)}(?:{'|'.join(_any_of(branches[piece]) for piece in sorted(branches))})"


def _spelled(text: str, in_json: bool) -> list[str]:
    digit = r"(?:[0-9]|\\+u003[0-9])" if in_json else "[0-9]"
    spell = _literal_or_escaped if in_json else _literal
    return [digit + "+" if character == _ANY_NUMBER else spell(character) for character in text]


def _code_units(character: str) -> list[str]:
    return character.encode("utf-16-be").hex(" ", 2).split()


def _literal(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


@lru_cache(maxsize=256)  # A vocabulary spells thousands of characters, few of them distinct.
def _literal_or_escaped(character: str) -> str:
    """Returns a pattern for the character or its JSON escape. Each level of JSON inside JSON adds backslashes."""
    escape = "".join(rf"\\+u(?i:{unit})" for unit in _code_units(character))
    backslashes = r"\\*" if character in '"/\\' else ""
    return f"(?:{backslashes}{_literal(character)}|{escape})"
