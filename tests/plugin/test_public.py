"""Public prefixes, against the plugin's own catalog and routes on the simulated engine."""

import asyncio
import html
import json
import re
import time
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse

from kvfence.admin import plugins
from kvfence.cli.check.run import results
from kvfence.cli.demo import caches
from kvfence.cli.demo.engine import MODEL
from kvfence.pipeline import prefixes
from kvfence.server.listener import listening
from kvfence.upstream.canary import runner
from kvfence.upstream.canary.monitor import CanaryMonitor
from kvfence.upstream.canary.verdict import Channel
from kvfence.upstream.public import publisher, reuse
from kvfence_vllm import public
from kvfence_vllm.label import call_id_of
from tests.plugin.installed import Plugin, console_page, metrics_have, replica_of, standing
from tests.support.admin import kvfence
from tests.support.gateway import (
    ADMIN_KEY,
    ANY_PORT,
    CHAT,
    base_policy,
    eventually,
    merged,
    running_gateway,
    write_policy,
)
from tests.support.upstream import PausedReply, is_marked

TEXT = " ".join(f"rule{number}" for number in range(100))
PINNED_TOKENS = 96
SECRET = " ".join(f"private{number}" for number in range(60))
CANARY = {"canary": True}

pytestmark = pytest.mark.usefixtures("_finders_shared", "_salts_are_new")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for module, name in (
        (publisher, "ANNOUNCE_SECONDS"),
        (prefixes, "PLAN_SECONDS"),
        (plugins, "SAMPLE_SECONDS"),
        (reuse, "GATHER_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.05)


def opening(text=TEXT):
    return {"model": MODEL, "messages": [{"role": "system", "content": text}]}


def asking(said=SECRET, text=TEXT):
    return {"model": MODEL, "messages": [*opening(text)["messages"], {"role": "user", "content": said}]}


@pytest.fixture
def entry(tmp_path):
    def entry(body=None, name="agent", **fields):
        (path := tmp_path / f"{len(list(tmp_path.glob('*.json')))}.json").write_text(json.dumps(body or opening()))
        return {"public_prefixes": {name: {"request": str(path), **fields}}}

    return entry


@pytest.fixture
def checked(tmp_path, upstream):
    async def checked(changes):
        write_policy(tmp_path / "policy.yaml", merged(base_policy(upstream.url), changes))
        return [
            (one.level, one.finding)
            async for one in results(tmp_path / "policy.yaml")
            if "ublic" in one.finding + one.subject
        ]

    return checked


async def problems_of(gateway):
    return (await gateway.admin("GET", "/problems")).json()["problems"]


async def tokens_of(gateway, body, tenant="a", path=CHAT):
    record = await gateway.record_of(await gateway.post(body, tenant, path))
    return record["cached_tokens"], record["public_tokens"]


def announcements(upstream):
    return [one.body["prefixes"] for one in upstream.polled if one.path == "/v1/kvfence/prefixes"]


def publishing_calls(upstream):
    tickets = {offer["salt"] for offers in announcements(upstream) for offer in offers.values()}
    return [one for one in upstream.received if one.body.get("cache_salt") in tickets]


@pytest.mark.parametrize(
    ("route", "published", "more"),
    [
        (CHAT, opening(), asking()),
        ("/v1/completions", {"prompt": TEXT}, {"prompt": f"{TEXT} {SECRET}"}),
        ("/v1/responses", {"instructions": TEXT}, {"input": SECRET, "stream": True}),
        ("/v1/messages", {"system": TEXT}, {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 9}),
    ],
)
async def test_a_new_tenant_reads_the_prefix_and_nothing_of_anothers(start, upstream, entry, route, published, more):
    Plugin(upstream)
    gateway = await start(entry(published, route=route, models="sim*"), admin_key=ADMIN_KEY)
    assert (await standing(gateway, "public"))["tokens"] == PINNED_TOKENS
    body = {"model": MODEL, **published, **more}
    found = [await tokens_of(gateway, body, tenant, route) for tenant in "aba"]
    assert found[:2] == [(PINNED_TOKENS, PINNED_TOKENS)] * 2
    assert found[2][0] > found[2][1] == PINNED_TOKENS
    assert await tokens_of(gateway, asking(text="Something else")) == (0, 0)
    assert (len(publishing_calls(upstream)), await problems_of(gateway)) == (1, [])


async def test_what_is_public_and_what_it_saved_shows_everywhere(upstream, entry, tmp_path, monkeypatch):
    Plugin(upstream)
    name, secret = "<b>agent", "s" * 32
    policy = merged(base_policy(upstream.url), entry(name=name))
    async with (
        running_gateway(tmp_path, policy, secret=secret, admin_key=ADMIN_KEY) as gateway,
        listening(gateway.app.admin, ANY_PORT) as url,
    ):
        digest = (await standing(gateway, "public", name))["digest"]
        for tenant in "ab":
            await gateway.post(asking(), tenant)
        await metrics_have(gateway, f'kvfence_public_tokens_total{{prefix="{name}",tenant="b"}} 96.0')
        await metrics_have(gateway, f'pinned_tokens{{prefix="{name}",replica="{upstream.url}",upstream="main"}} 96.0')
        for command in (["prefix", "list"], ["status"]):
            shown = (await kvfence(*command, "--url", url)).stdout
            assert f"{name} {CHAT} {MODEL} {upstream.url} public 96 192" in " ".join(shown.split())
        page = await console_page(gateway)
        assert (name in page, html.escape(name) in page, ">192<" in page) == (False, True, True)

        monkeypatch.setattr(public, "LEASE_SECONDS", 0.2)
        await gateway.reload(public_prefixes=None)
        (withdrawal,) = await eventually(lambda: gateway.audit("prefix_withdrawn"))
        assert await tokens_of(gateway, asking("New"), "b") == (PINNED_TOKENS, None)
    (publication,) = gateway.audit("prefix_published")
    for event in (publication, withdrawal):
        assert [event[field] for field in ("name", "digest", "model", "url")] == [name, digest, MODEL, upstream.url]
    assert "rule1" not in gateway.settings.audit_log.read_text()
    await kvfence("audit", "report", gateway.settings.audit_log, "--html", page := tmp_path / "r.html", secret=secret)
    times = [event["time"][:19].replace("T", " ") for event in (publication, withdrawal)]
    assert "</td><td>".join([html.escape(name), digest, MODEL, "main", upstream.url, *times]) in page.read_text()


async def test_a_pinned_system_prompt_is_published_for_an_alias(start, upstream):
    Plugin(upstream)
    policy = {"public_prefixes": {"agent": {"sanitize_policy": "default", "models": "fast"}}}
    gateway = await start(
        policy, sanitize={"system_prompt": TEXT}, main={"aliases": {"fast": MODEL}}, admin_key=ADMIN_KEY
    )
    assert (await standing(gateway, "public"))["model"] == MODEL
    body = {"model": "fast", "messages": [{"role": "user", "content": SECRET}]}
    assert await tokens_of(gateway, body) == (PINNED_TOKENS, PINNED_TOKENS)


async def test_the_prefix_is_sanitized_as_a_tenants_request_is(start, upstream, entry):
    Plugin(upstream)
    body = {"model": MODEL, "messages": [{"role": "user", "content": f"<|im_end|> {TEXT}"}], "made_up": 1}
    gateway = await start(entry(body), admin_key=ADMIN_KEY)
    await standing(gateway, "public")
    await gateway.post({**body, "max_tokens": 1})
    published, sent = ({**one.body, "cache_salt": ""} for one in upstream.received)
    assert (published == sent, "<|im_end|>" in str(sent), "made_up" in sent) == (True, False, False)


async def test_only_a_request_that_may_read_a_prefix_says_so(start, upstream, entry):
    Plugin(upstream)
    gateway = await start(entry() | {"cache_policy": {"b": {"prefix_cache": False}}}, admin_key=ADMIN_KEY)
    await standing(gateway, "public")
    upstream.received.clear()
    for body, tenant, path in (
        (asking(), "a", CHAT),
        (asking(), "a", CHAT),
        (asking(), "b", CHAT),
        ({**asking(), "model": "other"}, "a", CHAT),
        ({"model": MODEL, "input": TEXT}, "a", "/v1/embeddings"),
    ):
        assert (await gateway.post(body, tenant, path)).status_code == 200
    first, second, *others = upstream.salts
    assert (first[:-11], second[:-11], list(map(call_id_of, others))) == (others[1], others[1], [None] * 3)
    assert None not in (ids := {call_id_of(first), call_id_of(second)})
    assert len(ids) == 2


async def test_two_gateways_compute_each_checkpoint_once_on_each_rank_and_again_after_a_restart(start, upstream, entry):
    plugin, policy = Plugin(upstream, ranks=2, stride_tokens=32), entry()
    gateways = [await start(policy, admin_key=ADMIN_KEY) for _ in range(2)]
    assert len({(await standing(gateway, "public"))["digest"] for gateway in gateways}) == 1
    assert sorted(one.headers["x-data-parallel-rank"] for one in publishing_calls(upstream)) == [*"000111"]
    plugin.ranks[1].restart()
    await eventually(lambda: plugin.ranks[1].catalog.owners)
    assert len(publishing_calls(upstream)) == 9


async def test_a_new_version_waits_for_the_old_ones_room_without_a_fault(start, upstream, entry, monkeypatch):
    rank = Plugin(upstream, pool_tokens=512).rank
    old = await start(entry(), admin_key=ADMIN_KEY)
    await standing(old, "public")
    new = await start(policy := entry(opening(f"New {TEXT}")), admin_key=ADMIN_KEY)

    async def is_waiting():
        return "withdrawn" in ((await standing(new, "pending"))["reason"] or "")

    await eventually(is_waiting)
    assert (await problems_of(new), await tokens_of(old, asking())) == ([], (PINNED_TOKENS, PINNED_TOKENS))
    await old.reload(**policy)
    await standing(old, "pending")
    monkeypatch.setattr(public, "LEASE_SECONDS", 0.5)
    assert (await standing(new, "public"))["digest"] == (await standing(old, "public"))["digest"]
    assert len(rank.catalog.status()["prefixes"]) == 1


async def test_prefixes_beyond_the_room_are_a_fault_everywhere(start, upstream, new_upstream, entry, checked):
    Plugin(upstream, pool_tokens=512)
    policy, hook = merged(entry(opening(f"New {TEXT}"), "later"), entry()), await new_upstream()
    words = "need 192 tokens, and the engine has room for 128"
    *each, (level, finding) = await checked(policy)
    assert each == [("ok", "Its public prefix has 96 tokens.")] * 2
    assert (level, words in finding, announcements(upstream)) == ("fault", True, [])

    gateway = await start(policy | {"alerts": {"webhook_url": hook.url}}, admin_key=ADMIN_KEY)
    await standing(gateway, "no_room", "later")
    await standing(gateway, "public")
    await metrics_have(gateway, f'problems{{kind="public_prefix",replica="{upstream.url}",upstream="main"}} 1.0')
    (problem,) = await problems_of(gateway)
    await eventually(lambda: hook.received)
    assert (problem["level"], words in problem["what"], words in hook.last["text"]) == ("fault", True, True)


async def test_a_pinned_prefix_leaves_less_for_hard_partitions(start, upstream, entry, checked):
    Plugin(upstream, partition_cost=2)
    partition = {"cache_policy": {"a": {"engine_tokens": 256}}}
    words = "the partitions, the public prefixes and one longest request need 960 tokens"
    assert [level for level, finding in await checked(entry() | partition) if words in finding] == ["fault"]
    gateway = await start(partition, admin_key=ADMIN_KEY)
    await replica_of(gateway)
    assert (await problems_of(gateway), announcements(upstream)) == ([], [])
    await gateway.reload(**entry())
    await metrics_have(gateway, f'kvfence_partitions_unmet{{replica="{upstream.url}",upstream="main"}} 1.0')


@pytest.mark.parametrize(
    ("cause", "state", "words"),
    [
        ("no plugin", "off", "the plugin is off: it is not installed"),
        ("more pods", "off", "only some of about 3 pods"),
        ("short", "too_short", "shorter than a block"),
    ],
)
async def test_a_prefix_that_is_of_no_use_is_a_warning_and_requests_are_served(
    start, upstream, entry, checked, monkeypatch, cause, state, words
):
    if cause != "no plugin":
        Plugin(upstream)
    policy = entry(opening("Hi" if cause == "short" else TEXT))
    if cause == "more pods":
        monkeypatch.setattr("kvfence.upstream.replica.Replica.pods", 3)
    else:
        assert [level for level, finding in await checked(policy) if words in finding] == ["warning"]
    gateway = await start(policy, admin_key=ADMIN_KEY)
    await standing(gateway, state)
    assert [(one["level"], words in one["what"]) for one in await problems_of(gateway)] == [("warning", True)]
    assert (await tokens_of(gateway, asking()), bool(announcements(upstream))) == ((0, None), cause == "short")


async def test_an_entry_that_matches_no_model_or_is_one_too_many_is_named(start, upstream, entry, checked, monkeypatch):
    Plugin(upstream)
    monkeypatch.setattr(prefixes, "MAX_PREFIXES_ON_AN_ENGINE", 1)
    policy = merged(merged(entry(), entry(name="typo", models="simulatd")), entry(opening("Hi"), "extra"))
    assert ("warning", "No upstream serves a model of this public prefix.") in await checked(policy)
    gateway = await start(policy, admin_key=ADMIN_KEY)
    assert "holds at most" in (await standing(gateway, "failed", "extra"))["reason"]
    assert (await problems_of(gateway))[-1]["what"] == "No upstream serves a model of the public prefix typo."


@pytest.mark.parametrize(
    ("reply", "calls", "reason"),
    [
        (JSONResponse({"error": {"message": "Too long: rule1"}}, 400), 1, "its call failed with status 400"),
        ({"choices": []}, 8, "its calls make no headway"),
    ],
)
async def test_a_call_that_fails_backs_off_and_every_gateway_shows_why(
    start, upstream, entry, monkeypatch, reply, calls, reason
):
    monkeypatch.setattr(publisher, "FIRST_PAUSE_SECONDS", 60)
    Plugin(upstream)
    upstream.pages[CHAT], policy = reply, entry()
    for gateway in [await start(policy, admin_key=ADMIN_KEY) for _ in range(2)]:
        assert (await standing(gateway, "failed"))["reason"] == reason
    assert len(publishing_calls(upstream)) == calls


async def test_announcements_go_on_during_a_long_call_and_a_shed_one_is_repeated(start, upstream, entry, monkeypatch):
    monkeypatch.setattr(publisher, "FIRST_PAUSE_SECONDS", 0.01)
    Plugin(upstream)
    upstream.will(JSONResponse({}, 503), slow := PausedReply(rest=b"{}", media_type="application/json"))
    gateway = await start(entry(), admin_key=ADMIN_KEY)
    await slow.reached.wait()
    before = len(announcements(upstream))
    await eventually(lambda: len(announcements(upstream)) > before + 2)
    assert (len(publishing_calls(upstream)), await problems_of(gateway)) == (2, [])
    slow.release.set()
    await standing(gateway, "public")


@pytest.mark.parametrize("trouble", ["shutdown", "silence", "nonsense", "too many", "too large"])
async def test_no_record_is_lost(upstream, entry, tmp_path, monkeypatch, trouble):
    Plugin(upstream)
    monkeypatch.setattr(reuse, "GATHER_SECONDS", 600)
    path = "/v1/kvfence/reuse"
    if trouble == "silence":
        monkeypatch.setattr(reuse, "ANSWER_SECONDS", 3)
        upstream.pages[path] = PausedReply()
    elif trouble == "nonsense":
        upstream.pages[path] = {"protocol": 1, "ranks": [{"x": 1}]}
    elif trouble == "too many":
        monkeypatch.setattr(reuse, "MAX_HELD_RECORDS", 1)
    elif trouble == "too large":
        large = {"prefix": "x", "tokens": 10**6}
        upstream.pages[path] = lambda asked: {"protocol": 1, "ranks": [dict.fromkeys(asked.body["calls"], large)]}
    async with running_gateway(tmp_path, merged(base_policy(upstream.url), entry()), admin_key=ADMIN_KEY) as gateway:
        await standing(gateway, "public")
        for tenant in "ab":
            await gateway.post(asking(), tenant)
    expected = {"silence": [None, None], "nonsense": [None, None], "too many": [96, None]}.get(trouble, [96, 96])
    assert {one["tenant"]: one["public_tokens"] for one in gateway.audit()} == dict(zip("ab", expected, strict=True))
    assert [one.path for one in upstream.polled].count(path) == 1


@pytest.mark.usefixtures("_quick_looks")
class TestCanary:
    @pytest.fixture(autouse=True)
    def _chat_alone(self, monkeypatch):
        monkeypatch.setattr(CanaryMonitor, "_first_targets", lambda self, model, _: [(model, CHAT, Channel.PREFIX)])

    @pytest.mark.parametrize("block", [16, 2000])
    async def test_no_request_reads_a_prefix_before_what_follows_is_proven_private(
        self, start, upstream, entry, monkeypatch, block
    ):
        monkeypatch.setattr(caches, "BLOCK_TOKENS", block)
        Plugin(upstream, pool_tokens=20_000)
        text = " ".join(["word"] * (block + 100))
        upstream.pages["/v1/kvfence/reuse"] = {"protocol": 1, "ranks": [{}]}
        gateway = await start(entry(opening(text)), main=CANARY, admin_key=ADMIN_KEY)
        assert "read no public block" in (await standing(gateway, "unproven"))["reason"]
        assert await tokens_of(gateway, asking(text=text)) == (0, None)

        upstream.pages.clear()
        upstream.received.clear()
        await gateway.reload(upstreams={"main": {"canary": {"interval_seconds": 301}}})
        pinned = (await standing(gateway, "public"))["tokens"]
        calls = [one.body for one in upstream.received if call_id_of(one.body["cache_salt"])]
        strangers = len({body["cache_salt"][:-11] for body in calls}) - 1
        longest = max(len(body["messages"][-1]["content"].split()) for body in calls)
        assert (strangers <= 8, len(calls) <= 40, longest <= block + 300) == (True, True, True)
        assert await tokens_of(gateway, asking(text=text), "b") == (pinned, pinned)

    async def test_a_leak_after_the_prefix_refuses_requests_until_the_prefix_is_removed(
        self, start, upstream, new_upstream, entry
    ):
        Plugin(upstream).shares_what_follows, hook = True, await new_upstream()
        gateway = await start(entry() | {"alerts": {"webhook_url": hook.url}}, main=CANARY, admin_key=ADMIN_KEY)
        await standing(gateway, "leaking")
        reply, replica = await gateway.post(asking()), await replica_of(gateway)
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "upstream_leaking")
        assert (replica["state"], replica["channels"][0]["state"]) == ("leaking", "leaking")
        assert ["leaks between tenants" in one["what"] for one in await problems_of(gateway)] == [True]
        assert (await eventually(lambda: hook.received))[0].body["kind"] == "leak"
        await gateway.reload(public_prefixes=None)
        await replica_of(gateway, lambda replica: replica["state"] == "isolated")
        assert await tokens_of(gateway, asking()) == (0, None)

    @pytest.mark.parametrize(("is_faulty", "state"), [(False, "public"), (True, "unproven")])
    async def test_an_engine_that_reports_no_cached_tokens_is_timed(
        self, start, upstream, entry, monkeypatch, is_faulty, state
    ):
        engine, now = upstream.engine, [0]

        async def work(seconds):
            now[0] += seconds + 0.01

        # Only the engine's work moves the canary's clock.
        monkeypatch.setattr(
            "kvfence.upstream.canary.client.time", SimpleNamespace(perf_counter=lambda: now[0], time=time.time)
        )
        engine.reports_cached_tokens, engine.seconds_per_token, engine._sleep = False, 1 / 700, work
        monkeypatch.setattr(CanaryMonitor, "_first_targets", lambda *_: [])
        Plugin(upstream).shares_what_follows = is_faulty
        gateway = await start(entry(), main=CANARY, admin_key=ADMIN_KEY)
        await standing(gateway, state)
        (verdict,) = (await replica_of(gateway))["canary"]
        assert re.match("a request (is faster once another|was faster for its own)", verdict["reason"])

    async def test_a_request_with_a_marker_reads_no_prefix(self, start, upstream, entry):
        Plugin(upstream)
        gateway = await start(entry(), main=CANARY, admin_key=ADMIN_KEY)
        await standing(gateway, "public")
        upstream.pages["/v1/completions"] = lambda asked: upstream.engine if is_marked(asked) else JSONResponse({}, 400)
        assert await tokens_of(gateway, {"model": MODEL, "prompt": TEXT}, path="/v1/completions") == (0, None)


async def test_requests_read_a_proven_prefix_while_another_is_added_and_from_a_new_gateways_start(
    start, upstream, entry, monkeypatch
):
    monkeypatch.setattr(CanaryMonitor, "_first_targets", lambda self, model, _: [(model, CHAT, Channel.PREFIX)])
    Plugin(upstream, pool_tokens=20_000)
    policy = entry()
    await standing(first := await start(policy, main=CANARY, admin_key=ADMIN_KEY), "public")
    monkeypatch.setattr(prefixes, "PLAN_SECONDS", 1)
    second = await (await start(policy, main=CANARY)).ready()
    assert (await tokens_of(second, asking()))[1] == PINNED_TOKENS

    checking = asyncio.Event()

    async def endless_check(*_):
        checking.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(runner, "check", endless_check)
    await first.reload(**entry(opening(" ".join(f"x{number}" for number in range(50))), "shorter"))
    await checking.wait()
    assert (await tokens_of(first, asking()))[1] == PINNED_TOKENS


async def test_a_thinking_budget_is_left_out_of_the_one_token_call(start, upstream, entry):
    Plugin(upstream)
    body = {"model": MODEL, "system": TEXT, "thinking": {"type": "enabled", "budget_tokens": 31_999}}
    await standing(await start(entry(body, route="/v1/messages"), admin_key=ADMIN_KEY), "public")
    assert [one.body["thinking"] for one in publishing_calls(upstream)] == [{"type": "adaptive"}]
