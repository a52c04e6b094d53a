"""Makes a request's edits, and turns them back in the reply, in whole strings or in fragments of any size.

A whole token gets a breaker, which its text alone is enough to undo. Anything else gets a placeholder. Placeholders are
numbered in order of appearance, so a conversation's earlier turns are edited in the same way each time they are sent.

A text may end inside an edit, as when the model runs out of tokens. What it has of the edit is then taken out, unless
the client wrote those very characters.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import orjson

from kvfence.errors import UpstreamError
from kvfence.sanitize.boundaries import BrokenTokenFinder
from kvfence.sanitize.edits import Break, Span, merged, rewritten
from kvfence.sanitize.vocabulary import PLACEHOLDER_WORD

REMOVED = "[removed by kvfence]"
EMPTY_PLACEHOLDER = "{kvfence}"
"""The placeholder for empty text. It breaks a token that is not whole in one place, as when split across parts."""

PLACEHOLDER = re.compile(r"\[removed by kvfence(?: [0-9]{1,9})?\]|\{kvfence(?: [0-9]{1,9})?\}")
MAX_RESTORED_CHARS = 64 * 2**20
"""Caps the text restored in one reply, since a model can be made to repeat a placeholder for a long text."""

MAX_LOOK_ALIKE_CHARS = 64 * 2**10
"""Caps what is kept of the client's own text that begins as an edit does."""

JSON_FIELDS = frozenset({"arguments", "partial_json"})
_TOKEN_FIELDS = frozenset({"logprobs", "prompt_logprobs"})
"""These fields are not restored, since they describe the tokens that the model really saw and wrote."""
_NUMBER_SO_FAR = re.compile(r" [0-9]{0,9}\Z")
_LONGEST_PLACEHOLDER = len(REMOVED) + 10
_BEGUN_PLACEHOLDER = re.compile(r"(?:\[r|\{k)[a-z0-9 ]{0,27}")
_ENDS_IN_BRACKET = re.compile(rb'[\[{]"\s*[,}\]]')
"""The end of a JSON string whose last character may open a placeholder."""
_ESCAPED_ASCII = re.compile(rb"\\u00[0-7]")
"""JSON may spell any character of an edit as an escape."""
_END_OF_PLACEHOLDER = re.compile(r"([a-z ]{0,18}?)(?: [0-9]{1,9})?([\]}])")
_ELLIPSIS = re.compile(r"(\.{3,}|…)")
_QUOTED_STEP_CHARS = 32


class Substitutions:
    def __init__(self, broken: BrokenTokenFinder) -> None:
        self.broken = broken
        self.has_breakers = False
        self.has_placeholders = False
        self.originals: dict[str, str] = {}
        """The client's text for each placeholder. A placeholder that the client wrote maps to itself."""
        self.look_alikes = ""
        """The stretches of the client's text that begin as an edit does, one to a line."""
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
            if PLACEHOLDER_WORD in part
            for match in PLACEHOLDER.finditer(part)
        ]
        if not (spans or look_alikes):
            return parts
        replaced = merged([*spans, *look_alikes])
        edited = rewritten(parts, [(one, self._placeholder(parts[one.part][one.start : one.end])) for one in replaced])
        # A placeholder's bracket and the client's next characters may begin as a broken token does.
        self._keep_look_alikes(self.broken.look_alikes("".join(edited)))
        return edited

    def break_tokens(self, parts: list[str], breaks: Sequence[Break]) -> list[str]:
        self.has_breakers = True
        breaker = self.broken.breaker
        return rewritten(parts, [(one.at, breaker if one.is_whole else self._placeholder("")) for one in breaks])

    def note_look_alikes(self, texts: Sequence[str]) -> None:
        text = "".join(texts)
        self._keep_look_alikes([*self.broken.look_alikes(text), *_BEGUN_PLACEHOLDER.findall(text)])

    def _keep_look_alikes(self, found: list[str]) -> None:
        if found and len(self.look_alikes) < MAX_LOOK_ALIKE_CHARS:
            self.look_alikes = "\n".join([self.look_alikes, *dict.fromkeys(found)])[:MAX_LOOK_ALIKE_CHARS]

    def _placeholder(self, original: str) -> str:
        if original not in self._placeholders:
            is_itself = original not in self.originals and PLACEHOLDER.fullmatch(original)
            placeholder = original if is_itself else self._unused(REMOVED if original else EMPTY_PLACEHOLDER)
            self._placeholders[original], self.originals[placeholder] = placeholder, original
            self.has_placeholders |= not is_itself
        return self._placeholders[original]

    def _unused(self, first: str) -> str:
        placeholder = first
        while placeholder in self.originals:
            number = self._numbers[first] = self._numbers.get(first, 1) + 1
            placeholder = f"{first[:-1]} {number}{first[-1]}"
        return placeholder


class FragmentStream(Protocol):
    """Edits one text that arrives in fragments."""

    @property
    def is_unfinished(self) -> bool: ...

    def feed(self, fragment: str, last: bool = False) -> str: ...


class Undoer(ABC):
    """Undoes, in one reply, something that the gateway did to the request."""

    @abstractmethod
    def stream(self, in_json: bool = False) -> FragmentStream: ...

    @abstractmethod
    def may_change(self, text: str) -> bool:
        """A quick test of a whole string."""

    @abstractmethod
    def may_change_json(self, raw: bytes) -> bool:
        """A quick test of unparsed JSON whose strings are whole."""

    @abstractmethod
    def may_change_events(self, raw: bytes) -> bool:
        """A quick test of unparsed events that continue no unfinished text, but may begin one."""

    def restored(self, value: Any, field: str = "") -> Any:
        """A copy of any JSON value, with each string and key restored."""
        if type(value) is str:
            return self.stream(field in JSON_FIELDS).feed(value, last=True) if self.may_change(value) else value
        if type(value) is list and field not in _TOKEN_FIELDS:
            return [self.restored(item) for item in value]
        if type(value) is dict and field not in _TOKEN_FIELDS:
            return {self.restored(name): self.restored(item, name) for name, item in value.items()}
        return value


class Restorer(Undoer):
    """Restores one reply. `answers_in_json` says that the request asked for its answer as JSON."""

    def __init__(self, substitutions: Substitutions, answers_in_json: bool = False) -> None:
        self.substitutions = substitutions
        self.answers_in_json = answers_in_json
        self._restored_chars = 0
        self._breaker = substitutions.broken.breaker.encode()

    def stream(self, in_json: bool = False) -> "TextStream":
        return TextStream(self, in_json)

    def may_change(self, text: str) -> bool:
        has_edit = self.substitutions.broken.breaker in text or PLACEHOLDER_WORD in text
        return has_edit or _unfinished_placeholder(text) < len(text)

    def may_change_json(self, raw: bytes) -> bool:
        made = self.substitutions
        return (
            (made.has_breakers and self._breaker in raw)
            or (made.has_placeholders and (b"[r" in raw or b"{k" in raw))
            or _ESCAPED_ASCII.search(raw) is not None
        )

    def may_change_events(self, raw: bytes) -> bool:
        made = self.substitutions
        # A stream that may be JSON has to see its first character, which decides how removed text is written.
        if made.has_placeholders and (self.answers_in_json or _ENDS_IN_BRACKET.search(raw)):
            return True
        return (made.has_breakers and made.broken.may_be_unfinished_in(raw)) or self.may_change_json(raw)

    def restored_so_far(self, text: str) -> str:
        """Restores a text that may go on elsewhere, so that its end is not taken for an edit that was cut short."""
        return TextStream(self, in_json=False, may_be_cut=False).feed(text, last=True)

    def restored_quotes(self, message: str, max_chars: int) -> str:
        """Restores an error's message. Validators shorten what they quote, so an edit may be cut at any ellipsis."""
        restored = ""
        for index, piece in enumerate(_ELLIPSIS.split(message)):
            stream, text = self.stream(), self._without_end_of_edit(piece) if index else piece
            # In steps, since each placeholder may stand for a long text.
            for at in range(0, len(text), _QUOTED_STEP_CHARS):
                restored += stream.feed(text[at : at + _QUOTED_STEP_CHARS], last=at + _QUOTED_STEP_CHARS >= len(text))
                if len(restored) >= max_chars:
                    return restored[:max_chars]
        return restored

    def _without_end_of_edit(self, text: str) -> str:
        end = _END_OF_PLACEHOLDER.match(text) if self.substitutions.has_placeholders else None
        if end and end[1] and any(whole.endswith(end[1] + end[2]) for whole in (REMOVED, EMPTY_PLACEHOLDER)):
            return text[end.end() :]
        return text.removeprefix(self.substitutions.broken.breaker) if self.substitutions.has_breakers else text

    def is_unfinished(self, text: str) -> bool:
        """Whether the text ends in what may be the start of a placeholder or of a broken token."""
        stream = self.stream()
        stream.feed(text)
        return stream.is_unfinished

    def original(self, placeholder: str, in_json: bool) -> str:
        text = self.substitutions.originals.get(placeholder, placeholder)
        self._restored_chars += len(text)
        if self._restored_chars > MAX_RESTORED_CHARS:
            message = f"The answer repeats removed text that adds up to over {MAX_RESTORED_CHARS} characters."
            raise UpstreamError(502, "upstream_invalid", message)
        return orjson.dumps(text).decode()[1:-1] if in_json else text


class TextStream:
    """One text that arrives in fragments. It holds back only an end that may be the start of an edit."""

    def __init__(self, restorer: Restorer, in_json: bool, may_be_cut: bool = True) -> None:
        self._restorer = restorer
        self._may_be_cut = may_be_cut
        self._in_json = in_json
        self._may_be_json = restorer.answers_in_json and not in_json
        self._opener = ""
        """The possible start of a broken token, before its breaker. No edit changes it, so it is already sent."""
        self._held_token = self._held_placeholder = ""

    @property
    def is_unfinished(self) -> bool:
        return bool(self._opener or self._held_token or self._held_placeholder)

    def feed(self, fragment: str, last: bool = False) -> str:
        substitutions = self._restorer.substitutions
        if self._may_be_json and (start := fragment.lstrip()):
            self._in_json, self._may_be_json = start[0] in '{["', False
        # Undo the edits in the reverse of the order in which they were made.
        if substitutions.has_breakers:
            fragment = self._without_breakers(fragment, last)
        return self._without_placeholders(fragment, last) if substitutions.has_placeholders else fragment

    def _without_breakers(self, fragment: str, last: bool) -> str:
        broken, text = self._restorer.substitutions.broken, self._opener + self._held_token + fragment
        cuts = [token.cut for token in broken.find(text)]
        searched = cuts[-1] + 1 if cuts else 0
        if last and (cut_off := broken.cut_off(text, searched)) and self._is_cut_edit(cut_off[1]):
            cuts.append(cut_off[0])
        unfinished = len(text) if last else broken.unfinished(text, searched)
        ready = unfinished + len(text[unfinished:].partition(broken.breaker)[0])
        starts, ends = [len(self._opener), *(cut + 1 for cut in cuts)], [*cuts, ready]
        self._opener, self._held_token = text[unfinished:ready], text[ready:]
        return "".join(text[start:end] for start, end in zip(starts, ends, strict=True))

    def _without_placeholders(self, fragment: str, last: bool) -> str:
        text = self._held_placeholder + fragment
        ready = _unfinished_placeholder(text)
        if last and not self._is_cut_edit(text[ready:]):
            ready = len(text)
        self._held_placeholder = "" if last else text[ready:]
        return PLACEHOLDER.sub(lambda found: self._restorer.original(found[0], self._in_json), text[:ready])

    def _is_cut_edit(self, ending: str) -> bool:
        """A bracket alone is as likely the model's own."""
        text = ending.removesuffix('"')  # A quote may close the JSON string around the client's text.
        return self._may_be_cut and len(text) > 1 and text not in self._restorer.substitutions.look_alikes


def _unfinished_placeholder(text: str) -> int:
    for first in (REMOVED, EMPTY_PLACEHOLDER):
        start = text.rfind(first[0], max(len(text) - _LONGEST_PLACEHOLDER, 0))
        if start >= 0 and (first[:-1].startswith(text[start:]) or _NUMBER_SO_FAR.sub("", text[start:]) == first[:-1]):
            return start
    return len(text)
