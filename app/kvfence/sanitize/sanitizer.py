"""Applies one tenant's text rules to a request, and judges whether an answer is fit to keep."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from kvfence.apis.content import FieldRef, Passage, RequestContent, TextSource
from kvfence.apis.jsontext import dump, load
from kvfence.errors import BadRequestError
from kvfence.sanitize.boundaries import CONTROL_TOKEN
from kvfence.sanitize.edits import (
    Break,
    Joined,
    Span,
    as_rendered,
    breaks_for,
    could_join,
    hides_a_turn_token,
    tokens_in,
)
from kvfence.sanitize.mentions import mentions
from kvfence.sanitize.screening import SEPARATOR, suspects
from kvfence.sanitize.signatures import Match, SignatureSet
from kvfence.sanitize.substitutions import Substitutions
from kvfence.sanitize.vocabulary import Vocabulary, estimate_tokens

Mode = Literal["strip", "block", "log"]
UserMode = Literal["auto", Mode]
Action = Literal["broken", "stripped", "blocked", "logged"]

ADMISSION_VERSION = 3
"""Raise this with any change to which answers may be stored, so that those of earlier rules become misses."""

MAX_FINDINGS = 1000
"""Beyond this many findings, text is still edited, but only a rule's first match is reported."""

MAX_MATCHES = 100_000
MAX_STOPS = 4
"""Engines refuse more stop strings than this."""
_JOINERS = ("\n", "")
"""What a template may put between the parts of a passage."""


@dataclass(frozen=True, slots=True)
class Rules:
    max_prompt_chars: int = 2_000_000
    max_prompt_tokens: int | None = None
    on_injection: UserMode = "auto"
    on_tool_injection: Mode = "log"
    pins_system_prompt: bool = False
    disabled: frozenset[str] = frozenset()
    disabled_in_raw: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    path: str
    start: int
    end: int
    action: Action


@dataclass(frozen=True, slots=True)
class _Hit:
    rule: str
    action: Action
    spans: list[Span]


@dataclass(slots=True)
class SanitizerReport:
    estimated_tokens: int
    substitutions: Substitutions
    findings: list[Finding] = field(default_factory=list)
    rules: dict[str, None] = field(default_factory=dict)
    """The ids of the rules that matched, in order."""
    blocked: Finding | None = None
    matches: int = 0

    def add(self, passage: Passage, hit: _Hit) -> None:
        self.matches += 1
        _require_few(self.matches)
        if hit.rule not in self.rules or len(self.findings) < MAX_FINDINGS:
            self.rules[hit.rule] = None
            self.findings += _findings(passage, hit)
        if hit.action == "blocked":
            self.blocked = self.blocked or _findings(passage, hit)[0]

    def require_unblocked(self) -> None:
        if found := self.blocked:
            message = f"'{found.path}' matches the rule '{found.rule}' at character {found.start}. Reword it."
            raise BadRequestError("injection_blocked", message, found.path)


class Sanitizer:
    def __init__(self, rules: Rules, signatures: SignatureSet, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._rules = rules
        self._signatures = signatures
        terms = repr((ADMISSION_VERSION, rules.on_injection, rules.on_tool_injection, sorted(rules.disabled))).encode()
        self.fingerprint = hashlib.sha256(vocabulary.fingerprint + signatures.fingerprint + terms).digest()
        """Part of every cache key, so that what was stored under other rules is not served."""
        self.tokenizes = rules.max_prompt_tokens is not None and vocabulary.count is not estimate_tokens
        """Whether it counts tokens with a tokenizer, for which it needs every text of a request."""

    def clean(self, content: RequestContent, substitutions: Substitutions | None = None) -> SanitizerReport:
        """Edits the request in place, raising only for a size limit. Record the findings, then `require_unblocked`.

        `substitutions` are those of earlier messages that will share this one's reply.
        """
        texts = [ref.read() for passage in content.passages for ref in passage.refs]
        report = SanitizerReport(self._measure(texts, content), substitutions or Substitutions(self.vocabulary.broken))
        if passages := [passage for passage in content.passages if not passage.is_clean]:
            self._scan(content, passages, report)
        if content.system and not content.verbatim:
            self._check_system_text(content, report)
        if report.substitutions.any_made:
            # Writing a slice anew undoes the client's escapes.
            report.substitutions.note_look_alikes([*texts, *(dump(load(one.raw)).decode() for one in content.slices)])
        if report.substitutions.has_breakers:
            for ref in content.stops:
                self._add_broken_stops(ref)
        return report

    def is_clean_answer(self, texts: Sequence[str]) -> bool:
        return not any(self._has_token(text) or self._signatures.find(text, self._rules.disabled) for text in texts)

    def _has_token(self, text: str) -> bool:
        return self.vocabulary.traces.occur_in(text) and any(self.vocabulary.finder(in_json="\\" in text).find(text))

    def _measure(self, texts: list[str], content: RequestContent) -> int:
        chars = sum(map(len, texts)) + sum([one.facts.chars for one in content.slices])
        _require_within(content.token_ids + chars, "characters", self._rules.max_prompt_chars)
        if self.tokenizes:
            tokens = content.token_ids + self.vocabulary.count(texts)
        else:
            tokens = content.token_ids + estimate_tokens(texts, sum([one.facts.weight for one in content.slices]))
        if self._rules.max_prompt_tokens is not None:
            _require_within(tokens, "tokens" if self.tokenizes else "estimated tokens", self._rules.max_prompt_tokens)
        return tokens

    def _scan(self, content: RequestContent, passages: Sequence[Passage], report: SanitizerReport) -> None:
        """Edits the passages, and marks the clean ones. Verbatim text is neither edited nor searched for tokens."""
        texts = [[ref.read() for ref in passage.refs] for passage in passages]
        may_match = suspects(_searched(passages, texts), self._signatures.may_match)
        if content.verbatim:
            for passage, parts, matched in zip(passages, texts, may_match, strict=True):
                matches_before = report.matches
                for hit in self._injections(passage, parts, self._mode(passage, content)) if matched else ():
                    report.add(passage, hit)
                passage.is_clean = report.matches == matches_before
            return
        has_traces = suspects(list(map(as_rendered, texts)), self.vocabulary.traces.occur_in)
        for passage, parts, traced, matched in zip(passages, texts, has_traces, may_match, strict=True):
            # Several parts may form a token in more ways than the one that was screened.
            if traced or matched or (len(parts) > 1 and hides_a_turn_token(passage, parts, self.vocabulary)):
                matches_before = report.matches
                breaks = self._breaks(passage, parts) if traced else []
                hits = list(self._injections(passage, parts, self._mode(passage, content))) if matched else []
                was_edited = self._edit(passage, parts, breaks, hits, report)
                passage.is_clean = not was_edited and report.matches == matches_before
            else:
                passage.is_clean = True

    def _mode(self, passage: Passage, content: RequestContent) -> UserMode:
        rules = self._rules
        mode = rules.on_tool_injection if passage.text_source is TextSource.TOOL else rules.on_injection
        if content.verbatim and mode != "block":
            return "log"
        has_nothing_to_override = not (content.has_system_text or rules.pins_system_prompt)
        return "log" if mode == "auto" and has_nothing_to_override else mode

    def _edit(
        self, passage: Passage, parts: list[str], breaks: list[Break], injections: list[_Hit], report: SanitizerReport
    ) -> bool:
        """Returns whether it edited. Tokens are broken last, so that nothing can form one afterwards."""
        for one in breaks:
            report.add(passage, _Hit(one.rule, "broken", one.spans))
        for hit in injections:
            report.add(passage, hit)
        stripped = [span for hit in injections if hit.action == "stripped" for span in hit.spans]
        edited = report.substitutions.strip(parts, stripped)
        if edited is not parts:
            breaks = self._breaks(passage, edited)
        if breaks:
            edited = report.substitutions.break_tokens(edited, breaks)
        if edited is not parts:
            for ref, text in zip(passage.refs, edited, strict=True):
                ref.write(text)
        if hides_a_turn_token(passage, edited, self.vocabulary):
            report.add(passage, _Hit(CONTROL_TOKEN, "blocked", [Span(0, 0, len(parts[0]))]))
        return edited is not parts

    def _check_system_text(self, content: RequestContent, report: SanitizerReport) -> None:
        """Blocks system passages that could spell a turn token once an engine merges them into one turn."""
        refs = [ref for passage in content.system for ref in passage.refs]
        if len(content.system) > 1 and could_join([ref.read() for ref in refs], self.vocabulary):
            report.add(content.system[-1], _Hit(CONTROL_TOKEN, "blocked", [Span(0, 0, 0)]))

    def _add_broken_stops(self, ref: FieldRef) -> None:
        """Adds each stop string's broken form, so that a model which copies a broken token still stops there."""
        given = ref.holder[ref.key]
        stops = [given] if type(given) is str else given
        passage, scratch = Passage(TextSource.USER, []), Substitutions(self.vocabulary.broken)
        breaks = [[one for one in self._breaks(passage, [stop]) if one.is_whole] for stop in stops]
        broken = [scratch.break_tokens([stop], some)[0] for stop, some in zip(stops, breaks, strict=True) if some]
        if broken and len(stops) < MAX_STOPS:
            ref.holder[ref.key] = [*stops, *broken][:MAX_STOPS]

    def _breaks(self, passage: Passage, parts: list[str]) -> list[Break]:
        if passage.text_source is TextSource.RAW:
            return []
        tokens = list(islice(tokens_in(passage, parts, self.vocabulary), MAX_MATCHES + 1))
        _require_few(len(tokens))
        return breaks_for(tokens, parts) if tokens else []

    def _injections(self, passage: Passage, parts: list[str], mode: UserMode) -> Iterator[_Hit]:
        if passage.text_source is TextSource.OWN:
            return
        skip = self._rules.disabled_in_raw if passage.text_source is TextSource.RAW else self._rules.disabled
        seen: set[tuple[str, Span]] = set()
        for separator in _JOINERS[: len(parts)]:
            if not (matches := self._signatures.find(separator.join(parts), skip)):
                continue
            joined = Joined(parts, separator)
            for match, action in zip(matches, _actions(passage, joined.text, matches, mode), strict=True):
                spans = list(joined.spans(match.start, match.end))
                if spans and (match.rule, spans[0]) not in seen:
                    seen.add((match.rule, spans[0]))
                    yield _Hit(match.rule, action, spans)


def _searched(passages: Sequence[Passage], texts: list[list[str]]) -> list[str]:
    """For each passage, all the text in which `_injections` would look for signatures."""
    own = TextSource.OWN
    return [
        "" if passage.text_source is own else SEPARATOR.join([one.join(parts) for one in _JOINERS[: len(parts)]])
        for passage, parts in zip(passages, texts, strict=True)
    ]


def _actions(passage: Passage, text: str, matches: list[Match], mode: UserMode) -> list[Action]:
    if mode in ("block", "log"):
        return ["blocked" if mode == "block" else "logged"] * len(matches)
    # Cutting a span out of JSON could leave it unreadable.
    removal: Action = "blocked" if passage.escaped else "stripped"
    # A tool's result is all quotation, so an operator who strips there means every match.
    if passage.text_source is TextSource.TOOL:
        return [removal] * len(matches)
    return [
        removal if not is_mention and (mode == "strip" or match.is_sweeping) else "logged"
        for match, is_mention in zip(matches, mentions(text, matches), strict=True)
    ]


def _findings(passage: Passage, hit: _Hit) -> list[Finding]:
    return [Finding(hit.rule, passage.refs[part].path, start, end, hit.action) for part, start, end in hit.spans]


def _require_within(size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise BadRequestError("prompt_too_long", f"The prompt has {size} {unit}, and the limit is {limit}. Shorten it.")


def _require_few(matches: int) -> None:
    if matches > MAX_MATCHES:
        message = f"The prompt holds over {MAX_MATCHES} control tokens and injection phrases. Escape or remove them."
        raise BadRequestError("too_many_findings", message)
