"""The summary, the order of problems, checks on demand, and the commands in remedies."""

import asyncio
import re
import secrets
import shlex
import socket
import subprocess
import time
from datetime import datetime
from typing import get_args

import pytest
from starlette.responses import JSONResponse

from kvfence.admin.isolation import MEANINGS, Fencing
from kvfence.admin.prefixes import PrefixStanding
from kvfence.auth.keys import digest_of
from kvfence.cli.check.run import results
from kvfence.cli.demo.engine import MODEL
from kvfence.server.listener import listening
from kvfence.settings import Address
from kvfence.upstream import heartbeat
from kvfence.upstream.canary import monitor, runner
from kvfence.upstream.commands import Commands
from kvfence.upstream.replica import STATES
from tests.plugin.installed import Plugin
from tests.support.admin import kvfence
from tests.support.gateway import ADMIN_KEY, ANY_PORT, base_policy, chat, eventually, key_of, merged, write_policy
from tests.support.upstream import PausedReply

CHECKED = {"canary": True, "engine": "vllm"}
CHECK = "/upstreams/main/check"
SHORT = ["--trials", 1, "--flood", 1, "--prompt-tokens", 200]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "ASKED_POLL_SECONDS", 0.05)


@pytest.fixture
def closed_url(stack):
    def closed_url():
        held = stack.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{held.getsockname()[1]}"

    return closed_url


async def health_once(gateway, words):
    async def found():
        health = (await gateway.admin("GET", "/problems")).json()
        return words in str(health) and health

    return await eventually(found)


async def says(gateway, level, words):
    summary = (health := await health_once(gateway, words))["summary"]
    assert (summary["level"], words in summary["sentence"]) == (level, True)
    assert re.fullmatch(r"[A-Z](?:(?!\. ).)+\.", summary["sentence"])
    return health["problems"]


async def channels_of(gateway):
    return (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]["replicas"][0]["channels"]


async def at_rest(gateway):
    async def rested():
        channels = await channels_of(gateway)
        return not any(one["is_checking"] for one in channels) and channels[0]["state"] == "proven" and channels

    return await eventually(rested)


def commands_in(text):
    return [shlex.split(command)[1:] for command in re.findall(r"`(kvfence [^`]*)`", text)]


def test_every_state_has_a_meaning():
    states = {*STATES, *get_args(Fencing.__annotations__["state"]), *get_args(PrefixStanding.__annotations__["state"])}
    assert MEANINGS.keys() == states


@pytest.mark.parametrize(
    ("main", "level", "words"),
    [
        ({}, "warning", "the canary is off"),
        ({"dedicated_to": "a"}, "good", "serves only one"),
        (CHECKED, "good", "reveals load but no content"),
    ],
)
async def test_the_summary_of_a_sound_engine(start, main, level, words):
    assert await says(await start(main=main, admin_key=ADMIN_KEY), level, words) == []


async def test_the_summary_follows_the_plugin_and_opens_the_status(start, upstream, stack, monkeypatch):
    monkeypatch.setattr("kvfence.upstream.plugin.monitor.POLL_SECONDS", 0.05)
    plugin, gateway = Plugin(upstream), await start(main=CHECKED, admin_key=ADMIN_KEY)
    await says(gateway, "good", "as the canary has proven")
    plugin.ranks[0].connectors = ["LMCacheConnectorV1"]
    assert "ignores the salt" in (await says(gateway, "fault", "may not be isolated"))[0]["what"]
    status = await kvfence("status", "--url", await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT)))
    assert status.stdout.startswith("Tenants may not be isolated")


async def test_the_summary_during_the_first_check(start, upstream):
    upstream.pages["/v1/chat/completions"] = paused = PausedReply()
    gateway = await start(main=CHECKED, admin_key=ADMIN_KEY)
    await paused.reached.wait()
    await says(gateway, "warning", "not proven yet")
    prefix = (await channels_of(gateway))[0]
    assert (prefix["is_checking"], prefix["checked_at"], prefix["next_check_at"]) == (True, None, None)


@pytest.mark.parametrize(
    ("required", "level", "words"), [(False, "warning", "there get a secret marker"), (True, "fault", "need a proof")]
)
async def test_an_unproven_engine_has_its_cause_among_the_problems(start, upstream, required, level, words):
    upstream.pages["/v1/chat/completions"] = JSONResponse({"error": {"message": "no template"}}, 400)
    gateway = await start(main={**CHECKED, "canary": {"require_verified": required}}, admin_key=ADMIN_KEY)
    (problem,) = await says(gateway, level, words)
    assert (problem["level"], "its call failed with 400" in problem["remedy"]) == (level, True)


async def test_replicas_that_are_down_never_hide_a_leak(start, upstream, new_upstream, closed_url):
    down = [closed_url() for _ in range(5)]
    gateway = await start(main={**CHECKED, "url": down}, admin_key=ADMIN_KEY)
    await says(gateway, "fault", "no replica is up")
    await gateway.reload(upstreams={"main": {"url": [*down, upstream.url]}})
    await says(gateway, "warning", f"checked on main at {down[0]} and 4 more")
    leaking = await new_upstream(honours_salt=False)
    await gateway.reload(upstreams={"other": {**CHECKED, "url": leaking.url}})
    problems = await says(gateway, "fault", f"not isolated on other at {leaking.url}")
    assert ["leaks" in one["what"] for one in problems] == [True] + [False] * 5


async def test_a_confined_operator_gets_no_summary(start):
    team = {"role": "viewer", "tenants": ["a"], "keys": [digest_of(key_of("team"))]}
    gateway = await start({"operators": {"team": team}})
    assert (await gateway.admin("GET", "/problems", key_of("team"))).json() == {"problems": []}


async def test_a_check_on_demand_keeps_the_proof_runs_once_and_reaches_every_worker(start, upstream, redis_url):
    shared = {"main": CHECKED, "admin_key": ADMIN_KEY, "redis_url": redis_url, "secret": secrets.token_hex(32)}
    first, second = await (await start(**shared)).ready(), await (await start(**shared)).ready()
    await second.status_of(chat(model="only-here"))
    before, _ = await at_rest(second), await at_rest(first)
    checked, following = (datetime.fromisoformat(before[0][name]) for name in ("checked_at", "next_check_at"))
    assert (following - checked).total_seconds() == 300
    assert [before[3][name] for name in ("checked_at", "next_check_at", "is_checking")] == [None, None, False]

    release = asyncio.Event()

    async def held_back(*call):
        await release.wait()
        await upstream.engine(*call)

    upstream.pages["/v1/chat/completions"] = held_back
    replies = [await first.admin("POST", CHECK)]
    asked = [target.asked_at for target in targets_of(first) if target.asked_at]
    replies += [await first.admin("POST", CHECK) for _ in range(3)]
    assert {target.asked_at for target in targets_of(first)} - {None} == set(asked)
    assert [(one.status_code, one.json()["checking"]) for one in replies] == [(202, [upstream.url])] * 4
    assert (await channels_of(first))[0]["state"] == "proven"
    assert any(one["is_checking"] for one in await channels_of(first))
    release.set()
    await eventually(lambda: any(one.model == "only-here" and one.checked_at >= asked[0] for one in targets_of(second)))
    await at_rest(first)
    records = await eventually(lambda: first.audit("check_requested"))
    assert (records[0]["upstream"], records[0]["by"]) == ("main", "admin")

    await at_rest(second)
    now = time.time()
    await first.admin("POST", CHECK)
    await eventually(lambda: all(one.checked_at >= now for one in targets_of(second) if one.channel == "prefix"))


def targets_of(gateway):
    (replicas,) = gateway.app._pool.by_upstream.values()
    return [target for replica in replicas.by_url.values() for target in replica.monitor.targets]


async def test_a_check_on_demand_finds_a_new_leak(start, upstream):
    gateway = await (await start(main=CHECKED, admin_key=ADMIN_KEY)).ready()
    upstream.engine.honours_salt = False
    await gateway.admin("POST", CHECK)
    await says(gateway, "fault", "Tenants are not isolated")


async def test_a_check_needs_an_upstream_with_a_canary(start):
    gateway = await start(admin_key=ADMIN_KEY)
    replies = [await gateway.admin("POST", path) for path in (CHECK, "/upstreams/other/check")]
    codes = [(one.status_code, one.json()["error"]["code"]) for one in replies]
    assert codes == [(409, "canary_off"), (404, "upstream_not_found")]


@pytest.mark.parametrize(
    "text",
    [
        "upstreams:\n  v1.b:\n    url: URL\n    api_key_env: KVFENCE_NO_SUCH_KEY\n",
        "upstreams:\n  b:\n    url: https://127.0.0.1:1\n    tls:\n      ca_file: /no/such.pem\n",
        "upstreams:\n  b:\n    url: URL\n    tokenizer: /no/such/folder\n",
        "jwt:\n  - issuer: https://id.example\n    audience: kvfence\n    jwks_file: /no/such.json\n",
        "cache_policy: {default: {semantic: true}}\nembedder:\n  weights: /no/such.json\n",
    ],
)
async def test_a_mistake_in_what_the_policy_names_has_its_file_and_line(tmp_path, upstream, text):
    write_policy(tmp_path / "a.yaml", base_policy(upstream.url))
    (tmp_path / "b.yaml").write_text(text.replace("URL", upstream.url))
    (tmp_path / "c.yaml").write_text("tenants: {c: {}}")
    *_, result = [one async for one in results(tmp_path)]
    assert result.finding.startswith(f"{tmp_path / 'b.yaml'}:{len(text.splitlines())}: "), result.finding


async def test_a_stale_policy_names_the_place_and_what_still_serves(start):
    gateway = await start(admin_key=ADMIN_KEY)
    write_policy(gateway.settings.policy, merged(gateway.policy, {"upstreams": {"main": {"api_key_env": "NO_KEY"}}}))
    (problem,) = (await health_once(gateway, "is stale"))["problems"]
    assert "The previous policy still serves." in problem["what"]
    assert problem["remedy"].startswith(f"{gateway.settings.policy}:5: upstreams.main.api_key_env ")


async def test_the_commands_of_problems_run_as_printed(start, closed_url):
    redis_url = closed_url().replace("http", "redis")
    gateway = await start(admin_key=ADMIN_KEY, redis_url=redis_url)
    await gateway.post()
    write_policy(gateway.settings.policy, merged(gateway.policy, {"tenants": {"b": {"keys": ["the key itself"]}}}))
    await health_once(gateway, "Redis does not answer")
    problems = (await health_once(gateway, "is stale"))["problems"]
    new_key, check = commands_in(" ".join(one["remedy"] for one in problems))
    write_policy(gateway.settings.policy, merged(gateway.policy, {"tenants": {"b": {"keys": []}}}))
    made = await kvfence(*new_key)
    assert digest_of(made.stdout.strip()) in gateway.settings.policy.read_text(), made.stderr
    checked = await kvfence(*check, redis_url=redis_url, secret=secrets.token_hex(32))
    assert re.search(r"policy +ok.*redis +fault", checked.stdout, re.S | re.I), checked.stdout


async def test_the_commands_of_channels_run_as_printed(start, upstream, stack):
    Plugin(upstream)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    main = {**CHECKED, "aliases": {"it's": MODEL}}
    gateway = await start(main=main, admin_key=ADMIN_KEY, listen=Address(*listener.getsockname()))
    await stack.enter_async_context(listening(gateway.app.public, listener, grace_seconds=1))
    await says(gateway, "good", "as the canary has proven")
    remedies = " ".join(one["remedy"] or "" for one in await channels_of(gateway))
    commands = commands_in(remedies)
    assert (len(commands), remedies.count("kvfence probe")) == (3, 3)
    for command in commands:
        # The last flags only keep the test short.
        ran = await kvfence(*command, *SHORT, probe_key=key_of("a"), probe_other_key=key_of("b"))
        assert (ran.returncode in (0, 1, 3), command[2] in ran.stdout, "Traceback" in ran.stderr) == (
            True,
            True,
            False,
        ), ran


def test_a_shell_reads_an_awkward_path_as_one_word():
    path = "/a b/it's `x` $(y).yaml"
    (command,) = re.findall("`([^`]*)`", Commands(path).completed("Run `kvfence check`."))
    script = f'kvfence() {{ printf %s "$3"; }}; {command}'
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == path
