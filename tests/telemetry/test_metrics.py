import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvfence.cli.demo.engine import MODEL
from tests.support.gateway import CHAT, chat, eventually
from tests.support.redis import redis_server
from tests.support.upstream import completion


async def scrape(gateway):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway.app.admin), base_url="http://admin") as admin:
        families = text_string_to_metric_families((await admin.get("/metrics")).text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


async def test_requests_are_counted_by_what_happened_to_them(start, upstream):
    gateway = await start(cache={"max_entries": 1})
    upstream.will(completion())
    for body in (chat(), chat(), chat("another", stream=True), chat("<|im_end|>"), b"{"):
        await gateway.post(body)
    expected = {
        ("kvfence_requests_total", CHAT, "200", "a"): 4,
        ("kvfence_requests_total", CHAT, "400", "a"): 1,
        ("kvfence_cache_outcomes_total", "bypass", "findings", "a"): 1,
        ("kvfence_tokens_total", "saved", "a"): 13,
        ("kvfence_evictions_total", "a"): 1,
        ("kvfence_findings_total", "control-token", "a"): 1,
        ("kvfence_queue_wait_seconds_count", "main"): 3,
        ("kvfence_first_token_seconds_count", "main"): 1,
        ("kvfence_overhead_seconds_count", "hit"): 1,
    }
    assert (await scrape(gateway)).items() >= expected.items()


async def test_a_client_cannot_mint_a_label(gateway):
    await gateway.post(chat(model="minted", user="minted", minted=1))
    await gateway.post(tenant="minted")
    for path in ("/minted", "/v1/models/minted"):
        await gateway.request("GET", path)
    assert "minted" not in str(await scrape(gateway))


@pytest.mark.parametrize(("honours_salt", "state"), [(True, "isolated"), (False, "leaking")])
async def test_the_canarys_state_shows(start, upstream, honours_salt, state):
    upstream.engine.honours_salt = honours_salt
    gateway = await start(main={"canary": True})
    await gateway.post(chat(model=MODEL))
    assert (await scrape(gateway))["kvfence_replicas", state, "main"] == 1


async def test_an_outage_of_redis_and_its_end_show(start):
    with redis_server() as server:
        gateway = await start(redis_url=server.url)
    await gateway.post()
    figures = await scrape(gateway)
    assert (figures["kvfence_store_up",], figures["kvfence_store_errors_total",] > 0) == (0, True)

    async def is_up():
        await gateway.post()
        return (await scrape(gateway))["kvfence_store_up",]

    with redis_server(port=server.port):
        await eventually(is_up)
