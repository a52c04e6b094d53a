import grpc
import pytest

from tests.grpc.services import SHAPES
from tests.support.gateway import eventually

flavours = pytest.mark.parametrize("flavour", ["threaded", "aio"])
all_flavours = pytest.mark.parametrize("flavour", ["threaded", "aio", "plain functions on aio"])
EXHAUSTED = "RESOURCE_EXHAUSTED"


def limits(**fields):
    return {"limit_policy": {"default": fields}}


@all_flavours
async def test_calls_of_every_shape_count_as_requests(serve, flavour, either_store):
    served = await serve(flavour, limits(requests_per_minute=4), **either_store)
    assert [await served.code(shape) for shape in SHAPES * 2] == ["OK"] * 4 + [EXHAUSTED] * 4
    assert len(served.servicer.handled) == 4
    assert await served.code(tenant="b") == "OK"
    refused = [record for record in await served.audit(9) if record["status"] == 429]
    assert [(record["grpc_status"], record["error"]) for record in refused] == [(EXHAUSTED, "rate_limit_exceeded")] * 4


@flavours
async def test_a_refusal_says_when_to_try_again(serve, flavour):
    served = await serve(flavour, limits(requests_per_minute=1))
    await served.call()
    with pytest.raises(grpc.RpcError, match="requests_per_minute") as refused:
        await served.call()
    assert 0 < int(refused.value.trailing_metadata()["retry-after"]) <= 60


@flavours
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_slot_is_held_until_the_call_ends_however_it_ends(serve, flavour, shape, redis_url):
    served = await serve(flavour, limits(max_concurrency=1), redis_url=redis_url)
    call = served.start(shape, {"prompt": "hang"})
    await eventually(lambda: served.servicer.handled)
    assert [await served.code(tenant=tenant) for tenant in "ab"] == [EXHAUSTED, "OK"]
    call.cancel()
    for ended, (prompt, code) in enumerate([("crash", "UNKNOWN"), ("missing", "NOT_FOUND"), ("fine", "OK")], 3):
        await served.audit(ended)
        assert await served.code(shape, {"prompt": prompt}) == code


@flavours
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_prompt_and_the_reply_both_cost_tokens(serve, flavour, shape, either_store):
    served, ask = await serve(flavour, limits(tokens_per_minute=2500), **either_store), {"prompt": "word " * 800}
    assert await served.code(shape, ask) == "OK"
    await served.audit(1)
    # The prompt has 1,000 tokens, so a second one would fit if its echo were free.
    assert await served.code(shape, ask) == EXHAUSTED
    assert len(served.servicer.handled) == 1


@flavours
async def test_a_clients_stream_ends_when_its_tokens_run_out(serve, flavour):
    served = await serve(flavour, limits(tokens_per_minute=2500, requests_per_minute=1, max_concurrency=1))
    assert await served.code("StreamUnary", *[{"prompt": "word " * 800}] * 4) == EXHAUSTED
    assert len(served.servicer.handled) == 2


async def test_a_hit_counts_as_a_request_and_needs_no_slot(serve):
    served = await serve("aio", limits(max_concurrency=1, requests_per_minute=3), cached=True)
    await served.call()
    held = served.start("UnaryUnary", {"prompt": "hang"})
    await eventually(lambda: len(served.servicer.handled) == 2)
    assert await served.code("UnaryUnary", {"prompt": "a miss"}) == EXHAUSTED
    assert [await served.code(), await served.code()] == ["OK", EXHAUSTED]
    held.cancel()
