import json
import random
import zlib

import pytest
from starlette.responses import Response

from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from kvfence.cli.probe.streams import judge_guesses
from kvfence.server.listener import listening
from tests.cli.probe.rival import Rival
from tests.cli.probe.test_command import KEYS, run
from tests.support.gateway import ANY_PORT, key_of
from tests.support.upstream import chunk

PLAN = ProbePlan(1, 100, only=frozenset({"stream_sizes"}))


async def verdict_of(url, *keys, api=APIS["chat"]):
    (check,) = (await run_probe(Target(url, *keys, model="m", api=api), PLAN)).checks
    return check


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_the_bare_engine_leaks_and_the_gateway_does_not(gateway, upstream, api):
    bare = await verdict_of(upstream.url, api=api)
    assert (bare.verdict, bare.figures["accuracy"] > 0.9) == ("leak", True)
    # The padding is truly random, so on rare occasions a run is inconclusive.
    for _ in range(2):
        if (fenced := await verdict_of(gateway.url, key_of("a"), key_of("b"), api=api)).verdict != "inconclusive":
            break
    assert fenced.verdict == "isolated"


def streaming(event_of, lengths=range(1, 12), compressed=False):
    draws = random.Random(0)
    texts = ["".join(draws.choices("etaoinshrdlu", k=draws.choice(lengths))) for _ in range(1500)]
    body = b"".join(event_of(text, draws) for text in texts)
    headers = {"content-encoding": "deflate"} if compressed else {}
    return Response(zlib.compress(body) if compressed else body, media_type="text/event-stream", headers=headers)


class Streamer(Rival):
    def __init__(self, reply):
        super().__init__()
        self.reply = reply

    async def _reply(self, request):
        is_stream = request.method == "POST" and (await request.json()).get("stream")
        return self.reply if is_stream else await super()._reply(request)


def with_blanks(text, draws):
    return chunk({"content": text}) + b":" + b" " * (20 - len(text)) + b"\n\n"


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (streaming(lambda text, draws: chunk({"content": text}, p="x" * draws.randrange(16))), "leak"),
        (streaming(lambda text, draws: chunk({"content": text}, p="x" * (40 - 2 * len(text)))), "leak"),
        (streaming(with_blanks), "isolated"),
        (streaming(with_blanks, compressed=True), "leak"),
        (streaming(with_blanks, lengths=[4]), "inconclusive"),
        (Response(b'{"choices": []}', media_type="application/json"), "inconclusive"),
        (Response(b'data: [1]\n\ndata: {"choices": [{"delta": {"content": 7}}]}\n\n'), "inconclusive"),
        (Response(status_code=400), "inconclusive"),
    ],
    ids=["a little noise", "overdone", "comments", "undone", "equal tokens", "no stream", "garbage", "refused"],
)
async def test_other_servers(reply, verdict):
    async with listening(Streamer(reply), ANY_PORT) as url:
        assert (await verdict_of(url)).verdict == verdict


@pytest.mark.parametrize("guesses", [[1] * 20, [1, -1] * 30, [1, 1, 1, -1, -1] * 100])
def test_too_few_pairs_or_a_slight_edge_prove_nothing(guesses):
    assert judge_guesses(guesses).verdict == "inconclusive"


async def test_a_leak_is_always_shown_and_sets_the_exit_status_only_if_the_check_is_named(tmp_path):
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    rival = Streamer(streaming(lambda text, draws: chunk({"content": text})))
    async with listening(rival, ANY_PORT) as url:
        report = await run_probe(Target(url, "key-a", "key-b"), ProbePlan(12, 100), clock=rival.clock)
        default = await run(url, *files, env=KEYS)
        check, page = json.loads(files[1].read_text())["checks"][-1], files[3].read_text()
        named = await run(url, "--only", "stream_sizes", *files, env=KEYS)
    assert (report.verdict, report.checks[-1].verdict) == ("isolated", "leak")
    assert (check["name"], check["verdict"], check["advisory"]) == ("stream_sizes", "leak", True)
    assert (default.exit_code, named.exit_code) == (3, 1)
    assert "counts towards the verdict only" in page
    assert "counts towards the verdict only" in default.stdout
    assert "events show the lengths of its tokens" in files[3].read_text()
