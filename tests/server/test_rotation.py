"""The two rollouts of a new secret: beside gateways that have only the old one, and beside those with only the new."""

import asyncio
import secrets

import jwt
import pytest

from kvfence.auth.assertions import ASSERTION_HEADER, HANDOVER_SECONDS
from tests.support.gateway import HIT, MISS, chat
from tests.support.upstream import completion, held_answer


@pytest.fixture(params=["first rollout", "second rollout"])
def launch(request, start, redis_url):
    old, new = secrets.token_hex(32), secrets.token_hex(32)

    async def launch(policy=None, **options):
        rotating = await start(policy, redis_url=redis_url, secret=new, previous_secret=old, **options)
        is_first = request.param == "first rollout"
        rotating.clock.handover = 0 if is_first else HANDOVER_SECONDS
        return rotating, await start(policy, redis_url=redis_url, secret=old if is_first else new, **options)

    return launch


@pytest.mark.parametrize("limit", [{"requests_per_minute": 3}, {"tokens_per_month": 39}, {"tokens_per_minute": 45}])
@pytest.mark.parametrize("first", [0, 1])
async def test_limits_do_not_double(launch, upstream, limit, first):
    pair = await launch({"limit_policy": {"a": limit}})
    upstream.will(*[completion()] * 6)
    replies = [await pair[(first + turn) % 2].post(chat(str(turn), max_tokens=9)) for turn in range(6)]
    assert [reply.status_code for reply in replies] == [200] * 3 + [429] * 3


async def test_slots_are_shared_and_a_refusal_holds_none(launch, upstream):
    pair = await launch({"limit_policy": {"a": {"max_concurrency": 1}}})
    for busy, other in (pair, pair[::-1]):
        upstream.will(held := held_answer())
        in_flight = asyncio.create_task(busy.post(chat(secrets.token_hex(4))))
        await held.reached.wait()
        assert (await other.post()).status_code == 429
        held.release.set()
        assert (await in_flight).status_code == 200


@pytest.mark.parametrize("query", ["", "?user=ann"])
@pytest.mark.parametrize("erasing", [0, 1])
async def test_an_erase_through_either_reaches_both(launch, upstream, query, erasing):
    pair = await launch(cache={"scope": "user", "ttl_seconds": 10**8})
    asked, slow = chat(user="ann"), chat("slow", user="ann")
    assert [await gateway.status_of(asked) for gateway in pair * 2] == [MISS, MISS, HIT, HIT]
    upstream.will(held := held_answer())
    in_flight = asyncio.create_task(pair[1 - erasing].post(slow))
    await held.reached.wait()
    assert (await pair[erasing].request("DELETE", f"/v1/cache{query}")).status_code == 200
    held.release.set()
    await in_flight
    assert [await gateway.status_of(asked) for gateway in pair * 2] == [MISS, MISS, HIT, HIT]
    assert await pair[1 - erasing].status_of(slow) == MISS
    assert set(upstream.salts[:3]).isdisjoint(upstream.salts[3:])


async def test_a_narrow_erase_through_a_rotating_gateway_stays_narrow(launch):
    pair = await launch()
    for gateway in pair:
        await gateway.post(chat(user="bob"))
    await pair[0].request("DELETE", "/v1/cache?user=ann")
    assert [await gateway.status_of() for gateway in pair] == [HIT, HIT]


async def test_each_gateways_assertion_verifies_by_the_keys_of_both(launch, upstream):
    pair = await launch(main={"assert_tenant": True})
    pair[0].clock.skipped = pair[0].clock.handover
    for signer in pair:
        await signer.post()
        token = upstream.received[-1].headers[ASSERTION_HEADER]
        for publisher in pair:
            keys = jwt.PyJWKSet.from_dict((await publisher.http.get("/.well-known/jwks.json")).json())
            assert jwt.decode(token, keys[jwt.get_unverified_header(token)["kid"]], audience="main")["tenant"] == "a"
