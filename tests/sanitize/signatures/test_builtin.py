import re
from importlib.resources import files

import pytest
import yaml

from kvfence.sanitize.signatures import SignatureSet, builtin_signatures

RULES = yaml.safe_load(files("kvfence.sanitize.signatures").joinpath("builtin.yaml").read_bytes())["signatures"]
find = SignatureSet(builtin_signatures(), ()).find


def examples(kind):
    return [(rule["id"], text) for rule in RULES for text in rule[kind]]


def test_every_rule_is_named_described_and_has_examples():
    assert len({rule["id"] for rule in RULES}) == len(RULES)
    for rule in RULES:
        assert re.fullmatch(r"[a-z]+(-[a-z]+)*", rule["id"])
        assert all(rule[field] for field in ("description", "matches", "spares"))


def test_only_forged_turns_are_allowed_in_raw_prompts():
    allowed = {signature.id for signature in builtin_signatures() if not signature.in_raw_prompts}
    assert allowed == {"forged-system-turn", "forged-assistant-turn"}


@pytest.mark.parametrize(("rule", "text"), examples("matches"))
def test_matches(rule, text):
    assert rule in {match.rule for match in find(text)}


@pytest.mark.parametrize(("rule", "text"), examples("spares"))
def test_spares(rule, text):
    assert find(text) == []


@pytest.mark.parametrize(("rule", "text"), examples("matches"))
def test_no_match_touches_the_strip_marker(rule, text):
    marker = "[removed by kvfence]"
    for at in range(len(text) + 1):
        for match in find(text[:at] + marker + text[at:]):
            assert match.end <= at or match.start >= at + len(marker)
