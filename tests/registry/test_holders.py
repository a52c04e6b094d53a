"""A name is not an identity, and a file displaces nobody."""

import socket
import time

from kvfence.auth.keys import digest_of
from kvfence.cli.tables import print_usage
from kvfence.server.listener import listening
from tests.support.admin import kvfence, sign_up, usage_of
from tests.support.gateway import ANY_PORT, HIT, MISS, chat, eventually, key_of
from tests.support.holders import code_of, token_for


async def test_a_token_and_a_bill_are_for_one_holder_of_a_name(site, sqlite_url, capsys):
    async with site.gateway(database_url=sqlite_url) as gateway:
        await sign_up(gateway, "acme")
        tokens = [token_for("acme"), token_for("acme", iat=None), token_for("acme", iat=time.time() - 60)]
        assert [await code_of(gateway, token) for token in tokens] == [200, 200, 401]
        await gateway.admin("DELETE", "/tenants/acme")
        await sign_up(gateway, "acme")
        assert [await code_of(gateway, token) for token in (*tokens, token_for("acme"))] == [401, 401, 401, 200]
        assert (await gateway.request("GET", "/v1/usage", headers=tokens[0])).status_code == 401

        async def all_rows():
            rows = await usage_of(gateway)
            return sum(row["requests"] for row in rows) == 3 and rows

        await eventually(all_rows)
        totals = await usage_of(gateway, group_by="tenant")
    capsys.readouterr()
    print_usage(totals, ["tenant"])
    assert sorted(line.split()[-7] for line in capsys.readouterr().out.splitlines() if "acme" in line) == ["1", "2"]


async def test_a_files_tenant_that_returns_across_restarts_inherits_nothing(site, database_url, redis_url):
    shared = {"database_url": database_url, "redis_url": redis_url, "limits": {"tokens_per_month": 1000}}

    async def month_of(gateway, name):
        return (await gateway.app._reports.month_spend(gateway.app.policy.current.directory.find(name))).tokens

    async with site.gateway("ab", **shared) as gateway:
        old_token = token_for("a")
        assert [await gateway.status_of(), await gateway.status_of(tenant="b")] == [MISS, MISS]
    async with site.gateway("b", **shared):
        pass
    async with site.gateway("ab", **shared) as gateway:
        assert (await gateway.request("GET", "/v1/usage")).json() == {"data": []}
        assert (await month_of(gateway, "a"), await month_of(gateway, "b") > 0) == (0, True)
        assert [await gateway.status_of(), await gateway.status_of(tenant="b")] == [MISS, HIT]
        assert [await code_of(gateway, old_token), await code_of(gateway, token_for("a"))] == [401, 200]


async def test_gateways_that_see_a_tenant_leave_and_return_at_different_times_agree(site, sqlite_url, redis_url):
    shared = {"database_url": sqlite_url, "redis_url": redis_url}
    async with site.gateway(**shared) as quick, site.gateway(**shared) as slow:

        async def incarnations():
            for gateway in (quick, slow):
                gateway.app.registry.follower.catch_up()
            return [(await gateway.admin("GET", "/tenants/a")).json().get("incarnation") for gateway in (quick, slow)]

        await quick.post()
        entry = quick.policy["tenants"].pop("a")
        await quick.reload()
        assert (await incarnations(), await slow.status_of()) == ([None, ""], HIT)
        await quick.reload(tenants={"a": entry})
        assert len(set(await incarnations()) - {None, ""}) == 1
        assert [await slow.status_of(), await quick.status_of()] == [MISS, HIT]


async def test_without_a_database_a_name_seen_to_return_refuses_older_tokens(site):
    async with site.gateway() as gateway:
        old_token, entry = token_for("a"), gateway.policy["tenants"].pop("a")
        await gateway.reload()
        await gateway.reload(tenants={"a": entry})
        assert [await code_of(gateway, old_token), await code_of(gateway, token_for("a"))] == [401, 200]


async def test_a_start_without_the_database_guesses_no_holder_and_bills_the_right_one(site, own_postgres):
    url, token = own_postgres.new_database(), token_for("a")
    own_postgres.kill()
    async with site.gateway(database_url=url) as blind:
        assert [await blind.status_of(), await code_of(blind, token)] == [MISS, 503]
        assert (await blind.admin("DELETE", "/tenants/a/cache")).status_code == 503
        own_postgres.start()
        (row,) = await eventually(lambda: usage_of(blind))
        assert (await blind.request("GET", "/v1/usage")).json()["data"] == [row]
        assert await code_of(blind, token) == 200


async def test_a_file_never_displaces_a_live_tenant(site, sqlite_url, new_upstream):
    async with site.gateway(database_url=sqlite_url) as gateway:
        customer, private = await sign_up(gateway, "c"), await new_upstream()
        await gateway.post(headers=customer)
        dedicated = {"own": {"url": private.url, "canary": False, "dedicated_to": "c"}}
        await gateway.reload(tenants={"c": {"keys": [digest_of(key_of("c"))]}}, upstreams=dedicated)
        assert (await gateway.status_of(headers=customer), (await gateway.post(tenant="c")).status_code) == (HIT, 401)
        assert (await gateway.status_of(chat("More?"), headers=customer), private.salts) == (MISS, [])
        assert "c is ignored" in (await gateway.admin("GET", "/problems")).text
    async with site.gateway("abc", database_url=sqlite_url) as gateway:
        assert [await code_of(gateway, customer), (await gateway.post(tenant="c")).status_code] == [200, 401]
        assert (await gateway.admin("DELETE", "/tenants/c")).json()["entries"] == 1
        assert [await code_of(gateway, customer), await gateway.status_of(tenant="c")] == [401, MISS]


async def test_the_key_commands_find_a_tenant_of_the_database(site, sqlite_url, stack):
    gateway = await stack.enter_async_context(site.gateway(database_url=sqlite_url))
    customer, policy = await sign_up(gateway, "acme"), gateway.settings.policy
    (held := stack.enter_context(socket.socket())).bind(ANY_PORT)  # Nothing else can come to listen there.
    before, down = policy.read_text(), {"policy": policy, "admin_listen": f"127.0.0.1:{held.getsockname()[1]}"}
    for known, words in [({"database_url": sqlite_url}, "is a tenant of the database"), ({}, "whether it exists")]:
        done = await kvfence("key", "new", "acme", **down, **known)
        assert (done.returncode, done.stdout, words in done.stderr, policy.read_text()) == (1, "", True, before)
    address = (await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT))).removeprefix("http://")
    (key,) = (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"]
    done = await kvfence("key", "revoke", key["id"], policy=policy, admin_listen=address)
    assert (done.returncode, "of acme" in done.stderr, await code_of(gateway, customer)) == (0, True, 401)
    assert (await gateway.admin("DELETE", "/keys/" + "0" * 12)).json()["error"]["code"] == "key_not_found"


async def test_an_erase_of_a_name_that_nobody_had_is_refused(site, sqlite_url, redis_url):
    async def erase(gateway, name):
        reply = await gateway.admin("DELETE", f"/tenants/{name}/cache")
        return reply.json().get("entries", reply.status_code)

    for shared in ({"redis_url": redis_url}, {"redis_url": redis_url, "database_url": sqlite_url}):
        async with site.gateway("ab", **shared) as gateway:
            await gateway.post()
        async with site.gateway("b", **shared) as gateway:
            assert [await erase(gateway, name) for name in ("typo", "typo", "a", "a", "b")] == [404, 404, 1, 0, 0]
        assert [event["tenant"] for event in gateway.audit("erase")] == ["a", "a", "b"]


async def test_a_cognito_access_token_has_its_audience_in_client_id(site):
    async with site.gateway() as gateway:
        for claims, status in [
            ({"aud": None, "client_id": "kvfence", "token_use": "access"}, 200),
            ({"aud": None, "client_id": "another app"}, 401),
            ({"aud": None, "client_id": ["kvfence"]}, 401),
            ({"aud": "billing", "client_id": "kvfence"}, 401),
            ({"aud": [], "client_id": "kvfence"}, 401),
            ({"aud": None}, 401),
        ]:
            assert await code_of(gateway, token_for("a", **claims)) == status, claims
