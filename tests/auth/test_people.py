"""Who shares with whom, under the default scope and as coding agents name their users."""

import json

import pytest

from kvfence.apis.messages.users import names_in
from tests.auth.test_tokens import ISSUER, bearer, published, token
from tests.support.gateway import HIT, MISS, chat, eventually

LONG = {"ttl_seconds": 10**8}


@pytest.fixture
def with_tokens(start, tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps(published("old")))
    policy = {"jwt": [{"issuer": ISSUER, "audience": "kvfence", "jwks_file": str(keys)}]}
    return lambda **cache: start(policy, cache=LONG | cache, database_url=f"sqlite:///{tmp_path}/db")


def claude_code(session, device="laptop", account="", **more):
    return json.dumps({"device_id": device, "account_uuid": account, "session_id": session, **more})


@pytest.mark.parametrize("cache", [{}, {"scope": "tenant"}], ids=str)
async def test_people_with_tokens_share_nothing_unless_the_policy_says_so(with_tokens, upstream, cache):
    gateway, apart = await with_tokens(**cache), not cache
    callers = [{}, *(bearer(token(sub=name)) for name in (None, "ann", "bob", "ann"))]
    replies = [await gateway.post(chat(user=str(n)), headers=headers) for n, headers in enumerate(callers)]
    assert [reply.headers["cache-status"] for reply in replies] == [MISS, HIT, *[MISS if apart else HIT] * 2, HIT]
    assert len(set(upstream.salts)) == (3 if apart else 1)
    scopes = [(await gateway.record_of(reply))["scope"] for reply in replies[1:3]]
    assert scopes == ["tenant", "user" if apart else "tenant"]
    for path, for_tokens in (("/v1/usage", 200), ("/v1/cache", 403)):
        statuses = [(await gateway.request("GET", path, headers=headers)).status_code for headers in callers[:3]]
        assert statuses == [200, for_tokens, for_tokens]


async def test_a_token_reads_only_its_own_usage_and_erases_only_its_own_user(with_tokens):
    gateway = await with_tokens(scope="tenant")
    callers = [{}, *(bearer(token(sub=name)) for name in (None, "ann", "bob"))]
    for headers in callers:
        await gateway.post(chat(user="ann"), headers=headers)

    async def people(headers):
        return [row["user"] for row in (await gateway.request("GET", "/v1/usage", headers=headers)).json()["data"]]

    async def is_saved():
        return len(await people({})) == 4

    await eventually(is_saved)
    assert [await people(headers) for headers in callers[1:]] == [[None], ["ann"], ["bob"]]
    erases = [await gateway.request("DELETE", "/v1/cache?user=ann", headers=headers) for headers in callers[1:]]
    assert [reply.status_code for reply in erases] == [403, 200, 403]


@pytest.mark.parametrize("subject", [None, "backend"])
async def test_nobody_can_confirm_an_erased_users_prompt(with_tokens, subject):
    gateway, headers = await with_tokens(), {"cache-control": "no-store", **bearer(token(sub=subject))}

    async def cached_tokens(user):
        reply = await gateway.post(chat("My diagnosis is private. " * 40, user=user), headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    await cached_tokens("ann")
    await gateway.request("DELETE", "/v1/cache?request_id=req_" + "0" * 24)
    assert await cached_tokens("ann")
    await gateway.request("DELETE", "/v1/cache?user=ann")
    assert not await cached_tokens("bob")
    assert await cached_tokens("bob")


async def test_claude_codes_conversations_are_one_persons_and_are_erased_together(start, upstream):
    gateway = await start(cache={"scope": "user", **LONG})

    def ask(text, user_id):
        return gateway.status_of(chat(text, max_tokens=5, metadata={"user_id": user_id}), path="/v1/messages")

    asked = [("one", claude_code("1")), ("one", claude_code("2")), ("two", claude_code("3"))]
    assert [await ask(*each) for each in asked] == [MISS, HIT, MISS]
    assert len(set(upstream.salts)) == 1
    assert await ask("one", claude_code("1", device="another")) == MISS
    assert (await gateway.request("DELETE", "/v1/cache?user=laptop")).json()["entries"] == 2


def test_only_the_conversation_is_left_out_of_a_users_name():
    assert names_in(claude_code("1", account="ann"))[:2] == ["ann", "laptop"]
    ann, again, bob = (names_in(claude_code(n, seat=seat))[0] for n, seat in (("1", "a"), ("2", "a"), ("1", "b")))
    assert ann == again != bob
    for other in ("ann", "{", "{}", '{"device_id": "x"}', '{"device_id": 1, "session_id": "1"}'):
        assert names_in(other) == [other]
