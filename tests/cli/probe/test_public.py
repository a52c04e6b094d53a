import json
from dataclasses import dataclass
from itertools import takewhile

import pytest

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.cli.demo.model import render_chat
from kvfence.cli.probe import public
from kvfence.cli.probe.api import ProbeAnswer
from kvfence.cli.probe.endpoint import Target, TimedReply
from kvfence.cli.probe.opening import PublicOpening
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.cli.probe.trial import Trial
from kvfence.server.listener import listening
from tests.cli.probe.hybrid import Hybrid
from tests.cli.probe.test_command import KEYS, refusal, run
from tests.support.gateway import ANY_PORT

LEAK, ISOLATED, UNDECIDED, UNSEEN = "leak", "isolated", "inconclusive", "no cache seen"
HELLO = {"role": "user", "content": "Hello"}

pytestmark = pytest.mark.usefixtures("_seeded")


def words(count):
    return " ".join(f"w{number}" for number in range(count))


@dataclass
class Publishing(Hybrid):
    """Shares the blocks of one published prompt. With `third_send`, it resumes only where a state was saved."""

    prefix_words: int = 600
    extra_shared_blocks: int = 0
    shares_branches: bool = False
    hides_other_key: bool = False

    def __post_init__(self):
        super().__post_init__()
        self.blocks, self.states = set(), set()
        self.system = words(self.prefix_words)
        self.public = self._chain(render_chat([("system", self.system), ("user", "Hello")])[:-3])

    def _chain(self, prompt):
        chain, ends = None, range(self.block, len(prompt), self.block)
        return [chain := hash((chain, *prompt[end - self.block : end])) for end in ends]

    def _hashes(self, prompt):
        hashes = self._chain(prompt)
        shared = len(list(takewhile(self.public.__contains__, hashes))) + self.extra_shared_blocks
        return [block if number < shared else (self.key, block) for number, block in enumerate(hashes)]

    def _reuse(self, hashes):
        self.blocks.update(self.public)
        matched = list(takewhile(self.blocks.__contains__, hashes))
        self.blocks.update(hashes)
        if not self.third_send:
            return len(matched)
        owner = None if self.shares_branches else self.key
        saved = [n for n, block in enumerate(matched, 1) if block == self.public[-1] or (owner, block) in self.states]
        self.states.update((owner, block) for block in matched[-1:])
        return max(saved, default=0)

    async def prefill(self, prompt, salt):
        cached = await super().prefill(prompt, salt)
        return 0 if self.hides_other_key and self.key.endswith("key-b") else cached


async def check(engine, name, trials=24, prompt_tokens=100):
    opening = PublicOpening({"messages": [{"role": "system", "content": engine.system}, HELLO]})
    plan, steps = ProbePlan(trials, prompt_tokens, only=frozenset([name]), opening=opening), []
    async with listening(engine, ANY_PORT) as url:
        report = await run_probe(Target(url, "key-a", "key-b"), plan, steps.append, engine.clock)
    assert (sum(steps), min(steps) >= 0) == (plan.requests, True)
    [found] = report.checks
    return found


@pytest.mark.parametrize(("third_send", "reports"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("shared", "verdict"), [(0, ISOLATED), (1000, LEAK)])
async def test_shared_text_after_the_prefix_is_a_leak_and_the_prefix_is_none(shared, verdict, third_send, reports):
    engine = Publishing(16, third_send, reports=reports, extra_shared_blocks=shared, shares_branches=True)
    found = await check(engine, "public_tail", 10 if reports else 22)
    assert found.verdict == verdict
    assert found.figures["first_request_cached_tokens"] == (592 if reports else None)


async def test_one_shared_block_too_many_is_a_leak():
    engine = Publishing(16, False, prefix_words=592, extra_shared_blocks=1)
    assert (await check(engine, "public_tail", 10, prompt_tokens=1200)).verdict == LEAK


async def test_texts_that_begin_alike_by_chance_are_no_leak():
    found = await check(Publishing(16, False, prefix_words=601), "public_tail", 40)
    assert found.figures["other_key_hits"], "A block must end after the first random token."
    assert found.verdict == ISOLATED


@pytest.mark.parametrize("excess", [[96, -16] + [0] * 10, [16] * 7 + [-16] * 5])
def test_shortfalls_do_not_excuse_large_or_frequent_gains(excess):
    def reply(cached):
        return TimedReply(ProbeAnswer("", "", 700, 592 + cached), 1, declared_hit=False)

    trials = [Trial(reply(0), reply(96), reply(more), reply(0)) for more in excess]
    assert public.judge_counts(public.TAIL, trials, 10, 1e-6).verdict == UNDECIDED


async def test_hidden_counts_do_not_hide_a_leak():
    engine = Publishing(16, False, extra_shared_blocks=1000, hides_other_key=True)
    assert (await check(engine, "public_tail")).verdict == LEAK


@pytest.mark.parametrize(("shared", "verdict"), [(0, ISOLATED), (1, LEAK)])
async def test_the_text_grows_until_it_fills_a_long_block(shared, verdict):
    engine = Publishing(2000, prefix_words=4100, extra_shared_blocks=shared, shares_branches=True)
    found = await check(engine, "public_tail", 10, prompt_tokens=None)
    assert (found.verdict, found.figures["first_request_cached_tokens"]) == (verdict, 4000)


@pytest.mark.parametrize("reports", [True, False])
async def test_a_check_that_could_not_have_seen_a_leak_says_so(reports):
    engine = Publishing(2000, False, reports=reports, prefix_words=2100, extra_shared_blocks=1000)
    found = await check(engine, "public_tail", 12)
    assert (found.verdict, "could not have seen a leak" in found.detail) == (UNDECIDED, True)


async def test_a_prefix_that_leaves_no_room_is_inconclusive():
    found = await check(Publishing(16, context=650), "public_tail")
    assert (found.verdict, "context length" in found.detail) == (UNDECIDED, True)


@pytest.mark.parametrize(("shares", "verdict"), [(False, ISOLATED), (True, LEAK)])
@pytest.mark.parametrize(
    ("block", "length", "reports", "trials"), [(16, 600, True, 4), (16, 600, False, 24), (2000, 4100, True, 4)]
)
async def test_a_state_saved_at_anothers_branch_is_a_leak(block, length, reports, trials, shares, verdict):
    engine = Publishing(block, reports=reports, prefix_words=length, shares_branches=shares)
    assert (await check(engine, "public_branch", trials)).verdict == verdict


@pytest.mark.parametrize("reports", [True, False])
async def test_an_engine_that_saves_nothing_at_a_branch_shows_no_cache(reports):
    assert (await check(Publishing(16, False, reports=reports), "public_branch", 12)).verdict == UNSEEN


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "system", "content": words(100)}, HELLO], "stream": True},
        {"system": [{"type": "text", "text": words(100)}], "messages": [HELLO], "max_tokens": 9},
        {"instructions": words(100), "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]},
        {"prompt": words(100)},
    ],
)
async def test_the_file_gives_the_api_and_the_model(body, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"model": "theirs", **body}, indent=1), "utf-8-sig", newline="\r\n")
    only = [word for name in public.NAMES for word in ("--only", name)]
    async with listening(SimulatedEngine(any_model=True), ANY_PORT) as url:
        result = await run(url, "--prefix", tmp_path / "p.json", *only, "--json", tmp_path / "r.json", env=KEYS)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (result.exit_code, report["model"], [one["verdict"] for one in report["checks"]]) == (
        1,
        "theirs",
        [LEAK, UNSEEN],
    )
    figures = report["checks"][0]["figures"]
    assert (figures["first_request_cached_tokens"], figures["first_request_prompt_tokens"] > 100) == (0, True)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (None, [], "cannot be read"),
        ("{\n oops", [], "p.json:2: is not JSON"),
        ("[]", [], "is not a request body"),
        ('{"messages": []}', [], "is not a request body"),
        ('{"prompt": [1, 2]}', [], "is not a request body"),
        ('{"prompt": "\\ud800"}', [], "is not a request body"),
        ('{"prompt": "a"}', ["--api", "chat"], "is a request for --api completions"),
    ],
)
async def test_a_bad_file_is_named_before_anything_is_sent(text, flags, cause, tmp_path):
    engine = Hybrid(16)
    if text:
        (tmp_path / "p.json").write_text(text)
    async with listening(engine, ANY_PORT) as url:
        assert cause in await refusal(url, "--prefix", tmp_path / "p.json", *flags)
        assert "need --prefix" in await refusal(url, "--only", "public_tail")
    assert engine.lengths == []
