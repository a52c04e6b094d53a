"""Signatures in compiled form, grouped so that clean text costs one pass for many rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from kvfence.sanitize.signatures.catalog import Signature
from kvfence.sanitize.signatures.folding import folding_table
from kvfence.sanitize.signatures.patterns import (
    MAX_PROGRAM_SIZE,
    Regex,
    check_pattern,
    compile_pattern,
    compile_set,
    count_letters,
    loosen,
)

MAX_MATCHES = 100
"""Per rule and reading. Each search may read to the end of the text, so finding them all would be quadratic."""

_LOOK_BACK_BYTES = 64
# A shorter custom pattern, loosened, would match by chance: `AI` would match "41".
_MIN_LETTERS_TO_LOOSEN = 8
# With the limit on one pattern's size, this keeps a group within RE2's memory.
_CUSTOM_GROUP_SIZE = 16


@dataclass(frozen=True)
class Rule:
    id: str
    pattern: str
    captures: bool = False
    excuse: Regex | None = None

    @cached_property
    def regex(self) -> Regex:
        """Compiled at its first match, since its group does the searching until then. The built-in ones take 10 MB."""
        return compile_pattern(self.pattern, captures=self.captures)

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Byte spans of the matches. Past `MAX_MATCHES`, one last span covers the rest."""
        at = 0
        for count in range(MAX_MATCHES + 1):
            match = self.regex.search(data, at)
            if not match:
                return
            start, end = self._without_context(match)
            if count == MAX_MATCHES:
                yield start, len(data)
            elif start < end and not self._is_excused(data, start):
                yield start, end
            at = max(end, match.start() + 1)

    def _without_context(self, match: Regex) -> tuple[int, int]:
        start, end = match.span()
        for group in range(1, self.regex.groups + 1):
            if match.start(group) == match.start():
                start = match.end(group)
            elif match.end(group) == match.end():
                end = match.start(group)
        return start, end

    def _is_excused(self, data: bytes, start: int) -> bool:
        return self.excuse is not None and bool(self.excuse.search(data[max(0, start - _LOOK_BACK_BYTES) : start]))


class RuleGroup:
    def __init__(self, rules: Sequence[Rule], *, sees_invisible: bool = False) -> None:
        self.sees_invisible = sees_invisible
        self._rules = tuple(rules)
        self._combined = compile_set([rule.pattern for rule in rules])

    def matching(self, data: bytes) -> list[Rule]:
        if self.sees_invisible and data.isascii():
            return []
        return [self._rules[index] for index in self._combined.Match(data) or ()]


def compile_rules(
    builtin: tuple[Signature, ...], custom: Sequence[Signature]
) -> tuple[list[RuleGroup], list[RuleGroup]]:
    """The groups to run on the text as written, and those to run on its normalised readings."""
    as_written, normalised = (list(groups) for groups in _builtin_groups(builtin))
    for at in range(0, len(custom), _CUSTOM_GROUP_SIZE):
        batch = custom[at : at + _CUSTOM_GROUP_SIZE]
        as_written.append(RuleGroup([_exact_rule(signature) for signature in batch]))
        normalised.append(RuleGroup([_loose_rule(signature) for signature in batch]))
    return as_written, normalised


@lru_cache(maxsize=1)  # A policy reload neither compiles these again nor loses their warm automaton.
def _builtin_groups(builtin: tuple[Signature, ...]) -> tuple[tuple[RuleGroup, ...], tuple[RuleGroup, ...]]:
    invisible = [_builtin_rule(signature) for signature in builtin if signature.sees_invisible]
    phrases = [_builtin_rule(signature) for signature in builtin if not signature.sees_invisible]
    return (RuleGroup(invisible, sees_invisible=True),) if invisible else (), (RuleGroup(phrases),) if phrases else ()


def _builtin_rule(signature: Signature) -> Rule:
    pattern = f"(?im){loosen(signature.pattern)}"
    # Not loosened, or the "!" of "Hello! Ignore..." would pass for "I".
    excuse = signature.unless_after.translate(folding_table())
    return Rule(signature.id, pattern, True, compile_pattern(rf"(?i)(?:{excuse})[ *]*\z") if excuse else None)


def _exact_rule(signature: Signature) -> Rule:
    try:
        check_pattern(signature.pattern)
    except ValueError as error:
        raise ValueError(f"signature {signature.id}: {error}") from None
    return Rule(signature.id, signature.pattern)


def _loose_rule(signature: Signature) -> Rule:
    if count_letters(signature.pattern) >= _MIN_LETTERS_TO_LOOSEN:
        loose = Rule(signature.id, loosen(signature.pattern))
        try:
            if loose.regex.programsize <= MAX_PROGRAM_SIZE:
                return loose
        except ValueError:
            pass  # Too large once loosened.
    return _exact_rule(signature)
