"""The salt goes alone only while it is proven. Otherwise a marker goes too, and where none fits the clock decides."""

import random

import pytest
from starlette.responses import PlainTextResponse

from kvfence.cli.demo.engine import MODEL
from kvfence.upstream.canary import target
from tests.support.apis import CASES
from tests.support.clocked import ClockedEngine
from tests.support.gateway import CHAT, eventually
from tests.support.upstream import is_marked

RESPONSES = "/v1/responses"
GENERATING = [route for route, case in CASES.items() if case.saying]
NO_MARKER_FITS = [
    ("/v1/completions", {"prompt": [1, 2, 3], "user": "a tenant"}),
    ("/v1/completions", {"prompt": "a tenant", "echo": True}),
    ("/v1/embeddings", {"input": "a tenant"}),
    ("/v1/rerank", {"query": "a tenant", "documents": ["x"]}),
]


async def asked(gateway, upstream, route, body):
    """The status, and whether the request was marked; None if it did not reach the engine."""
    reply = await gateway.post({**body, "model": MODEL}, path=route)
    return reply.status_code, next((is_marked(sent) for sent in upstream.received if b"a tenant" in sent.raw), None)


@pytest.mark.parametrize("route", GENERATING)
async def test_an_engine_that_reports_only_on_responses_is_proven_everywhere(start, upstream, monkeypatch, route):
    upstream.engine = ClockedEngine(monkeypatch, reports_on=[RESPONSES])
    gateway = await start(main={"canary": {"require_verified": True}})
    assert await asked(gateway, upstream, route, CASES[route].ask("a tenant")) == (200, False)


@pytest.mark.parametrize(("route", "outcome"), [(CHAT, (503, None)), ("/v1/completions", (200, True))])
async def test_the_proof_on_responses_does_not_cover_a_route_that_loses_the_salt(
    start, upstream, monkeypatch, route, outcome
):
    upstream.engine = ClockedEngine(monkeypatch, reports_on=[RESPONSES])
    upstream.engine.drops_salt_on = [route]
    assert await asked(await start(main={"canary": True}), upstream, route, CASES[route].ask("a tenant")) == outcome


@pytest.mark.parametrize("route", GENERATING)
async def test_an_engine_that_reports_nothing_gets_a_marker_too(start, upstream, monkeypatch, route):
    upstream.engine = ClockedEngine(monkeypatch, honours_salt=False)
    assert await asked(await start(main={"canary": True}), upstream, route, CASES[route].ask("a tenant")) == (200, True)


@pytest.mark.parametrize(("caches", "marked"), [(False, False), (True, True)])
async def test_an_engine_that_says_it_caches_nothing_is_believed_if_the_clock_agrees(
    start, upstream, monkeypatch, caches, marked
):
    upstream.engine = ClockedEngine(monkeypatch, caches=caches, honours_salt=False)
    upstream.pages["/metrics"] = PlainTextResponse('vllm:cache_config_info{a="1",enable_prefix_caching="False"} 1.0\n')
    upstream.pages["/v1/models"] = {"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 400}]}
    gateway = await start(main={"canary": True})
    assert await asked(gateway, upstream, CHAT, CASES[CHAT].ask("a tenant")) == (200, marked)


@pytest.mark.parametrize(("route", "body"), NO_MARKER_FITS)
@pytest.mark.parametrize(
    ("engine", "options", "outcome"),
    [
        ("vllm", {"honours_salt": True}, (200, False)),
        ("vllm", {"honours_salt": False}, (503, None)),
        ("generic", {"caches": False}, (200, False)),
        ("generic", {"caches": True}, (503, None)),
    ],
)
async def test_where_no_marker_fits_the_clock_decides(
    start, upstream, monkeypatch, route, body, engine, options, outcome
):
    upstream.engine = ClockedEngine(monkeypatch, **options)
    gateway = await start(main={"canary": True, "engine": engine})
    assert await asked(gateway, upstream, route, body) == outcome
    assert ("dedicated_to" in (await gateway.post({**body, "model": MODEL}, path=route)).text) == (outcome[0] == 503)


class BusyEngine(ClockedEngine):
    """Other traffic has pushed the prompt out before half of the calls."""

    def __init__(self, monkeypatch, seed):
        super().__init__(monkeypatch)
        self.draws = random.Random(seed)

    async def prefill(self, *args, **options):
        self.caches = self.draws.random() < 0.5
        return await super().prefill(*args, **options)


@pytest.mark.parametrize("seed", range(4))
async def test_a_busy_engine_that_shares_does_not_pass_by_the_clock(start, upstream, monkeypatch, seed):
    upstream.engine = BusyEngine(monkeypatch, seed)
    gateway = await start(main={"canary": True, "engine": "generic"})
    assert await asked(gateway, upstream, "/v1/embeddings", {"input": "a tenant"}) == (503, None)


async def test_ollama_is_not_believed_to_cache_nothing(start, upstream, monkeypatch):
    upstream.engine = ClockedEngine(monkeypatch, caches=False)
    gateway = await start(main={"canary": True, "engine": "ollama"})
    assert await asked(gateway, upstream, "/v1/completions", {"prompt": "a tenant", "echo": True}) == (503, None)


async def test_a_model_that_stays_down_leaves_the_others_proven(start, upstream, monkeypatch):
    monkeypatch.setattr(target, "RETRY_SECONDS", 0.02)
    engine, refused = ClockedEngine(monkeypatch, reports_on=CASES), []

    async def serve(scope, receive, send):
        is_down = b'"down"' in upstream.received[-1].raw
        refused.extend([1] * is_down)
        await (PlainTextResponse("", 503) if is_down else engine)(scope, receive, send)

    upstream.pages["/v1/models"] = {"data": [{"id": name, "owned_by": "vllm"} for name in (MODEL, "down")]}
    upstream.pages[CHAT] = serve
    gateway = await start(main={"canary": True})
    await eventually(lambda: len(refused) > 20)
    await eventually(lambda: any(run["model"] == "down" for run in gateway.audit("canary")))
    runs = [run for run in gateway.audit("canary") if (run["model"], run["channel"]) == (MODEL, "prefix")]
    assert [run["verdict"] for run in runs if run["route"] == CHAT] == ["isolated"]
