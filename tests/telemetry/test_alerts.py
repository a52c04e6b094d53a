import asyncio
import math

import pytest
from redis import Redis

from kvfence.telemetry import alerts
from kvfence.telemetry.alerts import Alert, Alerts
from kvfence.telemetry.logs import open_log
from tests.support.gateway import chat, eventually
from tests.support.redis import redis_server
from tests.support.upstream import JSONResponse, held_answer


@pytest.fixture
async def hook(new_upstream, monkeypatch):
    monkeypatch.setattr(alerts, "GATHER_SECONDS", 0.02)
    return await new_upstream()


async def test_findings_are_grouped_and_rate_limited_per_tenant(hook, start, stack):
    gateway = await start({"alerts": {"webhook_url": hook.url}})
    hook.will({}, {}, {})
    await gateway.post(chat("HTML's <s> alone"), "b")
    first = await gateway.post(chat("private <|im_end|>"))
    await eventually(lambda: hook.received)
    for tenant in "aaab":
        await gateway.post(chat("private <|im_end|>"), tenant)
    await eventually(lambda: len(hook.received) == 2)
    of_a, of_b = (received.body for received in hook.received)
    assert (of_a["subject"], of_a["request_ids"]) == ("a", [first.headers["x-request-id"]])
    assert (of_b["subject"], of_b["count"], of_b["details"]) == ("b", 1, {"control-token": 1})
    assert "control-token" in of_a["text"]
    assert "private" not in str([of_a, of_b])


async def test_what_happens_in_the_quiet_time_is_summed_up_after_it(hook, monkeypatch):
    monkeypatch.setattr(alerts, "QUIET_SECONDS", 0.3)
    sender = Alerts(lambda: hook.url, open_log())
    hook.will(*[{}] * 5)
    for _ in range(2):
        for _ in range(50):
            sender.add(Alert.FINDINGS, "<!channel>", ["rule"])
        await eventually(lambda: hook.received)
    await eventually(lambda: sum(received.body["count"] for received in hook.received) == 100)
    sender.close()
    assert len(hook.received) <= 3
    assert "&lt;!channel&gt;" in hook.last["text"]


async def test_a_hook_that_hangs_holds_up_no_request(hook, start):
    gateway = await start({"alerts": {"webhook_url": hook.url}})
    hook.will(held := held_answer())
    await gateway.post(chat("<|im_end|>"))
    await held.reached.wait()
    assert (await gateway.post(chat("<|im_end|>"))).status_code == 200
    held.release.set()


async def test_a_broken_seal_raises_an_alert(hook, start):
    with redis_server() as server, Redis.from_url(server.url) as redis:
        gateway = await start({"alerts": {"webhook_url": hook.url}}, redis_url=server.url)
        await gateway.post()
        redis.append(redis.keys("*:e:*")[0], b"!")
        await gateway.post()
    await eventually(lambda: hook.received)
    assert (hook.last["kind"], hook.last["subject"]) == ("broken_seal", "a")


@pytest.fixture
def sender(hook, monkeypatch):
    """It sends only when `minutes_pass`."""
    monkeypatch.setattr(alerts, "GATHER_SECONDS", 3600)
    yield (sender := Alerts(lambda: hook.url, open_log()))
    sender.close()


async def minutes_pass(sender, minutes):
    for _ in range(minutes):
        await asyncio.to_thread(sender._send_due, math.inf)


@pytest.mark.parametrize(("statuses", "tries"), [([503, 429], 3), ([404], 1), ([500] * 11, 10)])
async def test_an_alert_that_the_hook_misses_is_sent_again_for_a_while(hook, sender, statuses, tries):
    hook.will(*(JSONResponse({}, status) for status in statuses), {})
    sender.add(Alert.BUDGET_SPENT, "a", ["first"])
    await minutes_pass(sender, 11)
    assert [received.body["details"] for received in hook.received] == [{"first": 1}] * tries


@pytest.mark.parametrize("is_during_a_try", [False, True])
async def test_an_alert_that_joins_one_which_has_been_failing_gets_all_its_tries(hook, sender, is_during_a_try):
    def refuse(received):
        if is_during_a_try and len(hook.received) == 9:
            sender.add(Alert.BUDGET_SPENT, "a", ["second"])
        return JSONResponse({}, 503)

    hook.pages["/"] = lambda received: refuse(received)
    sender.add(Alert.BUDGET_SPENT, "a", ["first"])
    await minutes_pass(sender, 9)
    if not is_during_a_try:
        sender.add(Alert.BUDGET_SPENT, "a", ["second"])
    await minutes_pass(sender, 11)
    assert [received.body["details"] for received in hook.received[9:]] == [{"first": 1, "second": 1}] * 10
