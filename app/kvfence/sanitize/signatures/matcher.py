"""Runs signatures over every view of a text: as written, normalised and decoded."""

import hashlib
import json
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import accumulate, pairwise

from kvfence.sanitize.screening import SEPARATOR
from kvfence.sanitize.signatures.catalog import Signature
from kvfence.sanitize.signatures.encoded import WINDOW, EncodedRun, RunFinder
from kvfence.sanitize.signatures.rules import Rule, RuleGroup, compile_rules
from kvfence.sanitize.signatures.views import TextView, folding_table, tag_folding_table, unescape

NORMALISATION_VERSION = 1
"""Raise this with any change to what this package matches, other than a pattern: it is part of every cache key."""

_MAX_DECODINGS = 2
_TAG_PREFIX = b"\xf3\xa0"
_TAG_LEAD = _TAG_PREFIX[:1]
"""One byte is found many times sooner than two."""
_MAX_SCREENED_CHARS = WINDOW // 4
"""A text of this length lies in one window of the search for encoded runs, whatever its characters."""


@dataclass(frozen=True, slots=True)
class Match:
    """A rule, and the code points of the original text that it matched."""

    rule: str
    start: int
    end: int
    is_sweeping: bool = field(default=False, compare=False)
    """It is an order to drop or reveal the model's instructions as a whole."""


class SignatureSet:
    """Compiled signatures. Immutable, and safe to share between threads and tenants: no search leaves a trace."""

    def __init__(self, builtin: Sequence[Signature], custom: Sequence[Signature]) -> None:
        self._as_written, self._normalised = compile_rules(tuple(builtin), custom)
        self._runs = RunFinder()
        tag_folding_table()  # Built now, or a slow first use would reveal that no tenant had sent such text.
        rules = [[astuple(signature) for signature in group] for group in (builtin, custom)]
        described = json.dumps([NORMALISATION_VERSION, unicodedata.unidata_version, rules])
        self.fingerprint: bytes = hashlib.sha256(described.encode()).digest()

    def find(self, text: str, skip: frozenset[str] = frozenset()) -> list[Match]:
        """Every match of a rule not in `skip`, by start. Matches of different rules may overlap."""
        matches = list(self._find(text, skip, _MAX_DECODINGS))
        return _merge(matches) if matches else matches

    def may_match(self, batch: str, decodings: int = _MAX_DECODINGS) -> bool:
        """False only if `find` would find nothing in any of the texts that were joined with `SEPARATOR`."""
        if len(batch) > _MAX_SCREENED_CHARS:
            return True
        candidates, folded = self._candidates(batch)
        if candidates or not decodings:
            return bool(candidates)
        if not (runs := self._runs.find(folded.data)):
            return False
        # Hex runs come after all the Base64 ones, which may part a text's runs. `find` would read those together.
        is_reordered = any(one.start > following.start for one, following in pairwise(runs))
        return is_reordered or self.may_match(SEPARATOR.join([run.text for run in runs]), decodings - 1)

    def _find(self, text: str, skip: frozenset[str], decodings: int) -> Iterator[Match]:
        candidates, folded = self._candidates(text)
        for rule, view in candidates:
            if rule.id not in skip:
                for start, end, is_sweeping in rule.spans(view.data):
                    first = view.origin(start)
                    yield Match(rule.id, first, max(view.origin(end), first + 1), is_sweeping)
        if decodings and (runs := self._runs.find(folded.data)):
            yield from self._find_encoded(runs, folded, skip, decodings - 1)

    def _candidates(self, text: str) -> tuple[list[tuple[Rule, TextView]], TextView]:
        """Returns each rule that may match, with the view to run it on; and the folded view."""
        written, plain = TextView(text), unescape(text)
        folded = written if plain.isascii() and plain is text else TextView(plain, folding_table())
        searches: list[tuple[list[RuleGroup], TextView]] = [(self._as_written, written), (self._normalised, folded)]
        if not plain.isascii():
            unescaped = written if plain is text else TextView(plain)
            if unescaped is not written:
                searches.append(([group for group in self._as_written if group.sees_invisible], unescaped))
            if _TAG_LEAD in unescaped.data and _TAG_PREFIX in unescaped.data:
                searches.append((self._normalised, TextView(plain, tag_folding_table())))
        found = [(rule, view) for groups, view in searches for group in groups for rule in group.candidates(view.data)]
        return found, folded

    def _find_encoded(
        self, runs: list[EncodedRun], view: TextView, skip: frozenset[str], decodings: int
    ) -> Iterator[Match]:
        """Search all decoded runs as one text; a match stands for the whole of the run that it is in."""
        starts = [0, *accumulate(len(run.text) + len(SEPARATOR) for run in runs[:-1])]
        for match in self._find(SEPARATOR.join(run.text for run in runs), skip, decodings):
            touched = runs[bisect_right(starts, match.start) - 1 : bisect_right(starts, match.end - 1)]
            start, end = min(run.start for run in touched), max(run.end for run in touched)
            yield Match(match.rule, view.origin(start), view.origin(end), match.is_sweeping)


def _merge(matches: list[Match]) -> list[Match]:
    """Joins one rule's overlapping matches, since several views may show the same phrase."""
    merged: list[Match] = []
    for match in sorted(matches, key=lambda match: (match.rule, match.start)):
        if merged and merged[-1].rule == match.rule and match.start < merged[-1].end:
            last = merged[-1]
            merged[-1] = Match(match.rule, last.start, max(last.end, match.end), last.is_sweeping or match.is_sweeping)
        else:
            merged.append(match)
    return sorted(merged, key=lambda match: (match.start, match.end))
