"""A scope's first use of a grammar is compiled by a call of its own, which is held to a fixed time."""

import asyncio
import json
from collections import defaultdict
from itertools import count, cycle
from types import SimpleNamespace

import pytest

from kvfence.cli.demo.engine import MODEL
from kvfence.errors import UpstreamError
from kvfence.upstream import grammars
from tests.support.apis import CASES
from tests.support.clocked import ClockedEngine
from tests.support.gateway import CHAT, eventually

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"secret": {"type": "string"}}}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
ADDED = {
    "type": "tool_addition",
    "tool": {"type": "tool_definition", "definition": {"name": "f", "input_schema": SCHEMA}},
}


@pytest.fixture
def holds(monkeypatch):
    """The pauses that the gateway makes. They take no time."""
    paused, clock = [], SimpleNamespace(now=1e6)

    async def sleep(seconds):
        paused.append(seconds)

    monkeypatch.setattr(grammars, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(grammars, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return SimpleNamespace(paused=paused, clock=clock)


@pytest.fixture
def sharing(start, upstream, monkeypatch):
    async def sharing(shares=True):
        upstream.engine = ClockedEngine(monkeypatch, reports_on=CASES)
        upstream.engine.shared_key = lambda body: (
            shares and "response_format" in body and json.dumps(body["response_format"])
        )
        return await start(main={"canary": True}, cache={"ttl_seconds": 10**8, "max_entries": 0})

    return sharing


def with_the_secret(upstream):
    return [sent for sent in upstream.received if b"secret" in sent.raw]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, FORMAT),
        (CHAT, {"structured_outputs": {"regex": "secret"}}),
        (CHAT, {"tools": [{"function": FUNCTION}], "tool_choice": "required"}),
        (CHAT, {"tools": [{"function": FUNCTION}], "tool_choice": {"function": {"name": "f"}}}),
        (CHAT, {"tools": [{"function": {**FUNCTION, "strict": True}}]}),
        (CHAT, {"tools": [{"function": FUNCTION}], "parallel_tool_calls": False}),
        (
            MESSAGES,
            {
                "tools": [{"name": "f", "input_schema": SCHEMA}],
                "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            },
        ),
        ("/v1/completions", {"structured_outputs": {"choice": ["secret"]}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}}),
        (RESPONSES, {"tools": [{"type": "function", **FUNCTION, "strict": True}]}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}),
        (
            MESSAGES,
            {
                "messages": [{"role": "system", "content": [ADDED, {"type": "text", "text": "a tenant"}]}],
                "tool_choice": {"type": "any"},
            },
        ),
    ],
)
async def test_each_tenants_first_use_is_held_and_no_later_one(sharing, upstream, holds, route, fields):
    gateway = await sharing()
    for tenant in "aab":
        reply = await gateway.post({**CASES[route].ask("a tenant"), "model": MODEL, **fields}, tenant, route)
        assert reply.status_code == 200
    calls = with_the_secret(upstream)
    assert [b"a tenant" in sent.raw for sent in calls] == [False, True, True, False, True]
    assert calls[0].body["cache_salt"] == calls[1].body["cache_salt"] != calls[3].body["cache_salt"]
    assert holds.paused == [grammars.MIN_HOLD_SECONDS] * 2


async def test_tools_that_are_only_offered_compile_nothing(sharing, upstream, holds):
    await (await sharing()).post({**CASES[CHAT].ask("a tenant"), "model": MODEL, "tools": [{"function": FUNCTION}]})
    assert (len(with_the_secret(upstream)), holds.paused) == (1, [])


@pytest.mark.parametrize("shares", [False, True])
async def test_the_hold_is_skipped_once_the_canary_sees_no_sharing(sharing, holds, shares):
    gateway, body = await sharing(shares), {**CASES[CHAT].ask("a tenant"), "model": MODEL, **FORMAT}
    await gateway.post(body)
    await eventually(lambda: [event for event in gateway.new_verdicts() if event["channel"] == "grammar"])
    await gateway.post(body, "b")
    assert len(holds.paused) == 1 + shares


@pytest.mark.parametrize(("scope", "verdict"), [("cache_salt", "isolated"), ("model", "unverified")])
async def test_compile_times_that_vary_are_not_taken_for_sharing(start, upstream, monkeypatch, holds, scope, verdict):
    upstream.engine = engine = ClockedEngine(monkeypatch, reports_on=CASES)
    engine.shared_key = lambda body: "response_format" in body and (json.dumps(body["response_format"]), body[scope])
    engine.compile_seconds = cycle([1.6, 1.7, 1.8]).__next__
    gateway = await start(main={"canary": True})
    await gateway.post({**CASES[CHAT].ask("a tenant"), "model": MODEL, **FORMAT})
    found = await eventually(lambda: [event for event in gateway.new_verdicts() if event["channel"] == "grammar"])
    assert found[0]["verdict"] == verdict


async def test_the_step_takes_one_time_whether_it_is_quick_or_slow_or_refused(holds):
    async def taking(seconds, error=None):
        holds.clock.now += seconds
        if error:
            raise error

    warm = grammars.WarmGrammars()
    await warm.warm("a", b"1", lambda: taking(0), 2)
    await warm.warm("a", b"2", lambda: taking(0.75), 2)
    for _ in range(2):
        with pytest.raises(UpstreamError):
            await warm.warm("a", b"3", lambda: taking(0.5, UpstreamError(400, "upstream_refused", "")), 2)
    await warm.warm("a", b"4", lambda: taking(3), 2)
    assert (holds.paused[:4], 2 <= holds.paused[4] <= 6) == ([2, 1.25, 1.5, 1.5], True)


async def test_a_tenant_that_floods_or_waits_is_held_again_and_pushes_out_nobody_else(holds):
    warm = grammars.WarmGrammars()

    async def is_held(tenant, digest):
        before = len(holds.paused)
        await warm.warm(tenant, digest, lambda: asyncio.sleep(0), 2)
        return len(holds.paused) > before

    await is_held("b", b"0")
    for number in range(grammars.REMEMBERED_PER_TENANT + 1):
        await is_held("a", b"%d" % number)
    assert [await is_held(tenant, b"0") for tenant in "ab"] == [True, False]
    holds.clock.now += grammars.REMEMBERED_SECONDS + 1
    assert await is_held("b", b"0")


@pytest.mark.parametrize("pods", [1, 4])
async def test_every_pod_compiles_it_though_the_engine_reports_no_reuse(start, upstream, monkeypatch, holds, pods):
    turns = defaultdict(count)

    def on_the_next_pod(body):
        grammar = json.dumps(body["response_format"]) if "response_format" in body else None
        return grammar and (grammar, next(turns[grammar]) % pods)

    upstream.engine = ClockedEngine(monkeypatch)
    upstream.engine.shared_key = on_the_next_pod
    gateway = await start(main={"canary": True, "engine": "generic"})
    await gateway.post({**CASES[CHAT].ask("a tenant"), "model": MODEL, **FORMAT})
    compiling = len(with_the_secret(upstream)) - 1
    assert pods <= compiling <= 3 * pods
