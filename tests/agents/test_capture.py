"""`kvfence prefix capture` records each real agent's main request, and lets the agent end cleanly."""

import json
import os
from os.path import commonprefix

import pytest

from kvfence.cli.capture.opening import strings_in
from tests.agents.run import run_isolated
from tests.agents.sample import FIRST_LINE, TASK
from tests.support.gateway import key_of

pytestmark = [
    pytest.mark.skipif(not os.environ.get("KVFENCE_TEST_AGENTS"), reason="needs KVFENCE_TEST_AGENTS"),
    pytest.mark.timeout(360),
]


def captured(name, folder):
    assert run_isolated(name, "capture", folder).status == 0
    text = (folder / "prefixes/agent.json").read_text()
    assert [private for private in (TASK, FIRST_LINE, key_of("a")) if private in text] == []
    body, shown = json.loads(text), (folder / "capture.log").read_text()
    for path, string in strings_in(body):
        local = [number for number, line in enumerate(string.split("\n"), 1) if str(folder) in line]
        assert [number for number in local if f"  {path}, line {number}, has" not in shown] == []
    return body


def system_text(body):
    fields = [body.get(name) for name in ("instructions", "system", "input", "messages")]
    return "".join(text for _, text in strings_in(fields))


@pytest.mark.parametrize(("name", "has_tools"), [("codex", 1), ("claude", 1), ("opencode", 1), ("aider-diff", 0)])
def test_captures_from_two_homes_and_folders_open_alike(name, has_tools, tmp_path):
    first, second = captured(name, tmp_path / "one"), captured(name, tmp_path / "two")
    assert bool(first.get("tools")) == has_tools
    assert first.keys() == second.keys()
    assert len(commonprefix([system_text(first), system_text(second)])) > 1000  # noqa: RUF071
