"""The gateway's side of the plugin: labels, figures, erases, and what it leaves to the plugin to fence."""

import asyncio
import base64
import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import cycle

import pytest

from kvfence.cache.receipt import unconfirmed_in
from kvfence.cli.check.run import results
from kvfence.server.listener import listening
from kvfence.upstream import block_freeing, discovery, heartbeat
from kvfence.upstream.canary import monitor
from kvfence_vllm.guard import Obstacle
from kvfence_vllm.label import label_of
from tests.plugin.installed import Plugin, metrics_have, replica_of
from tests.support.admin import kvfence
from tests.support.gateway import ADMIN_KEY, ANY_PORT, CHAT, base_policy, eventually, merged, sampled, write_policy
from tests.support.redis import free_port
from tests.support.upstream import JSONResponse, PausedReply


async def test_the_salt_names_the_tenant_its_weight_its_partition_and_its_expiry(start, upstream):
    policy = {"limit_policy": {"b": {"weight": 2.5}}, "cache_policy": {"b": {"engine_tokens": 5000}}}
    gateway = await start(policy, cache={"ttl_seconds": 1000, "scope": "user"})
    for tenant, user in (("a", "x"), ("a", "y"), ("b", "x")):
        await gateway.post(sampled(user=user), tenant)
    x, y, other = map(label_of, upstream.salts)
    assert (x.partition == y.partition != other.partition, len(set(upstream.salts))) == (True, 3)
    assert (x[1:3], other[1:3]) == ((1000, 0), (2500, 5000))
    for seconds_left, is_same in ((5, True), (0, False)):
        gateway.clock.skipped += x.expires - seconds_left - gateway.clock()
        await gateway.post(sampled(user="x"))
        assert (upstream.salts[-1] == upstream.salts[0]) == is_same


async def test_without_a_prefix_cache_the_blocks_have_expired_already(start, upstream):
    await (await start(cache={"prefix_cache": False})).post()
    assert label_of(upstream.salts[0]).expires == 0


async def test_resident_tokens_show_and_an_erase_frees_them_on_every_rank(start, upstream, new_upstream):
    plugin, bare, private = Plugin(upstream, ranks=2), await new_upstream(), await new_upstream()
    others = {"bare": {"url": bare.url, "models": ["x"]}, "private": {"url": private.url, "dedicated_to": "b"}}
    gateway = await start(
        {"upstreams": {name: {**one, "canary": False} for name, one in others.items()}}, admin_key=ADMIN_KEY
    )
    await gateway.post()
    for rank in plugin.ranks:
        rank.hold(upstream.salts[0], 128)
    series = f'kvfence_engine_resident_tokens{{replica="{upstream.url}",tenant="a",upstream="main"}}'
    await metrics_have(gateway, f"{series} 256.0")
    await metrics_have(gateway, f'kvfence_plugin_active{{replica="{upstream.url}",upstream="main"}} 1.0')
    await metrics_have(gateway, f'kvfence_plugin_active{{replica="{bare.url}",upstream="bare"}} 0.0')
    shown = (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]["replicas"][0]["plugin"]
    state = {"installed": True, "active": True, "reason": None, "connectors": [], "problems": []}
    assert shown == {**state, "pool_tokens": 768, "resident_tokens": {"a": 256}}

    receipt = (await gateway.admin("DELETE", "/tenants/a/cache")).json()
    assert (receipt["engine_replicas"], receipt["engine_replicas_confirmed"]) == (2, 1)
    assert [(one["url"], one["confirmed"]) for one in receipt["engines"]] == [(upstream.url, True), (bare.url, False)]
    assert (receipt["engines"][0]["freed_tokens"], receipt["engines"][0]["zeroed"]) == (256, True)
    assert receipt["engines"][0]["pods"] is None
    await metrics_have(gateway, series, has=False)


async def test_an_erase_waits_until_the_engine_has_been_recognised(start, upstream):
    plugin, erasing = Plugin(upstream), asyncio.Event()

    async def late_listing(scope, receive, send):
        await erasing.wait()
        await asyncio.sleep(0.1)
        await plugin(scope, receive, send)

    upstream.pages["/v1/models"] = late_listing
    gateway = await start(admin_key=ADMIN_KEY)
    plugin.rank.resident[gateway.app.policy.current.directory.find("a").partition] = 32
    erasing.set()
    receipt = (await gateway.admin("DELETE", "/tenants/a/cache")).json()
    assert [one.get("freed_tokens") for one in receipt["engines"]] == [32]


async def test_an_erase_says_that_an_engine_is_down_even_if_it_has_never_been_up(start):
    gateway = await start(main={"url": f"http://127.0.0.99:{free_port()}"}, admin_key=ADMIN_KEY)
    (failure,) = unconfirmed_in((await gateway.admin("DELETE", "/tenants/a/cache")).json())
    assert "cannot be reached" in failure
    assert (await gateway.post({"prompt": "Hi"}, path="/tokenize")).json()["error"]["code"] == "starting"


@pytest.mark.parametrize("first", [JSONResponse({}, 404), {"data": []}])
@pytest.mark.parametrize("asks_for_adapter", [False, True])
async def test_an_engine_that_lists_nothing_at_first(start, upstream, monkeypatch, first, asks_for_adapter):
    monkeypatch.setattr(discovery, "RELIST_SECONDS", 0)
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 60 if asks_for_adapter else 0.05)
    Plugin(upstream)
    upstream.pages["/v1/models"] = first
    gateway = await start(admin_key=ADMIN_KEY)
    assert (await gateway.post()).status_code == 200
    upstream.pages["/v1/models"] = {"data": [{"id": "tuned", "owned_by": "vllm", "parent": "m"}]}
    if asks_for_adapter:
        assert (await gateway.post(sampled(model="tuned"))).status_code == 403
    assert (await replica_of(gateway))["plugin"]["active"]


async def test_a_tenants_own_receipt_counts_the_replicas_and_names_none(gateway, upstream):
    Plugin(upstream)
    reply = await gateway.request("DELETE", "/v1/cache")
    assert (reply.json()["engine_replicas_confirmed"], "127.0.0.1" in reply.text) == (1, False)


async def test_the_commands_show_the_plugin_and_fail_if_it_does_not_confirm(start, upstream, stack):
    plugin, gateway = Plugin(upstream), await start(admin_key=ADMIN_KEY)
    url = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT))

    await gateway.post()
    plugin.rank.hold(upstream.salts[0], 128)
    await metrics_have(gateway, 'tenant="a",upstream="main"} 128.0')
    assert "active, with 768 tokens a 128" in " ".join((await kvfence("status", "--url", url)).stdout.split())
    assert (await kvfence("erase", "a", "--url", url)).returncode == 0
    upstream.engine = JSONResponse({}, 503)
    failed = await kvfence("erase", "a", "--url", url)
    assert (f"{upstream.url} did not confirm" in failed.stderr, failed.returncode) == (True, 1)


async def test_one_pods_word_does_not_confirm_an_erase_for_a_balanced_url(start, upstream, new_upstream):
    pods = [Plugin(await new_upstream()) for _ in range(2)]
    turns = defaultdict(lambda: cycle(pods))
    # The first route's calls all reach one pod, as they may by chance.
    upstream.engine = balancer(lambda scope: pods[0] if scope["path"] == CHAT else next(turns[scope["path"]]))
    gateway = await start(main={"canary": True}, admin_key=ADMIN_KEY)
    (engine,) = (await gateway.admin("DELETE", "/tenants/a/cache")).json()["engines"]
    assert (engine["confirmed"], "about 2 pods" in engine["reason"]) == (False, True)
    assert await image_as_sent(gateway, upstream) != IMAGE


async def test_an_erase_is_recorded_before_it_waits_for_a_count_and_waits_for_no_other_check(
    start, upstream, monkeypatch, tmp_path
):
    monkeypatch.setattr(block_freeing, "FIRST_VERDICT_SECONDS", 10**6)
    # Checks take turns, and another route's could come after the grammar's, which never ends here.
    monkeypatch.setattr(monitor, "APIS", {CHAT: monitor.APIS[CHAT]})
    plugin, may_count = Plugin(upstream, unfenced={"grammars": "Restart vLLM."}), asyncio.Event()

    async def held(scope, receive, send):
        await may_count.wait()
        await plugin(scope, receive, send)

    upstream.pages[CHAT] = lambda sent: PausedReply() if "response_format" in sent.body else held
    gateway = await start(main={"canary": True}, admin_key=ADMIN_KEY, database_url=f"sqlite:///{tmp_path}/kvfence.db")
    erasing = asyncio.create_task(gateway.admin("DELETE", "/tenants/a/cache"))
    with closing(sqlite3.connect(tmp_path / "kvfence.db")) as database:
        await eventually(lambda: database.execute("SELECT 1 FROM kvfence_erasures").fetchall())
    assert not erasing.done()
    may_count.set()
    (engine,) = (await erasing).json()["engines"]
    assert (engine["confirmed"], engine["pods"]) == (True, 1)


def balancer(choose):
    async def app(scope, receive, send):
        await choose(scope)(scope, receive, send)

    return app


IMAGE = "data:image/png;base64," + base64.b64encode(b"an image").decode()


async def image_as_sent(gateway, upstream):
    await eventually(lambda: any(one.path == "/v1/kvfence/status" for one in upstream.polled))
    await gateway.status_of({**sampled([{"type": "image_url", "image_url": {"url": IMAGE}}]), "model": "simulated"})
    sent = next(one for one in reversed(upstream.received) if b"image_url" in one.raw)
    return sent.body["messages"][-1]["content"][-1]["image_url"]["url"]


async def schema_sends(gateway, upstream):
    """A schema that is held is sent twice."""
    schema = {"type": "json_schema", "json_schema": {"name": "secret", "schema": {"type": "object"}}}
    await gateway.status_of({**sampled(response_format=schema), "model": "simulated"})
    return sum(b"secret" in sent.raw for sent in upstream.received)


@pytest.mark.parametrize(("has_plugin", "has_canary"), [(True, True), (True, False), (False, True)])
async def test_an_image_goes_untagged_only_to_a_plugin_that_the_salt_is_proven_to_reach(
    start, upstream, has_plugin, has_canary
):
    if has_plugin:
        Plugin(upstream)
    gateway = await start(main={"canary": has_canary})
    await eventually(lambda: gateway.new_verdicts() or not has_canary)
    assert (await image_as_sent(gateway, upstream) == IMAGE) == (has_plugin and has_canary)


@pytest.mark.parametrize("has_plugin", [True, False])
async def test_the_plugins_word_ends_the_hold_on_a_new_schema(start, upstream, has_plugin):
    if has_plugin:
        Plugin(upstream)
    gateway = await (await start(main={"canary": True}, admin_key=ADMIN_KEY)).ready()
    assert await schema_sends(gateway, upstream) == (1 if has_plugin else 2)
    grammar = (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]["replicas"][0]["channels"][2]
    assert ("install the plugin" in grammar["remedy"]) is not has_plugin


@pytest.mark.parametrize("part", ["media", "grammars"])
async def test_the_gateway_fences_the_part_that_the_plugin_no_longer_does(start, upstream, part):
    plugin, gateway = Plugin(upstream), await (await start(main={"canary": True}, admin_key=ADMIN_KEY)).ready()
    if part == "media":
        plugin.media.obstacle = Obstacle("it has stopped", "Restart vLLM.")
    else:
        plugin.rank.unfenced["grammars"] = "Restart vLLM."
    replica = await replica_of(gateway, lambda replica: replica["plugin"]["problems"])
    assert (await image_as_sent(gateway, upstream) != IMAGE) == (part == "media")
    assert await schema_sends(gateway, upstream) == (2 if part == "grammars" else 1)
    by_plugin = ["The plugin" in channel["fence"] for channel in replica["channels"][1:3]]
    assert by_plugin == [part != "media", part != "grammars"]


@pytest.mark.parametrize(("tokens", "level"), [(96, "ok"), (97, "fault")])
async def test_a_partition_takes_more_of_the_pool_on_a_sliding_window_model(tmp_path, upstream, tokens, level):
    Plugin(upstream, partition_cost=2.5)
    changes = {"cache_policy": {"default": {"engine_tokens": tokens}}}
    write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), changes))
    (found,) = [result async for result in results(tmp_path) if result.subject.endswith("KV cache")]
    assert (found.level, "need 816 tokens" in found.finding) == (level, level == "fault")


@pytest.mark.parametrize(
    ("has_plugin", "tokens", "models", "level", "finding"),
    [
        (True, 256, ["*"], "ok", "pool of 768 tokens"),
        (True, 257, ["*"], "fault", "need 800 tokens, of a pool of 768"),
        (False, 1, ["*"], "fault", "not installed"),
        (False, 1, ["elsewhere"], "ok", "share one KV pool"),
        (False, None, ["*"], "ok", "share one KV pool"),
    ],
)
async def test_check(tmp_path, upstream, has_plugin, tokens, models, level, finding):
    if has_plugin:
        Plugin(upstream)
    changes = {"cache_policy": {"default": {"engine_tokens": tokens}}, "tenants": {t: {"models": models} for t in "ab"}}
    write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), changes))
    (found,) = [result async for result in results(tmp_path) if result.subject.endswith("KV cache")]
    assert (found.level, finding in found.finding, bool(found.fix)) == (level, True, level == "fault")


async def test_a_tenant_without_a_prefix_cache_needs_no_partition(tmp_path, upstream):
    changes = {"cache_policy": {"default": {"engine_tokens": 100, "prefix_cache": False}}}
    write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), changes))
    assert [result.level async for result in results(tmp_path) if result.subject.endswith("KV cache")] == ["ok"]


async def test_engine_tokens_without_the_plugin_raise_an_alert_until_it_is_installed(start, upstream, new_upstream):
    hook = await new_upstream()
    gateway = await start({"alerts": {"webhook_url": hook.url}})
    series = f'kvfence_partitions_unmet{{replica="{upstream.url}",upstream="main"}}'
    await metrics_have(gateway, f"{series} 0.0")
    await gateway.reload(cache_policy={"a": {"engine_tokens": 100}})
    await eventually(lambda: hook.received)
    assert (hook.last["kind"], hook.last["details"]) == ("partitions_unmet", {upstream.url: 1})
    await metrics_have(gateway, f"{series} 1.0")
    Plugin(upstream)
    await metrics_have(gateway, f"{series} 0.0")


@pytest.mark.parametrize(
    "answer", [{"protocol": 2, "ranks": [{}]}, {"protocol": 1, "ranks": [{}]}, {"protocol": 1}, {}]
)
async def test_an_odd_answer_confirms_nothing_and_stops_no_erase(gateway, upstream, answer):
    await gateway.post()
    upstream.engine = JSONResponse(answer)
    receipt = (await gateway.request("DELETE", "/v1/cache")).json()
    assert (receipt["entries"], receipt["engine_replicas_confirmed"]) == (1, 0)
