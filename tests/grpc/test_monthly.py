import pytest

from tests.grpc.test_limits import EXHAUSTED, flavours, limits
from tests.support.gateway import eventually


def words(tokens):
    return {"prompt": "word " * (tokens * 4 // 5)}


@flavours
async def test_a_call_holds_its_prompt_of_the_month_until_it_ends(serve, flavour, either_store):
    served = await serve(flavour, limits(tokens_per_month=1000), **either_store)
    assert await served.code("UnaryUnary", words(1500)) == EXHAUSTED
    call = served.start("UnaryUnary", {"prompt": "hang", "turns": [{"content": words(400)["prompt"]}]})
    await eventually(lambda: served.servicer.handled)
    assert await served.code("UnaryUnary", words(700)) == EXHAUSTED
    call.cancel()
    await served.audit(3)
    assert await served.code("UnaryUnary", words(100)) == "OK"


@pytest.mark.parametrize("cached", [False, True])
async def test_a_refused_call_is_not_billed(serve, cached):
    served = await serve(
        "aio", limits(tokens_per_month=1000, tokens_per_minute=500, requests_per_minute=9), cached=cached
    )
    assert [await served.code("UnaryUnary", words(600)) for _ in range(2)] == [EXHAUSTED] * 2
    await served.audit(2)
    assert await served.code("UnaryUnary", words(100)) == "OK"


@flavours
async def test_the_replies_before_a_refused_message_are_billed(serve, flavour):
    served = await serve(flavour, limits(tokens_per_month=1000))
    assert await served.code("StreamStream", words(400), words(700)) == EXHAUSTED
    await served.audit(1)
    assert await served.code("UnaryUnary", words(400)) == EXHAUSTED


@flavours
async def test_a_stream_cannot_change_its_model_where_there_are_prices(serve, flavour):
    served = await serve(flavour, {"prices": {"m": {"prompt": 1000}, "free": {"prompt": 0}}})
    first = {**words(500), "model": "m"}
    assert await served.code("StreamUnary", first, {**words(5), "model": "free"}) == "INVALID_ARGUMENT"
    [record] = await served.audit(1)
    assert (record["model"], record["error"]) == ("m", "model_changed")
    assert await served.code("StreamUnary", first, words(5), first) == "OK"
