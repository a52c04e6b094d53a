import random
import re
import struct
import zlib
from collections import defaultdict

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.attachments import MEDIA, random_png, random_schema
from kvfence.cli.probe.endpoint import ProbeClock, Target
from kvfence.cli.probe.page import page
from kvfence.cli.probe.results import ArmTimings
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.cli.probe.timing import judge_timings
from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT

BOTH = frozenset({"media_timing", "grammar_timing"})
COSTLY = {"seconds_per_file": 0.5, "seconds_per_grammar": 0.15}


class Site:
    """Simulated engines on a clock of their own: one for all keys, or one for each."""

    def __init__(self, shared=True, refuses=lambda calls, key: None, **costs):
        self.now, self.calls, self.shared, self.refuses = 0, 0, shared, refuses
        self.engines = defaultdict(lambda: SimulatedEngine(sleep=self.sleep, **costs))

    async def sleep(self, seconds):
        self.now += seconds

    async def __call__(self, scope, receive, send):
        key = Request(scope).headers["authorization"]
        self.calls += 1
        if status := self.refuses(self.calls, key):
            await JSONResponse({"error": {"message": f"Not for {key}"}}, status)(scope, receive, send)
        else:
            await self.engines[self.shared or key](scope, receive, send)

    async def probe(self, api="chat", only=BOTH):
        plan, steps = ProbePlan(1, 100, only=only), []
        async with listening(self, ANY_PORT) as url:
            target = Target(url, "key-a", "key-b", "simulated", APIS[api])
            report = await run_probe(target, plan, steps.append, ProbeClock(lambda: self.now, self.sleep))
        assert (sum(steps), min(steps) >= 0) == (plan.requests, True)
        return report


def verdicts(report):
    return [check.verdict for check in report.checks]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("shared", "verdict"), [(True, "leak"), (False, "isolated")])
async def test_each_api_tells_shared_caches_from_separate_ones(api, shared, verdict):
    report = await Site(shared, **COSTLY).probe(api)
    assert verdicts(report) == ["no cache seen" if api == "completions" else verdict, verdict]
    assert report.verdict == verdict


async def test_each_check_measures_its_own_cache():
    assert verdicts(await Site(seconds_per_file=0.5).probe()) == ["leak", "no cache seen"]
    assert verdicts(await Site(seconds_per_grammar=0.15).probe()) == ["no cache seen", "leak"]


async def test_a_shared_prefix_cache_is_not_taken_for_either(monkeypatch):
    monkeypatch.setattr("kvfence.cli.demo.caches.BLOCK_TOKENS", 8)
    report = await Site(seconds_per_token=0.1).probe()
    assert verdicts(report) == ["no cache seen"] * 2
    assert report.checks[0].detail == "A repeated image was no faster, even for the same key."


@pytest.mark.parametrize("status", [400, 403, 429, 500])
@pytest.mark.parametrize("refused", ["key-a", "key-b"])
async def test_a_refusal_at_the_start_is_quoted_and_the_probe_goes_on(status, refused):
    report = await Site(refuses=lambda calls, key: calls > 2 and refused in key and status, **COSTLY).probe()
    assert verdicts(report) == ["no cache seen"] * 2
    assert report.checks[1].detail == f"The schema was refused (HTTP {status}: Not for Bearer [key])."


async def test_a_later_refusal_leaves_only_that_check_undecided():
    report = await Site(refuses=lambda calls, key: calls == 15 and 500, **COSTLY).probe()
    assert verdicts(report) == ["inconclusive", "leak"]
    assert report.checks[0].detail.startswith("Trial 3 was refused")


async def test_the_reports_hold_each_checks_timings():
    report = await Site(**COSTLY).probe()
    data = report.as_json()
    assert data["media_timings"]["fresh_prompt"] == pytest.approx([0.5] * 24)
    assert data["grammar_timings"]["fresh_prompt"] == pytest.approx([0.15] * 24)
    assert re.findall(r">Fresh (\w+)<", page(report)) == ["image", "schema"]


async def test_the_timing_checks_of_a_run_share_the_level(monkeypatch):
    # With 20 trials p is 9.5e-7 at best, which is enough for one check and not for two.
    monkeypatch.setattr("kvfence.cli.probe.attachments.MIN_TRIALS", 20)
    assert verdicts(await Site(**COSTLY).probe(only=frozenset({"media_timing"}))) == ["leak"]
    assert verdicts(await Site(**COSTLY).probe()) == ["inconclusive"] * 2


@pytest.mark.parametrize(("asked", "made"), [(1, 24), (30, 30), (2000, 40)])
def test_trials_are_capped_and_can_reach_a_leak(asked, made):
    plan = ProbePlan(asked, 100)
    assert plan.stages["media_timing"].requests == plan.stages["grammar_timing"].requests == 6 * made
    assert 0.5**made < plan.leak_p == 1e-6 / 3


def test_an_undecided_check_does_not_ask_for_more_trials_than_it_takes():
    check = judge_timings(ArmTimings([1] * 40, [0.2] * 40, [0.2, 1.1] * 20, [1] * 40), MEDIA.subject)
    assert check.verdict == "inconclusive"
    assert check.detail.endswith("up to 40 trials; run it again when the endpoint is quieter.")


def test_a_tiny_saving_is_no_control_but_is_still_a_leak():
    slow, fast = [0.0102] * 40, [0.01] * 40
    assert judge_timings(ArmTimings(slow, fast, slow, slow), MEDIA.subject).verdict == "no cache seen"
    assert judge_timings(ArmTimings(slow, fast, fast, slow), MEDIA.subject).verdict == "leak"


def test_the_image_is_a_small_and_valid_png():
    png, chunks = random_png(random.Random(0)), {}
    rest = png.removeprefix(b"\x89PNG\r\n\x1a\n")
    while rest:
        end = 8 + int.from_bytes(rest[:4])
        assert zlib.crc32(rest[4:end]) == int.from_bytes(rest[end : end + 4])
        chunks[rest[4:8]], rest = rest[8:end], rest[end + 4 :]
    assert list(chunks) == [b"IHDR", b"IDAT", b"IEND"]
    width, height = struct.unpack_from(">2I", chunks[b"IHDR"])
    assert len(zlib.decompress(chunks[b"IDAT"])) == height * (1 + 3 * width)
    assert len(png) < 10_000


def test_two_schemas_share_no_character_class():
    draws = random.Random(0)
    first, second = (re.findall(r"\[a-z .*?\]", str(random_schema(draws))) for _ in range(2))
    assert len(set(map(frozenset, first + second))) == 32
