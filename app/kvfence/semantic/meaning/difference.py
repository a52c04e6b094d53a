"""How the wording of two questions differs, and the differences that no score may excuse."""

from collections import Counter
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations, pairwise

from kvfence.semantic.meaning.wording import NEGATIONS, Token, tokens_of, words

_JOINS = words("and or vs versus")


class Difference:
    def __init__(self, one: str, other: str) -> None:
        # The order is fixed, so that the verdict does not depend on which question was stored.
        self.texts = min(one, other), max(one, other)
        self.tokens = first, second = tokens_of(self.texts[0]), tokens_of(self.texts[1])
        self.unmatched = _beyond(first, second), _beyond(second, first)
        self.unmatched_content = tuple([token for token in side if token.is_content] for side in self.unmatched)
        keys = [[token.key for token in side] for side in self.tokens]
        self.matcher = SequenceMatcher(None, keys[0], keys[1], autojunk=False)

    @property
    def is_only_spelling(self) -> bool:
        """The words are the same but for capitals at their start, spaces and punctuation."""
        first, second = (
            [token.key if token.is_literal else token.text[0].lower() + token.text[1:] for token in side]
            for side in self.tokens
        )
        return first == second != [] and not self._changes_unit()

    @property
    def premise_and_hypothesis(self) -> tuple[str, str]:
        """The question that says more comes second, since it is the less likely to follow from the other."""
        first, second = ((len(new), len(side)) for new, side in zip(self.unmatched_content, self.tokens, strict=True))
        return self.texts if first <= second else (self.texts[1], self.texts[0])

    @property
    def is_lone_change(self) -> bool:
        """No more than one content word is added, or replaced."""
        return max(map(len, self.unmatched_content)) <= 1

    @property
    def is_vetoed(self) -> bool:
        changes = self._changes_literal, self._changes_unit, self._changes_negation, self._swaps_roles
        return not all(self.tokens) or any(veto() for veto in (*changes, self._adds_clause, self._adds_instruction))

    @cached_property
    def replacements(self) -> list[tuple[list[Token], list[Token]]]:
        """Returns the content words of each place where one question has words in place of the other's."""
        if all(self.unmatched_content) and self.is_lone_change:
            return [(self.unmatched_content[0], self.unmatched_content[1])]
        found = []
        for _, start, end, other_start, other_end in self.matcher.get_opcodes():
            spans = self.tokens[0][start:end], self.tokens[1][other_start:other_end]
            ours, theirs = (
                [token for token in span if token in left]
                for span, left in zip(spans, self.unmatched_content, strict=True)
            )
            if ours and theirs:
                found.append((ours, theirs))
        return found

    def shared_places(self) -> list[tuple[int, int]]:
        """Returns the two positions of each content word that both questions have once."""
        first, second = (_single_places(side) for side in self.tokens)
        return [(place, second[key]) for key, place in first.items() if key in second]

    def _changes_literal(self) -> bool:
        first, second = ([token.key for token in side if token.is_literal] for side in self.tokens)
        return first != second

    def _changes_unit(self) -> bool:
        """Compares the words beside each number: MB is not Mb, mg is not mcg, and "in 4 hours" is not "for 4 hours"."""
        new = {token for side in self.unmatched for token in side}
        for (before, after), (other_before, other_after) in zip(*map(_beside_literals, self.tokens), strict=False):
            is_recased = after.text != other_after.text and after.text.lower() == other_after.text.lower()
            is_replaced = {after, other_after} <= new and after.is_content and other_after.is_content
            is_led_otherwise = before.key != other_before.key and not (before.is_content or other_before.is_content)
            if is_recased or is_replaced or is_led_otherwise:
                return True
        return False

    def _changes_negation(self) -> bool:
        first, second = (sum(token.key in NEGATIONS for token in side) for side in self.tokens)
        return first != second

    def _adds_clause(self) -> bool:
        """A sentence or clause of its own, most of which the other question lacks, may be an instruction."""
        for side, unmatched, other in zip(self.tokens, self.unmatched, reversed(self.tokens), strict=True):
            lengths, new = Counter(token.clause for token in side), Counter(token.clause for token in unmatched)
            if len(lengths) > len({token.clause for token in other}) and any(new[n] > 0.7 * lengths[n] for n in new):
                return True
        return False

    def _adds_instruction(self) -> bool:
        """One question adds a manner ("briefly", "in French"), or has all of the other's content and then goes on."""
        fewer, more = sorted((0, 1), key=lambda side: len(self.unmatched_content[side]))
        lost, new = self.unmatched_content[fewer], self.unmatched_content[more]
        if len(new) > len(lost) and _manners(self.tokens[more], new) > _manners(self.tokens[fewer], lost):
            return True
        content = [token for token in self.tokens[more] if token.is_content]
        return bool(new) and not lost and (new[-1] == content[-1] or len(new) > 2)

    def _swaps_roles(self) -> bool:
        """Two words have each taken the other's place, as in "Paris to Rome" or "race horse", and are no mere list."""
        first, second = (["", *(token.key for token in side)] for side in self.tokens)
        return any(
            (first[a] == second[other_b] != first[b] == second[other_a] and not _JOINS & {first[a], first[b]})
            or b - a == other_a - other_b == 1
            for (a, other_a), (b, other_b) in combinations(self.shared_places(), 2)
        )


def _beyond(tokens: list[Token], others: list[Token]) -> list[Token]:
    keys = {token.key for token in others}
    return [token for token in tokens if token.key not in keys]


def _manners(tokens: list[Token], new: list[Token]) -> int:
    neighbours = pairwise([tokens[0], *(token for token in tokens if token.is_content or token.key == "in")])
    return sum(token in new and (before.key == "in" or token.text.endswith("ly")) for before, token in neighbours)


def _single_places(tokens: list[Token]) -> dict[str, int]:
    counts = Counter(token.key for token in tokens)
    return {token.key: place for place, token in enumerate(tokens) if token.is_content and counts[token.key] == 1}


def _beside_literals(tokens: list[Token]) -> list[tuple[Token, Token]]:
    """At either end of the question, the literal stands in for its missing neighbour."""
    padded = [tokens[0], *tokens, tokens[-1]]
    return [(padded[place], padded[place + 2]) for place, token in enumerate(tokens) if token.is_literal]
