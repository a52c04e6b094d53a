import random

import httpx
import pytest

from kvfence.cli.probe.api import APIS, ProbeQuestion
from kvfence.cli.probe.attachments import random_png, random_schema
from kvfence.cli.probe.endpoint import Target
from kvfence.cli.probe.run import ProbePlan, run_probe
from tests.support.gateway import key_of

CHECKS = frozenset({"prefix_tokens", "exact_response"})


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_each_api_shows_the_engines_leak_and_the_gateways_fence(gateway, upstream, api):
    async def verdicts(url, *keys):
        report = await run_probe(Target(url, *keys, api=api), ProbePlan(trials=20, prompt_tokens=100, only=CHECKS))
        return [check.verdict for check in report.checks]

    assert await verdicts(upstream.url) == ["leak", "no cache seen"]
    assert await verdicts(gateway.url, key_of("a"), key_of("b")) == ["isolated", "isolated"]
    assert {sent.path for sent in upstream.received} == {api.route}


@pytest.mark.parametrize("name", APIS)
async def test_the_gateway_takes_each_apis_image_and_schema(gateway, name):
    draws, api = random.Random(), APIS[name]
    questions = [ProbeQuestion("Hi", schema=random_schema(draws)), ProbeQuestion("Hi", png=random_png(draws))]
    async with httpx.AsyncClient(base_url=gateway.url, headers=api.headers(key_of("a")), trust_env=False) as http:
        for question in questions[:1] if name == "completions" else questions:
            reply = await http.post(api.route, json=api.body("m", question))
            assert reply.status_code == 200, reply.text
