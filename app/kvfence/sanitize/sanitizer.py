"""Applies one tenant's text rules to a request, and judges whether an answer is fit to keep."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvfence.errors import BadRequestError
from kvfence.protocol.reading import Passage, Reading, Voice
from kvfence.sanitize.boundaries import CONTROL_TOKEN, EVERYDAY_TOKEN, after_removals
from kvfence.sanitize.edits import Joined, Span, rewritten
from kvfence.sanitize.signatures import SignatureSet
from kvfence.sanitize.vocabulary import Vocabulary, estimate_tokens

Mode = Literal["strip", "block", "log"]
Action = Literal["broken", "stripped", "blocked", "logged"]

REMOVED = "[removed by kvfence]"
MAX_FINDINGS = 1000
"""Beyond this many, text is still changed, but only a new rule is reported."""

MAX_MATCHES = 100_000
_MAX_ROUNDS = 8
_ACTIONS: dict[Mode, Action] = {"strip": "stripped", "block": "blocked", "log": "logged"}


@dataclass(frozen=True, slots=True)
class Rules:
    max_prompt_chars: int = 2_000_000
    max_prompt_tokens: int | None = None
    on_injection: Mode = "strip"
    on_tool_injection: Mode = "log"
    disabled: frozenset[str] = frozenset()
    disabled_in_raw: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    path: str
    start: int
    end: int
    action: Action


@dataclass(slots=True)
class Report:
    estimated_tokens: int
    findings: list[Finding] = field(default_factory=list)
    rules: dict[str, None] = field(default_factory=dict)
    """The ids of all that matched, in order."""
    blocked: Finding | None = None
    matches: int = 0

    def add(self, passage: Passage, hit: "_Hit", first_round: bool) -> None:
        """A later round's positions are those of edited text, so it adds only the rules that are new."""
        self.matches += 1
        if hit.rule not in self.rules or (first_round and len(self.findings) < MAX_FINDINGS):
            self.rules[hit.rule] = None
            self.findings += _findings(passage, hit)
        if hit.action == "blocked":
            self.blocked = self.blocked or _findings(passage, hit)[0]

    def require_unblocked(self) -> None:
        if self.matches > MAX_MATCHES:
            message = (
                f"The prompt holds over {MAX_MATCHES} control tokens and injection phrases. Escape or remove them."
            )
            raise BadRequestError("too_many_findings", message)
        if found := self.blocked:
            message = f"'{found.path}' matches the rule '{found.rule}' at character {found.start}. Reword it."
            raise BadRequestError("injection_blocked", message, found.path)


@dataclass(frozen=True, slots=True)
class _Hit:
    rule: str
    action: Action
    spans: list[Span]
    edits: Sequence[tuple[Span, str]] = ()


class Sanitizer:
    def __init__(self, rules: Rules, signatures: SignatureSet, vocabulary: Vocabulary) -> None:
        self._rules = rules
        self._signatures = signatures
        self._vocabulary = vocabulary
        terms = repr((rules.on_injection, rules.on_tool_injection, sorted(rules.disabled))).encode()
        self.fingerprint = hashlib.sha256(vocabulary.fingerprint + signatures.fingerprint + terms).digest()
        """Part of every cache key, so that what was stored under other rules is not served."""

    def clean(self, reading: Reading) -> Report:
        """Changes the request in place. Raises only for its length. Record the findings, then `require_unblocked`."""
        texts = [[spot.read() for spot in passage.spots] for passage in reading.passages]
        report = Report(self._measure([text for parts in texts for text in parts], reading.token_ids))
        for passage, parts in zip(reading.passages, texts, strict=True):
            cleaned = self._settled(passage, parts, report)
            if cleaned is not parts:
                for spot, text in zip(passage.spots, cleaned, strict=True):
                    spot.write(text)
            if self._hides_a_turn_token(passage, cleaned):
                report.add(passage, _Hit(CONTROL_TOKEN, "blocked", [Span(0, 0, len(parts[0]))]), first_round=True)
        return report

    def is_clean_answer(self, texts: Sequence[str]) -> bool:
        return not any(
            any(self._vocabulary.finder(in_json="\\" in text).find(text))
            or self._signatures.find(text, self._rules.disabled)
            for text in texts
        )

    def _hides_a_turn_token(self, passage: Passage, parts: list[str]) -> bool:
        """One that would form only once a template has left something out. No honest text does, so it is refused."""
        if passage.voice is Voice.RAW:
            return False
        views = list(after_removals("".join(parts))) if passage.voice is Voice.OWN else []
        if len(parts) > 2:
            # Engines join parts of one kind, and vLLM leaves out a client's billing line.
            kept = [
                (spot.key, part.strip())
                for part, spot in zip(parts, passage.spots, strict=True)
                if not part.startswith("x-anthropic-billing-header")
            ]
            views += ["".join(part for key, part in kept if key == kind) for kind in {key for key, _ in kept}]
        return any(any(self._vocabulary.finder().find(view)) for view in views)

    def _measure(self, texts: list[str], token_ids: int) -> int:
        _require_within(token_ids + sum(map(len, texts)), "characters", self._rules.max_prompt_chars)
        if self._rules.max_prompt_tokens is None:
            return token_ids + estimate_tokens(texts)
        count = self._vocabulary.count
        tokens = token_ids + count(texts)
        _require_within(
            tokens, "estimated tokens" if count is estimate_tokens else "tokens", self._rules.max_prompt_tokens
        )
        return tokens

    def _settled(self, passage: Passage, parts: list[str], report: Report) -> list[str]:
        """Edits until a further round would change nothing."""
        for round_number in range(_MAX_ROUNDS):
            edits: list[tuple[Span, str]] = []
            for hit in self._hits(passage, parts):
                edits += hit.edits
                report.add(passage, hit, first_round=round_number == 0)
                if report.matches > MAX_MATCHES:
                    return parts
            edited = rewritten(parts, edits) if edits else parts
            if edited == parts:
                return parts
            parts = edited
        # Only an operator's pattern that matches the marker itself gets this far.
        return [REMOVED, *[""] * (len(parts) - 1)]

    def _hits(self, passage: Passage, parts: list[str]) -> Iterator[_Hit]:
        if passage.voice is not Voice.RAW:
            yield from self._control_tokens(passage, parts)
        if passage.voice is not Voice.OWN:
            yield from self._injections(passage, parts)

    def _control_tokens(self, passage: Passage, parts: list[str]) -> Iterator[_Hit]:
        vocabulary = self._vocabulary
        finder = vocabulary.finder(with_markers=passage.voice is not Voice.OWN, in_json=passage.escaped)
        # Some templates trim each part before they join them.
        text = parts[0].strip() if len(parts) == 1 else "".join(map(str.strip, parts))
        joined = None
        # Others put a `>` straight after a tool's name.
        for token in finder.find(text + ">"):
            if token.end > len(text) and token.rule == EVERYDAY_TOKEN:
                continue
            joined = joined or Joined(parts, trimmed=True)
            part, _, cut = next(joined.spans(token.cut - 1, token.cut))
            spans = list(joined.spans(token.start, token.end))
            yield _Hit(token.rule, "broken", spans, [(Span(part, cut, cut), vocabulary.breaker)])

    def _injections(self, passage: Passage, parts: list[str]) -> Iterator[_Hit]:
        rules = self._rules
        mode = rules.on_tool_injection if passage.voice is Voice.TOOL else rules.on_injection
        # Cutting a span out of JSON could leave it unreadable.
        action = "blocked" if mode == "strip" and passage.escaped else _ACTIONS[mode]
        skip = rules.disabled_in_raw if passage.voice is Voice.RAW else rules.disabled
        seen: set[tuple[str, Span]] = set()
        for separator in ("", "\n")[: len(parts)]:
            joined = None
            for match in self._signatures.find(separator.join(parts), skip):
                joined = joined or Joined(parts, separator)
                spans = list(joined.spans(match.start, match.end))
                if spans and (match.rule, spans[0]) not in seen:
                    seen.add((match.rule, spans[0]))
                    edits = [(span, REMOVED) for span in spans] if action == "stripped" else []
                    yield _Hit(match.rule, action, spans, edits)


def _findings(passage: Passage, hit: _Hit) -> list[Finding]:
    return [Finding(hit.rule, passage.spots[part].path, start, end, hit.action) for part, start, end in hit.spans]


def _require_within(size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise BadRequestError("prompt_too_long", f"The prompt has {size} {unit}, and the limit is {limit}. Shorten it.")
