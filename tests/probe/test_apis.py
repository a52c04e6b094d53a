import pytest

from kvfence.probe.api import APIS
from kvfence.probe.endpoint import Target
from kvfence.probe.run import Plan, run_probe
from tests.support.gateway import key_of


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_each_api_shows_the_engines_leak_and_the_gateways_fence(gateway, upstream, api):
    async def verdicts(url, *keys):
        report = await run_probe(Target(url, *keys, api=api), Plan(trials=20, prompt_tokens=100))
        return [check.verdict for check in report.checks if check.name in ("prefix_tokens", "exact_response")]

    assert await verdicts(upstream.url) == ["leak", "no cache seen"]
    assert await verdicts(gateway.url, key_of("a"), key_of("b")) == ["isolated", "isolated"]
    assert {sent.path for sent in upstream.received} == {api.route}
