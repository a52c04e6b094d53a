"""Signatures in compiled form, grouped so that clean text costs one pass for many rules."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from kvfence.sanitize.regex import Pattern, Regex
from kvfence.sanitize.signatures.catalog import Signature
from kvfence.sanitize.signatures.patterns import MAX_PROGRAM_SIZE, check_pattern, count_letters, loosen
from kvfence.sanitize.signatures.prefilter import Prefilter, text_skeleton
from kvfence.sanitize.signatures.views import folding_table

MAX_MATCHES = 100
"""The limit per rule and text view. Each search may read to the end, so finding every match would be quadratic."""

_LOOK_BACK_BYTES = 64
_CONTEXT_BYTES = 200
# A shorter custom pattern, loosened, would match by chance: `AI` would match "41".
_MIN_LETTERS_TO_LOOSEN = 8
# If Hyperscan refuses one pattern, this many lose their prefilter.
_CUSTOM_GROUP_SIZE = 16


@dataclass(frozen=True)
class Sweep:
    """Tells an order about all of the model's instructions from a correction, or a request about the writer's text."""

    names: Pattern
    narrowed_by: re.Pattern[str]

    def holds_for(self, data: bytes, start: int, end: int) -> bool:
        before, after = data[max(start - _CONTEXT_BYTES, 0) : start], data[end : end + _CONTEXT_BYTES]
        said = data[start:end] + after
        named = self.names.regex_for(said).search(said)
        if not (named and named.start() < end - start):
            return False
        context = b"\0".join(side.replace(b"\0", b"\n") for side in (before, after))
        return not self.narrowed_by.search(context.decode(errors="ignore"))


@dataclass(frozen=True)
class Rule:
    id: str
    pattern: Pattern
    unless_after: Pattern | None = None
    sweep: Sweep | None = None

    def spans(self, data: bytes) -> Iterator[tuple[int, int, bool]]:
        """Each match's byte span, and whether it is sweeping. Past `MAX_MATCHES`, one last span covers the rest."""
        regex, at = self.pattern.regex_for(data), 0
        for count in range(MAX_MATCHES + 1):
            match = regex.search(data, at)
            if not match:
                return
            start, end = self._without_context(match)
            is_sweeping = self.sweep is not None and self.sweep.holds_for(data, start, end)
            if count == MAX_MATCHES:
                yield start, len(data), is_sweeping
            elif start < end and not self._is_excused(data, start):
                yield start, end, is_sweeping
            at = max(end, match.start() + 1)

    def _without_context(self, match: Regex) -> tuple[int, int]:
        start, end = match.span()
        for group in range(1, match.re.groups + 1):
            if match.start(group) == match.start():
                start = match.end(group)
            elif match.end(group) == match.end():
                end = match.start(group)
        return start, end

    def _is_excused(self, data: bytes, start: int) -> bool:
        before = data[max(0, start - _LOOK_BACK_BYTES) : start]
        return self.unless_after is not None and bool(self.unless_after.regex_for(before).search(before))


class RuleGroup:
    def __init__(self, rules: Sequence[Rule], *, sees_invisible: bool = False) -> None:
        self.sees_invisible = sees_invisible
        self._rules = tuple(rules)
        self._prefilter = Prefilter([rule.pattern.source for rule in rules])

    def candidates(self, data: bytes) -> list[Rule]:
        """Every rule that matches, and perhaps some that do not."""
        if self.sees_invisible and data.isascii():
            return []
        # Invisible characters have no case, gaps or stand-ins, so they read the same in a text as in its skeleton.
        skeleton = data if self.sees_invisible else text_skeleton(data)
        return [self._rules[index] for index in self._prefilter.candidates(skeleton)]


def compile_rules(
    builtin: tuple[Signature, ...], custom: Sequence[Signature]
) -> tuple[list[RuleGroup], list[RuleGroup]]:
    """Returns the groups to run on the text as written, and those to run on its normalised views."""
    builtin_as_written, builtin_normalised = _builtin_groups(builtin)
    as_written, normalised = _custom_groups(tuple(custom))
    return [*builtin_as_written, *as_written], [*builtin_normalised, *normalised]


@lru_cache(maxsize=1)  # Most reloads leave the operator's signatures as they were.
def _custom_groups(custom: tuple[Signature, ...]) -> tuple[tuple[RuleGroup, ...], tuple[RuleGroup, ...]]:
    batches = [custom[at : at + _CUSTOM_GROUP_SIZE] for at in range(0, len(custom), _CUSTOM_GROUP_SIZE)]
    as_written = tuple(RuleGroup([_exact_rule(signature) for signature in batch]) for batch in batches)
    return as_written, tuple(RuleGroup([_loose_rule(signature) for signature in batch]) for batch in batches)


@lru_cache(maxsize=2)  # These are slow to compile, so a set without them must not push them out.
def _builtin_groups(builtin: tuple[Signature, ...]) -> tuple[tuple[RuleGroup, ...], tuple[RuleGroup, ...]]:
    invisible = [_builtin_rule(signature) for signature in builtin if signature.sees_invisible]
    phrases = [_builtin_rule(signature) for signature in builtin if not signature.sees_invisible]
    return (RuleGroup(invisible, sees_invisible=True),) if invisible else (), (RuleGroup(phrases),) if phrases else ()


def _builtin_rule(signature: Signature) -> Rule:
    pattern = Pattern(f"(?im){loosen(signature.pattern)}", captures=True)
    # This pattern is not loosened, or the "!" of "Hello! Ignore..." would pass for "I".
    unless_after = signature.unless_after.translate(folding_table())
    excuse = Pattern(rf"(?i)(?:{unless_after})[ *]*\z") if unless_after else None
    return Rule(signature.id, pattern, excuse, _sweep(signature) if signature.sweeping_if else None)


def _sweep(signature: Signature) -> Sweep:
    narrowed_by = re.compile(signature.narrowed_by.translate(folding_table()), re.IGNORECASE)
    return Sweep(Pattern(f"(?is){loosen(signature.sweeping_if)}"), narrowed_by)


def _exact_rule(signature: Signature) -> Rule:
    try:
        return Rule(signature.id, check_pattern(signature.pattern))
    except ValueError as error:
        raise ValueError(f"signature {signature.id}: {error}") from None


def _loose_rule(signature: Signature) -> Rule:
    if count_letters(signature.pattern) >= _MIN_LETTERS_TO_LOOSEN:
        try:
            if (loose := Pattern(loosen(signature.pattern))).size <= MAX_PROGRAM_SIZE:
                return Rule(signature.id, loose)
        except ValueError:
            pass  # Too large once loosened.
    return _exact_rule(signature)
