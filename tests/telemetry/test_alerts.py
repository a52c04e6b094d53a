import asyncio
from collections import Counter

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


@pytest.mark.parametrize(("statuses", "is_delivered"), [([503, 429], True), ([404], False), ([500] * 10, False)])
async def test_an_alert_that_the_hook_misses_is_sent_again_for_a_while(hook, monkeypatch, statuses, is_delivered):
    monkeypatch.setattr(alerts, "QUIET_SECONDS", 0)
    sender = Alerts(lambda: hook.url, open_log())
    hook.will(*(JSONResponse({}, status) for status in statuses), {}, {})
    sender.add(Alert.BUDGET_SPENT, "a", ["first"])
    await eventually(lambda: len(hook.received) >= len(statuses))
    sender.add(Alert.BUDGET_SPENT, "a", ["second"])
    await eventually(lambda: "second" in hook.last["details"])
    await asyncio.to_thread(sender.close)
    delivered = sum((Counter(one.body["details"]) for one in hook.received[len(statuses) :]), Counter())
    assert delivered == Counter(first=is_delivered, second=1)


async def test_an_alert_that_joins_one_which_has_been_failing_gets_all_its_tries(hook, monkeypatch):
    def raising_another(received):
        sender.add(Alert.BUDGET_SPENT, "a", ["second"])
        return refusal

    monkeypatch.setattr(alerts, "QUIET_SECONDS", 0)
    sender, refusal = Alerts(lambda: hook.url, open_log()), JSONResponse({}, 503)
    refusals = [refusal] * (alerts.TRIES - 1)
    hook.will(*refusals[1:], lambda received: raising_another(received), *refusals, {})
    sender.add(Alert.BUDGET_SPENT, "a", ["first"])
    await eventually(lambda: len(hook.received) == 2 * alerts.TRIES - 1)
    await asyncio.to_thread(sender.close)
    assert hook.last["details"] == {"first": 1, "second": 1}
