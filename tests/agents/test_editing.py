"""Real coding agents leave the same bytes through a default gateway as they do without one."""

import json
import os

import pytest

from tests.agents.roster import AGENTS
from tests.agents.run import run_isolated
from tests.agents.sample import EXPECTED

TURN_END = "<|im_end|>"

pytestmark = [
    pytest.mark.skipif(not os.environ.get("KVFENCE_TEST_AGENTS"), reason="needs KVFENCE_TEST_AGENTS"),
    pytest.mark.timeout(360),
]


def refusals(run, route):
    """Agents also try routes that no engine has, and carry on after the 404."""
    records = [record for record in run.audited if (record["route"] or "").startswith(route)]
    assert records, "The agent never reached the gateway."
    # An agent may hang up as soon as it has read the last event, which is recorded as 499.
    return [(record["status"], record["error"]) for record in records if record["status"] not in (200, 499)]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_writes_the_same_bytes_through_the_gateway(name, tmp_path):
    direct = run_isolated(name, "direct", tmp_path / "direct")
    assert direct.status == 0
    assert direct.files == EXPECTED
    assert TURN_END in json.dumps(direct.received)

    fenced = run_isolated(name, "gateway", tmp_path / "gateway")
    assert refusals(fenced, AGENTS[name].route) == []
    assert fenced.files == direct.files
    assert fenced.status == 0
    conversation = [request for request in fenced.received if request["scripted"]]
    assert [request["url"] for request in conversation if TURN_END in json.dumps(request)] == []
