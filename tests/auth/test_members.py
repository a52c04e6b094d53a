"""What a member's erase of itself reaches, and what it must leave alone."""

import json

import pytest

from tests.auth.test_tokens import ISSUER, bearer, published, token
from tests.support.admin import issue, rows_once, sign_up
from tests.support.gateway import ADMIN_KEY, HIT, MISS, chat

LONG = {"ttl_seconds": 10**8}
PARTNER = "https://partner.example"


@pytest.fixture
def launch(start, tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps(published("old")))

    def launch(issuers=(ISSUER,), scope="auto", **more):
        policy = {"jwt": [{"issuer": one, "audience": "kvfence", "jwks_file": str(keys)} for one in issuers]}
        database_url = f"sqlite:///{tmp_path}/db"
        return start(policy, cache=LONG | {"scope": scope}, database_url=database_url, admin_key=ADMIN_KEY, **more)

    return launch


def erase(gateway, user, headers):
    return gateway.request("DELETE", f"/v1/cache?user={user}", headers=headers)


async def test_a_members_erase_renames_nothing_and_a_later_erase_covers_the_tag(launch):
    gateway = await launch()
    await sign_up(gateway, "acme")
    _, ann = await issue(gateway, "acme", name="ann-laptop", user="ann")
    for requests in (1, 2):
        assert await gateway.status_of(headers=ann) == MISS
        assert (await erase(gateway, "ann", ann)).json()["entries"] == 1
        assert [(row["user"], row["key_name"]) for row in await rows_once(gateway, requests)] == [("ann", "ann-laptop")]

    tag = (await gateway.admin("DELETE", "/tenants/acme/cache?user=ann")).json()["user_tag"]
    assert tag in [key["user"] for key in (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"]]
    assert [await gateway.status_of(headers=ann) for _ in range(2)] == [MISS, HIT]
    assert (await gateway.admin("DELETE", "/tenants/acme/cache?user=ann")).json()["entries"] == 1
    assert await gateway.status_of(headers=ann) == MISS
    assert (await erase(gateway, "ann", ann)).json()["entries"] == 1


async def test_a_token_does_not_reach_its_namesake_at_another_issuer(launch):
    gateway = await launch([ISSUER, PARTNER])
    one, other = bearer(token(sub="1001")), bearer(token(sub="1001", iss=PARTNER))
    await gateway.post(headers=one)
    for reply in (await gateway.request("GET", "/v1/usage", headers=other), await erase(gateway, "1001", other)):
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "end_user_token")
    assert await gateway.status_of(headers=one) == HIT
    assert (await erase(gateway, "1001", {})).json()["entries"] == 1


@pytest.mark.parametrize("scope", ["auto", "user"])
async def test_a_members_erase_changes_only_its_own_salt(launch, upstream, scope):
    gateway = await launch(scope=scope)
    callers = [bearer(token(sub="ann")), bearer(token(sub="bob")), {}]

    async def salts(text):
        for headers in callers:
            await gateway.post(chat(text, user="cy"), headers=headers)
        return upstream.salts[-3:]

    before = await salts("First")
    for text in ("Second", "Third"):
        await erase(gateway, "ann", callers[0])
        after = await salts(text)
        assert [old == new for old, new in zip(before, after, strict=True)] == [False, True, True]
        before = after


async def test_members_change_a_shared_salt_once_an_hour(launch, upstream, monkeypatch):
    gateway = await launch(scope="tenant")
    ann, bob = bearer(token(sub="ann")), bearer(token(sub="bob"))
    await gateway.post(chat("First"))
    assert (await erase(gateway, "ann", ann)).status_code == 200
    await gateway.post(chat("Second"))
    refusal = await erase(gateway, "bob", bob)
    assert refusal.status_code == 429
    assert 3000 < int(refusal.headers["retry-after"]) <= 3601
    await gateway.post(chat("Third"))
    assert upstream.salts[-3] != upstream.salts[-2] == upstream.salts[-1]
    assert (await erase(gateway, "bob", {})).status_code == 200
    monkeypatch.setattr("kvfence.cache.erasing.MEMBERS_WAIT_SECONDS", -1)
    assert (await erase(gateway, "bob", bob)).status_code == 200
