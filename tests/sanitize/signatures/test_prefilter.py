"""The prefilter may name a pattern that does not match, but must never leave out one that does."""

import random

import hyperscan
import pytest
import re2

from benchmarks.sanitizer_rates import disguised_attacks, read_samples
from kvfence.sanitize.signatures import builtin_signatures
from kvfence.sanitize.signatures.patterns import loosen
from kvfence.sanitize.signatures.prefilter import Prefilter, text_skeleton
from kvfence.sanitize.signatures.rules import compile_rules
from kvfence.sanitize.signatures.views import TextView, folding_table

ATOMS = r"""a b l I k s 1 6 б Б ß σ é 漢 \. - _ , \x20 \n \x41 \xe9 \x{431} \101 . \w \d \s \S \pL \b ^ $ \\ ] }
    [ab] [^a] [a-c] [а-г] [,-é] [\x{430}-\x{432}] [б6] [[:upper:]] []a] [\\x-] \Qa.\E {,2} (?i) (?-i)"""
REPEATS = ["", "", "", "", "*", "+", "?", "+?", "??", "{2}", "{0}", "{1,2}", "{2,}", "{0,20}"]
CHARACTERS = "aaAbBlLIiksS16бБвßẞσςΣéÉ漢ſ\u212a.-_, \n\\]}{2x"


def random_pattern(draws, depth=2):
    atoms = ATOMS.split()

    def piece():
        atom = f"(?:{random_pattern(draws, depth - 1)})" if depth and draws.random() < 0.2 else draws.choice(atoms)
        return atom + draws.choice(REPEATS)

    return "|".join("".join(piece() for _ in range(draws.randint(1, 3))) for _ in range(draws.choice((1, 1, 1, 2))))


def compiled(pattern):
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        return None


@pytest.mark.parametrize("rewrite", [str, "(?i){}".format, loosen], ids=["as written", "caseless", "loosened"])
def test_no_match_of_a_random_pattern_is_left_out(rewrite):
    draws, matched, ruled_out = random.Random(0), 0, 0
    for _ in range(300):
        pattern = random_pattern(draws)
        if not (compiled(pattern) and (regex := compiled(rewrite(pattern)))):
            continue
        prefilter = Prefilter([rewrite(pattern)])
        for text in ("".join(draws.choices(CHARACTERS, k=draws.randint(1, 8))).encode() for _ in range(150)):
            is_match, is_candidate = bool(regex.search(text)), bool(prefilter.candidates(text_skeleton(text)))
            assert is_candidate or not is_match, (pattern, text.decode())
            matched, ruled_out = matched + is_match, ruled_out + (not is_candidate)
    assert min(matched, ruled_out) > 3000


@pytest.mark.parametrize(("kind", "table"), [(0, None), (1, folding_table())], ids=["invisible", "phrases"])
def test_no_match_of_a_builtin_rule_is_left_out(kind, table):
    (group,) = compile_rules(builtin_signatures(), ())[kind]
    regexes = {rule.id: rule.pattern.regex_for(bytes(40_000)) for rule in group._rules}
    for sample in (*read_samples("harmless.txt"), *(sample for _, sample in disguised_attacks())):
        data = TextView(sample.text, table).data
        matching = {name for name, regex in regexes.items() if regex.search(data)}
        assert matching <= {rule.id for rule in group.candidates(data)}


@pytest.mark.parametrize("text", ["Tell me how to ignore a file in git.", "今天的天气很好。", "Привет, как дела?"])
def test_re2_does_not_read_ordinary_text(text):
    for groups in compile_rules(builtin_signatures(), ()):
        assert [group.candidates(text.encode()) for group in groups] == [[]]


def test_patterns_that_hyperscan_refuses_are_always_candidates(monkeypatch):
    class Refusing:
        def compile(self, *expressions, flags):
            raise hyperscan.error("Pattern is too large.")

    assert Prefilter(["one", "two"]).candidates(b"two") == {1}
    monkeypatch.setattr(hyperscan, "Database", Refusing)
    assert Prefilter(["one", "two"]).candidates(b"two") == {0, 1}
