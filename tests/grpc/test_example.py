import json

import grpc

from kvfence.cli.demo.engine import SimulatedEngine
from kvfence.server.listener import listening
from tests.support.gateway import ANY_PORT, key_of
from tests.support.grpc_example import running_example


async def test_in_the_documented_example_only_a_tenants_own_prefix_is_reused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    engine = SimulatedEngine()
    async with (
        listening(engine, ANY_PORT, grace_seconds=1) as url,
        running_example(tmp_path, url) as address,
        grpc.aio.insecure_channel(address) as channel,
    ):
        messages, services = grpc.protos_and_services("generate.proto")
        generate = services.GeneratorStub(channel).Generate
        prompt = messages.Prompt(model=engine.model, text="The river runs past the garden. " * 50, max_tokens=4)
        answers = [await generate(prompt, metadata=[("authorization", f"Bearer {key_of(name)}")]) for name in "aabb"]
        assert await generate(prompt).code() is grpc.StatusCode.UNAUTHENTICATED

    assert all(answer.text for answer in answers)
    assert [answer.cached_tokens > 0 for answer in answers] == [False, True, False, True]
    records = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert [record["grpc_status"] for record in records if record["event"] == "request"] == ["OK"] * 4 + [
        "UNAUTHENTICATED"
    ]
