"""Each leak is found directly, and none through a gateway whose policy names only the URL."""

import os

import pytest

from kvfence.cli.probe.api import APIS
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from tests.support.gateway import eventually, key_of

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize(
    ("engine", "api", "check"),
    [
        ("VLLM", "chat", "prefix_timing"),
        ("VLLM", "responses", "prefix_tokens"),
        ("VLLM", "chat", "grammar_timing"),
        ("VLLM_VISION", "chat", "media_timing"),
        ("VLLM_VISION", "messages", "media_timing"),
        ("OLLAMA", "chat", "prefix_timing"),
    ],
)
async def test_a_leak_of_the_bare_engine_is_closed(start, engine, api, check):
    url = os.environ.get(name := f"KVFENCE_TEST_{engine}_URL") or pytest.skip(f"{name} is not set")
    plan = ProbePlan(trials=60, prompt_tokens=300, only=frozenset({check}))
    (direct,) = (await run_probe(Target(url, api=APIS[api]), plan)).checks
    gateway = await start(main={"url": url, "canary": True}, cache={"ttl_seconds": 10**8})
    await eventually(lambda: gateway.new_verdicts(), 300)
    (fenced,) = (await run_probe(Target(gateway.url, key_of("a"), key_of("b"), api=APIS[api]), plan)).checks
    print(engine, api, check, "directly:", direct.figures, "through the gateway:", fenced.figures, sep="\n")
    assert (direct.verdict, fenced.verdict) == ("leak", "isolated"), (direct, fenced)
