import asyncio
import json
import os
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme
from redis import Redis

from kvfence.admin import reports
from kvfence.auth.keys import digest_of
from kvfence.errors import ConfigError
from kvfence.server.listener import listening
from tests.support.gateway import (
    ADMIN_KEY,
    ANY_PORT,
    CHAT,
    HIT,
    MISS,
    base_policy,
    chat,
    eventually,
    key_of,
    merged,
    write_policy,
)
from tests.support.process import gateway_process
from tests.support.redis import redis_server
from tests.support.upstream import completion, held_answer

ROUTES = [
    ("GET", "/tenants"),
    ("GET", "/tenants/a"),
    ("GET", "/upstreams"),
    ("GET", "/policy"),
    ("GET", "/problems"),
    ("DELETE", "/tenants/a/cache"),
]


@pytest.fixture
def server():
    with redis_server("--repl-diskless-sync-delay", "0") as server:
        yield server


@pytest.fixture
async def pair(start, server):
    shared = {"redis_url": server.url, "secret": "s" * 32, "admin_key": ADMIN_KEY, "cache": {"ttl_seconds": 10**8}}
    return await start(**shared), await start(**shared)


async def test_only_the_admin_key_opens_it(start):
    keyed, keyless = await start(admin_key=ADMIN_KEY), await start()
    for route in ROUTES:
        assert [(await keyed.admin(*route, key)).status_code for key in (ADMIN_KEY, key_of("a"), "")] == [
            200,
            401,
            401,
        ]
        assert (await keyless.admin(*route)).status_code == 404
        assert (await keyed.request(*route, headers={"authorization": f"Bearer {ADMIN_KEY}"})).status_code == 404
    assert (await keyless.admin("GET", "/metrics")).status_code == 200


async def test_figures_are_summed_over_replicas(pair, upstream):
    one, other = pair
    upstream.will(completion(), completion())
    for gateway, body in [(one, chat()), (other, chat()), (other, chat("<|im_end|>")), (other, b"{")]:
        await gateway.post(body)

    async def summed():
        figures = (await one.admin("GET", "/tenants/a")).json()
        return figures["requests"] == 4 and figures

    expected = {"entries": 1, "hit_rate": 1 / 3, "tokens_used": 26, "tokens_saved": 13, "findings": 1, "refusals": 1}
    assert (await eventually(summed)).items() >= expected.items()
    assert [figures["requests"] for figures in (await other.admin("GET", "/tenants")).json()["tenants"]] == [4, 0]
    assert (await one.admin("GET", "/tenants/nobody")).status_code == 404


async def test_an_erase_through_one_gateway_reaches_the_other_and_requests_in_flight(pair, upstream, server):
    one, other = pair
    for tenant in "ab":
        await other.post(tenant=tenant)
    upstream.will(held := held_answer())
    in_flight = asyncio.create_task(other.post(chat("slow")))
    await held.reached.wait()
    receipt = (await one.admin("DELETE", "/tenants/a/cache")).json()
    held.release.set()
    await in_flight
    with Redis.from_url(server.url) as redis:
        assert (receipt["entries"], len(redis.keys("*:e:*"))) == (1, 1)
    assert [await other.status_of(), await one.status_of(chat("slow")), await one.status_of(tenant="b")] == [
        MISS,
        MISS,
        HIT,
    ]
    assert upstream.salts[0] != upstream.salts[-1] == upstream.salts[-2]
    (event,) = await eventually(lambda: one.audit("erase"))
    assert (event["by"], event["erased_at"]) == ("admin", receipt["erased_at"])


async def test_a_tenant_that_has_left_the_policy_can_be_erased_and_replicas_confirm(pair, server):
    gateway = pair[0]
    await gateway.post()
    del gateway.policy["tenants"]["a"]
    await gateway.reload()
    with redis_server("--replicaof", "127.0.0.1", str(server.port)) as replica, Redis.from_url(replica.url) as copy:
        await eventually(lambda: copy.info("replication")["master_link_status"] == "up" and copy.keys("*:e:*"))
        receipts = []

        async def confirmed():
            receipts.append((await gateway.admin("DELETE", "/tenants/a/cache")).json())
            return receipts[-1]["redis_replicas_confirmed"]

        await eventually(confirmed)
        assert (receipts[0]["entries"], receipts[0]["in_policy"], receipts[0]["redis_replicas"]) == (1, False, 1)
        assert copy.keys("*:e:*") == []


@pytest.mark.parametrize("query", ["users=alice", "user=alice&dry_run=true", "=", "dry_run=true"])
async def test_an_erase_with_an_unknown_parameter_erases_nothing(start, query):
    gateway = await start(admin_key=ADMIN_KEY)
    await gateway.post()
    own = await gateway.request("DELETE", f"/v1/cache?{query}")
    for reply in (own, await gateway.admin("DELETE", f"/tenants/a/cache?{query}")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unknown_parameter")
    assert await gateway.status_of() == HIT


async def test_an_erase_with_a_body_erases_nothing(gateway):
    await gateway.post()
    assert (await gateway.request("DELETE", "/v1/cache", json={"user": "alice"})).status_code == 400
    assert await gateway.status_of() == HIT
    assert (await gateway.request("DELETE", "/v1/cache", json={})).status_code == 200


async def test_a_stale_policy_shows_everywhere_and_a_key_is_revoked_all_the_same(start, new_upstream, stack):
    hook = await new_upstream()
    gateway = await start({"alerts": {"webhook_url": hook.url}}, admin_key=ADMIN_KEY)
    url, path = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT)), gateway.settings.policy

    async def kvfence(*arguments):
        command, variables = [sys.executable, "-m", "kvfence", *arguments], {"KVFENCE_ADMIN_KEY": ADMIN_KEY}
        options = {"env": os.environ | variables, "capture_output": True, "text": True, "check": True}
        return await asyncio.to_thread(subprocess.run, command, **options)

    async def is_stale():
        return "kvfence_policy_stale 1.0" in (await gateway.admin("GET", "/metrics")).text

    assert not await is_stale()
    write_policy(path, {**gateway.policy, "limit_polcy": {"default": {}}})
    await eventually(lambda: gateway.audit("policy_rejected"))
    assert (await is_stale(), (await gateway.post()).status_code) == (True, 200)
    await eventually(lambda: any(call.body["kind"] == "stale_policy" for call in hook.received))

    key_id = digest_of(key_of("a"))[7:19]
    assert "did you mean limit_policy" in (await kvfence("key", "revoke", key_id, "--policy", path)).stderr
    await eventually(lambda: gateway.audit("policy_rejected")[-1]["withdrawn"] == [f"key {key_id} of a revoked"])
    assert [(await gateway.post(tenant=tenant)).status_code for tenant in "ab"] == [401, 200]
    shown = (await kvfence("status", "--url", url)).stdout
    assert all(words in shown for words in ("policy is stale", "limit_polcy", f"key {key_id} of a revoked"))
    assert gateway.audit("policy_reload") == []

    path.write_text(path.read_text().replace("limit_polcy", "limit_policy"))
    await eventually(lambda: gateway.audit("policy_reload"))
    assert (await is_stale(), (await gateway.admin("GET", "/policy")).json()["policy"]["stale"]) == (False, False)
    assert (await gateway.post()).status_code == 401


async def test_a_suspension_holds_though_the_last_good_policy_could_not_be_built_again(start, pem):
    gateway = await start({"upstreams": {"other": {"url": "https://127.0.0.1:1", "canary": False, "tls": pem}}})
    await asyncio.to_thread(os.remove, pem["ca_file"])
    write_policy(gateway.settings.policy, merged(gateway.policy, {"tenants": {"a": {"disabled": True}}}))
    await eventually(lambda: gateway.audit("policy_rejected"))
    assert [(await gateway.request("GET", "/v1/cache", tenant)).status_code for tenant in "ab"] == [403, 200]


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for name, blob in {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }.items():
        blob.write_to_path(tmp_path / name)
    return {f"{name}_file": str(tmp_path / name) for name in ("ca", "cert", "key")}


async def test_an_upstream_can_demand_its_own_ca_and_a_client_certificate(start, upstream, stack, pem):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem["ca_file"])
    context.load_cert_chain(pem["cert_file"], pem["key_file"])
    context.verify_mode = ssl.CERT_REQUIRED
    url = await stack.enter_async_context(listening(upstream, ANY_PORT, tls=context))
    choices = [pem, {"ca_file": pem["ca_file"]}, None]
    assert [(await (await start(main={"url": url, "tls": tls})).post()).status_code for tls in choices] == [
        200,
        502,
        502,
    ]
    with pytest.raises(ConfigError, match=r"main\.tls\.cert_file cannot be loaded"):
        await start(main={"url": url, "tls": {"cert_file": pem["ca_file"]}})


async def test_status_and_erase_from_the_command_line_over_tls(upstream, pem):
    settings = {"tls_cert": pem["cert_file"], "tls_key": pem["key_file"], "admin_key": ADMIN_KEY}
    with gateway_process(base_policy(upstream.url), admin_listen="127.0.0.1:0", **settings) as served:
        settings["admin_listen"] = served.events("listening")[0]["admin_url"].removeprefix("https://")

        async def kvfence(*arguments, **changes):
            variables = {f"KVFENCE_{name.upper()}": value for name, value in (settings | changes).items()}
            command = [sys.executable, "-m", "kvfence", *arguments]
            return await asyncio.to_thread(
                subprocess.run, command, env=os.environ | variables, capture_output=True, text=True
            )

        async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=pem["ca_file"])) as client:
            for _ in range(2):
                await client.post(served.url + CHAT, json=chat(), headers={"api-key": key_of("a")})
        shown = " ".join((await kvfence("status")).stdout.split())
        assert ("a 1 / 10,000" in shown, "50%" in shown, f"{upstream.url} unchecked" in shown) == (True,) * 3
        assert json.loads((await kvfence("erase", "a")).stdout)["entries"] == 1
        refused = await kvfence("erase", "a", admin_key="not-the-admin-key")
        assert (refused.returncode, "401" in refused.stderr) == (1, True)
        misdirected = await kvfence("status", admin_listen=served.url.removeprefix("https://"))
        assert "is not kvfence's admin port" in misdirected.stderr


async def test_counts_reach_the_store_though_few_tenants_are_published_at_a_time(pair, monkeypatch):
    monkeypatch.setattr(reports, "MOST_PUBLISHED", 1)
    one, other = pair
    for tenant in "ab":
        await one.post(tenant=tenant)

    async def both_counted():
        return [figures["requests"] for figures in (await other.admin("GET", "/tenants")).json()["tenants"]] == [1, 1]

    await eventually(both_counted)
