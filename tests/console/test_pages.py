import html
import re

import pytest

from kvfence.admin import sessions
from kvfence.admin.console import tenant_list
from kvfence.admin.reasons import ADVICE
from kvfence.cache.lookup import CacheReason
from kvfence.cli.demo.engine import SimulatedEngine
from tests.support.admin import bearer
from tests.support.console import act, text_of
from tests.support.gateway import ADMIN_KEY, base_policy, chat, eventually, key_of, write_policy
from tests.support.redis import kill, redis_server


async def test_only_the_admin_key_signs_in_and_a_session_opens_only_the_console(start, visit, monkeypatch):
    gateway, other = await start(admin_key=ADMIN_KEY), await start(admin_key=ADMIN_KEY)
    for key in (key_of("a"), "", "é"):
        stranger = await visit(gateway, key)
        for method, path in [
            ("GET", ""),
            ("GET", "/tenants"),
            ("GET", "/tenant?id=a"),
            ("POST", "/action"),
            ("GET", "/x"),
        ]:
            reply = await stranger.request(method, "/console" + path, headers=bearer(key_of("a")))
            assert (stranger.welcome.status_code, reply.headers["location"][:16]) == (401, "/console/sign-in")
    browser = await visit(gateway, url="https://admin")
    assert all(flag in browser.welcome.headers["set-cookie"] for flag in ("HttpOnly", "SameSite=strict", "Secure"))
    page, cookie = (
        await browser.get("/console"),
        {"cookie": f"{gateway.app.console.sessions.cookie}={browser.cookies[gateway.app.console.sessions.cookie]}"},
    )
    assert (
        page.headers["content-security-policy"].startswith("default-src 'none'"),
        page.headers["cache-control"],
    ) == (True, "no-store")
    assert (await gateway.admin("GET", "/tenants", key="", headers=cookie)).status_code == 401
    assert (await other.admin("GET", "/console", headers=cookie)).status_code == 303
    assert (
        await stranger.get("/console/sign-in", params={"token": browser.cookies[gateway.app.console.sessions.cookie]})
    ).status_code == 401
    assert (await act(browser, action="erase", id="a", what="tenant", confirmed=1, form_token="0")).status_code == 403
    monkeypatch.setattr(sessions, "SESSION_SECONDS", -1)
    assert (await stranger.get(gateway.app.console.sign_in.link())).status_code == 401
    assert "KVFENCE_ADMIN_KEY" in (await visit(await start(), "")).welcome.text


@pytest.mark.parametrize(
    ("main", "honours_salt", "states"),
    [
        ({"canary": True}, True, "proven fenced fenced shared"),
        ({"canary": True}, False, "leaking fenced fenced shared"),
        ({"canary": False}, True, "unchecked unchecked unchecked shared"),
        ({"canary": False, "dedicated_to": "a"}, True, "dedicated dedicated dedicated dedicated"),
        ({"canary": True, "dedicated_to": "a"}, False, "leaking dedicated dedicated dedicated"),
    ],
)
async def test_each_channel_has_its_state_and_a_remedy_where_it_is_not_proven(
    start, visit, upstream, main, honours_salt, states
):
    upstream.engine.honours_salt = honours_salt
    gateway = await start(main={"engine": "vllm", **main}, admin_key=ADMIN_KEY)
    await eventually(lambda: not main["canary"] or gateway.new_verdicts())
    channels = (await gateway.admin("GET", "/upstreams")).json()["upstreams"][0]["replicas"][0]["channels"]
    assert [one["state"] for one in channels] == states.split()
    text = text_of(await (await visit(gateway)).get("/console"))
    for one in channels:
        assert (bool(one["proven_at"]), bool(one["remedy"])) == (
            one["state"] == "proven",
            one["state"] not in ("proven", "dedicated"),
        )
        assert f"{one['state']} {one['fence']}" in text
    assert ("leaks between tenants" in text) == (not honours_salt)


async def test_a_stale_policy_a_lost_store_and_dropped_records_head_every_page(start, visit):
    with redis_server() as server:
        gateway = await start(admin_key=ADMIN_KEY, redis_url=server.url)
        kill(server)
    await gateway.post()
    write_policy(gateway.settings.policy, {**gateway.policy, "<b>": {}})
    await eventually(lambda: gateway.audit("policy_rejected"))
    gateway.app._reporter.audit.event("too_large", text="x" * 2**25)
    browser = await visit(gateway)
    for path in ("", "/tenants", "/tenants?sort=hit_rate", "/tenant?id=a"):
        reply = await browser.get("/console" + path)
        top = reply.text.partition('<section class="card"')[0]
        assert [words in top for words in ("policy is stale", "Redis does not", "were dropped", "<b>")] == [
            True
        ] * 3 + [False]
        assert reply.status_code == 200


async def test_without_a_database_it_says_what_needs_one_and_erases_all_the_same(start, visit):
    gateway = await start({"cache_policy": {"a": {"max_entries": 5}}}, cache={"ttl_seconds": 77}, admin_key=ADMIN_KEY)
    await gateway.post()
    browser = await visit(gateway)
    assert "all need a database" in text_of(await browser.get("/console/tenants"))
    text = text_of(await browser.get("/console/tenant?id=a"))
    expected = ["need a database", "max_entries 5 tenant", "ttl_seconds 77 default", "eviction lru built in", "1 of 5"]
    assert [words for words in expected if words not in text] == []
    assert (await act(browser, action="add", id="c")).status_code == 501
    for unclear in ({"what": "user"}, {}, {"what": "request_id", "target": "x"}):
        assert (await act(browser, action="erase", id="a", confirmed=1, **unclear)).status_code == 400
    assert "Entries deleted 1" in text_of(await act(browser, action="erase", id="a", what="tenant", confirmed=1))
    assert [(await browser.get(f"/console/{path}")).status_code for path in ("tenant?id=x", "x", "tenants?page=x")] == [
        404,
        404,
        400,
    ]


async def test_the_list_is_searched_sorted_and_paged_and_agrees_with_the_api(start, visit, upstream, monkeypatch):
    monkeypatch.setattr(tenant_list, "PAGE_SIZE", 2)
    gateway = await start(base_policy(upstream.url, ("a", "b", "Cab", "d")), admin_key=ADMIN_KEY)
    for tenant, body in [("d", chat())] * 2 + [("b", chat())] * 2 + [("b", chat(temperature=1))] * 2:
        await gateway.post(body, tenant)
    browser = await visit(gateway)

    async def names(path):
        reply = await browser.get(path)
        following = re.search(r'href="([^"]+)" rel="next"', reply.text)
        return re.findall(r"<bdi>(.*?)</bdi>", reply.text) + (
            await names(html.unescape(following[1])) if following else []
        )

    assert await names("/console/tenants") == ["a", "b", "Cab", "d"]
    assert await names("/console/tenants?q=B&order=desc") == ["Cab", "b"]
    assert (await names("/console/tenants?sort=hit_rate&order=desc"))[:2] == ["d", "b"]
    assert await names("/console/tenants?sort=requests&order=desc") == ["b", "d", "Cab", "a"]
    assert "No tenant matches" in (await browser.get("/console/tenants?q=zzz")).text
    assert (await gateway.admin("GET", "/tenants/b")).json()["hit_rate"] == 0.25
    assert "b – 4 25%" in text_of(await browser.get("/console/tenants"))


def test_every_reason_has_advice():
    assert set(CacheReason) <= ADVICE.keys()


async def test_a_leak_on_any_route_shows_and_a_shared_url_is_not_dedicated(start, upstream):
    own = {"own": {"url": upstream.url, "dedicated_to": "b"}}
    gateway = await start({"upstreams": own}, main={"canary": True}, admin_key=ADMIN_KEY)
    await gateway.ready()
    upstream.pages["/v1/embeddings"] = SimulatedEngine(honours_salt=False, any_model=True)
    for tenant in "ab":
        assert (await gateway.post({"model": "m", "input": "Hi"}, tenant, "/v1/embeddings")).status_code == 503
    upstreams = (await gateway.admin("GET", "/upstreams")).json()["upstreams"]
    prefixes = {one["upstream"]: one["replicas"][0]["channels"][0] for one in upstreams}
    assert (prefixes["main"]["state"], prefixes["own"]["state"]) == ("leaking", "leaking")
    assert "/v1/embeddings" in prefixes["main"]["remedy"]
    assert "leaks between tenants" in (await gateway.admin("GET", "/problems")).text
