import json

import pytest

from benchmarks.soak.engine import right_answer
from benchmarks.soak.run import WARM_UP_ROUNDS, growth, soak
from benchmarks.soak.traffic import Request, WrongReplyError, judge
from tests.support.gateway import CHAT, HIT, chat
from tests.support.upstream import completion

BODY = chat(max_tokens=16)


@pytest.mark.parametrize(("topology", "faults"), [("standalone", 4), ("sentinel", 2), ("cluster", 2)])
async def test_the_short_soak(topology, faults):
    report = await soak(topology, 400 * faults, seed=1)
    assert not report.problems, str(report)
    assert (report.outcomes.total(), len(report.faults)) == (400 * faults, faults)
    assert {"hit", "miss", "hung up", "upstream error"} <= set(report.outcomes)
    assert {"oversized upload 413", "unfinished upload", "unread reply 200", "over its limit"} <= set(report.hostile)


def judged(status=200, tenant="a", body=BODY):
    text = json.dumps(completion(right_answer(tenant, CHAT, body)))
    return judge(Request("a", CHAT, BODY), status, {"cache-status": HIT}, text, failed=set())


@pytest.mark.parametrize(
    "change", [{"tenant": "b"}, {"body": chat(max_tokens=32)}, {"status": 500}, {"status": 502}, {"status": 429}]
)
def test_the_soak_notices_a_wrong_reply(change):
    assert judged() == "hit"
    with pytest.raises(WrongReplyError):
        judged(**change)


def test_the_soak_notices_growth():
    assert len(growth([[100, 100]] * WARM_UP_ROUNDS + [[101, 110]])) == 1
