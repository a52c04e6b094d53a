"""The console while a store is away, and across gateways, with each kind of store."""

import asyncio
import secrets

import pytest

from kvfence.admin import notes
from kvfence.registry import follower, receipts
from tests.support.admin import sign_up
from tests.support.console import act, form_on, forms_in, send, text_of
from tests.support.gateway import ADMIN_KEY, eventually
from tests.support.postgresql import postgres_server
from tests.support.redis import kill, redis_server

TENANT = "/console/tenant?id=acme"


@pytest.fixture
def alike(start):
    """Starts gateways that share a secret, and whichever stores are given."""
    secret = secrets.token_hex(32)
    return lambda **stores: start(secret=secret, admin_key=ADMIN_KEY, **stores)


@pytest.fixture(params=["sqlite", "postgresql", "redis"])
def one_store(request, tmp_path):
    if request.param == "redis":
        return {"redis_url": request.getfixturevalue("redis_url")}
    if request.param == "sqlite":
        return {"database_url": f"sqlite:///{tmp_path}/kvfence.db"}
    return {"database_url": request.getfixturevalue("postgres").new_database()}


async def with_cookies_of(browser, visit, gateway):
    copy = await visit(gateway, "")
    copy.cookies = dict(browser.cookies)
    return copy


async def is_signed_in(browser):
    return (await browser.get("/console/tenants")).status_code == 200


async def test_a_form_acts_once_and_a_session_ends_on_every_gateway(alike, visit, one_store):
    first, second = await alike(**one_store), await alike(**one_store)
    here = await visit(first)
    there = await with_cookies_of(here, visit, second)
    await first.post()
    form = forms_in(await send(here, await form_on(here, "/console/tenant?id=a", "erase") | {"what": "tenant"}))[0]
    await asyncio.gather(*(send(browser, form) for browser in (here, there) * 3))
    assert {"Erased a" in text_of(await send(browser, form)) for browser in (here, there)} == {True}
    await eventually(lambda: first.audit("erase") + second.audit("erase"))
    assert len(first.audit("erase") + second.audit("erase")) == 1

    copies = [await with_cookies_of(here, visit, gateway) for gateway in (first, second, await alike(**one_store))]
    assert [await is_signed_in(copy) for copy in copies] == [True] * 3
    await there.post("/console/sign-out")
    assert [await is_signed_in(copy) for copy in copies] == [False] * 3
    assert "Sign in" in text_of(await act(copies[2], action="add", id="acme"))


async def test_with_no_store_a_session_ends_with_its_process(alike, visit):
    browser = await visit(await alike())
    restarted = await with_cookies_of(browser, visit, await alike())
    assert (await is_signed_in(browser), await is_signed_in(restarted)) == (True, False)


async def test_a_gateway_shows_anothers_write_without_waiting_for_its_poll(alike, visit, database_url, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 1000)
    monkeypatch.setattr(follower, "SILENT_SECONDS", 1000)
    first, second = await alike(database_url=database_url), await alike(database_url=database_url)
    here = await visit(first)
    there = await with_cookies_of(here, visit, second)
    added = await here.post("/console/action", data=await form_on(here, "/console/tenants", "add") | {"id": "acme"})
    assert "Added at" in text_of(await there.get(added.headers["location"], follow_redirects=True))
    await first.admin("PATCH", "/tenants/acme", json={"disabled": True})
    assert (await second.admin("GET", "/tenants/acme")).json()["disabled"]


async def test_a_keys_old_form_does_not_give_back_a_right(alike, visit, tmp_path):
    gateway = await alike(database_url=f"sqlite:///{tmp_path}/kvfence.db")
    await sign_up(gateway, "acme")
    key_id = (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"][0]["id"]
    browser = await visit(gateway)
    form = await form_on(browser, f"/console/key?id=acme&key={key_id}", "rights")
    await gateway.admin("PATCH", f"/tenants/acme/keys/{key_id}", json={"models": []})
    assert "The key has changed" in text_of(await send(browser, form | {"name": "ci"}))
    form = await form_on(browser, f"/console/key?id=acme&key={key_id}", "rights")
    await send(browser, form | {"name": "ci", "models": "none"})
    (key,) = (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"]
    assert (key["name"], key["models"]) == ("ci", [])
    for typed, models in [("", None), ("a, b", ["a", "b"]), (",", ["a", "b"]), ("none", [])]:
        await send(browser, await form_on(browser, f"/console/key?id=acme&key={key_id}", "rights") | {"models": typed})
        assert (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"][0]["models"] == models
    assert "has this name already" in text_of(await act(browser, action="add", id="acme"))
    assert "This is reserved" in text_of(await browser.get("/console/usage?tenant=default"))
    await eventually(lambda: [event for event in gateway.audit("admin") if event["route"] == "/console/usage"])
    assert gateway.audit("tenant_changed") == []


async def test_a_store_that_missed_a_sign_out_is_told_later(alike, visit, stack, tmp_path, monkeypatch):
    monkeypatch.setattr(notes, "RETRY_SECONDS", 0.05)
    database = {"database_url": f"sqlite:///{tmp_path}/kvfence.db"}
    gateway = await alike(**database, redis_url=stack.enter_context(redis_server()).url)
    browser = await visit(gateway)
    without_redis = await with_cookies_of(browser, visit, await alike(**database))
    with monkeypatch.context() as outage:
        outage.setattr(follower.RosterFollower, "is_up", False)
        await browser.post("/console/sign-out")
    await eventually(lambda: not gateway.app.console.sessions.notes._owed)
    assert not await is_signed_in(without_redis)


async def test_a_sign_out_that_one_store_is_owed_keeps_no_later_one_from_the_other(
    alike, visit, redis_url, tmp_path, monkeypatch
):
    async def away(*args, **options):
        return None

    monkeypatch.setattr(notes, "RETRY_SECONDS", 0.05)
    gateway = await alike(database_url=f"sqlite:///{tmp_path}/kvfence.db", redis_url=redis_url)
    earlier, later = await visit(gateway), await visit(gateway)
    without_database = await with_cookies_of(later, visit, await alike(redis_url=redis_url))
    assert await is_signed_in(without_database)
    monkeypatch.setattr(gateway.app.registry, "notice", away)
    await earlier.post("/console/sign-out")
    with monkeypatch.context() as outage:
        outage.setattr(gateway.app._store, "notice", away)
        await later.post("/console/sign-out")

    async def is_signed_out():
        return not await is_signed_in(without_database)

    await eventually(is_signed_out)


async def test_a_gateway_that_lags_removes_no_later_holder_of_the_name(alike, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 1000)
    stores = {"database_url": f"sqlite:///{tmp_path}/kvfence.db", "redis_url": redis_url}
    first, second = await alike(**stores), await alike(**stores)
    await second.admin("PUT", "/tenants/acme", json={})
    await first.admin("DELETE", "/tenants/acme")
    await first.admin("PUT", "/tenants/acme", json={})
    monkeypatch.setattr(second.app.registry, "catch_up", lambda: asyncio.sleep(0))
    assert (await second.admin("DELETE", "/tenants/acme")).json()["error"]["code"] == "tenant_replaced"
    assert (await first.admin("GET", "/tenants/acme")).status_code == 200


async def test_a_gateway_that_lags_does_not_call_a_new_tenant_removed(alike, visit, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 1000)
    stores = {"database_url": f"sqlite:///{tmp_path}/kvfence.db", "redis_url": redis_url}
    first, second = await alike(**stores), await alike(**stores)
    here = await visit(first)
    there = await with_cookies_of(here, visit, second)
    monkeypatch.setattr(second.app.registry.follower, "catch_up", lambda: None)
    added = await here.post("/console/action", data=await form_on(here, "/console/tenants", "add") | {"id": "acme"})
    assert "Its result will show here" in text_of(await there.get(added.headers["location"]))


async def test_the_console_works_and_signs_out_while_the_database_is_away(alike, visit, redis_url):
    with postgres_server() as postgres:
        stores = {"database_url": postgres.new_database(), "redis_url": redis_url}
        first, second = await alike(**stores), await alike(**stores)
        await sign_up(first, "acme")
        here = await visit(first)
        there = await with_cookies_of(here, visit, second)
        assert await is_signed_in(there)
    await eventually(lambda: not (first.app.registry.follower.is_up or second.app.registry.follower.is_up))
    assert "The database does not answer" in text_of(await there.get(TENANT))
    failed = await act(here, action="issue", id="acme", name="typed")
    assert ("cannot be reached" in failed.text, 'value="typed"' in failed.text) == (True, True)
    await here.post("/console/sign-out")
    assert not await is_signed_in(there)


async def test_a_sign_out_that_nobody_could_note_says_so(alike, visit):
    with redis_server() as server:
        browser = await visit(await alike(redis_url=server.url))
    assert "could work again" in text_of(await browser.post("/console/sign-out", follow_redirects=True))


async def test_receipts_are_paged_and_bounded_and_a_tenant_cannot_push_out_the_operators(
    alike, database_url, monkeypatch
):
    monkeypatch.setattr(receipts, "MAX_RECEIPTS", 2)
    gateway = await alike(database_url=database_url)
    await gateway.post()
    by_operator = (await gateway.admin("DELETE", "/tenants/a/cache")).json()
    own = [(await gateway.request("DELETE", "/v1/cache?user=ann", tenant)).headers["x-request-id"] for tenant in "aaab"]
    del by_operator["in_policy"]
    first = (await gateway.admin("GET", "/erasures?tenant=a&limit=2")).json()
    last = (await gateway.admin("GET", f"/erasures?tenant=a&after={first['next']}")).json()
    assert [one["by"] for one in first["erasures"] + last["erasures"]] == [own[2], own[1], "admin"]
    assert (last["erasures"][0].items() >= by_operator.items(), by_operator["entries"], last["next"]) == (True, 1, None)
    assert "ann" not in str(first)


async def test_only_a_whole_erase_of_the_same_tenant_settles_an_owed_one(alike, visit, stack, database_url):
    server = stack.enter_context(redis_server())
    gateway = await alike(database_url=database_url, redis_url=server.url)
    browser = await visit(gateway)
    await sign_up(gateway, "acme")
    kill(server)
    failed = await act(browser, action="remove", id="acme", confirmed=1)
    stack.enter_context(redis_server(port=server.port))

    async def erase(path):
        return (await gateway.admin("DELETE", path)).is_success

    await eventually(lambda: erase("/tenants/acme/cache?user=ann"))
    offered = await form_on(browser, "/console/erasures", "remove")
    await sign_up(gateway, "acme")
    await eventually(lambda: erase("/tenants/acme/cache"))
    *later, owed = (await gateway.admin("GET", "/erasures")).json()["erasures"]
    assert (owed["owed"], owed["erased"], owed["by"], owed.keys() - later[0].keys()) == (True, [], "admin", {"owed"})
    assert later[0].keys() <= owed.keys()
    for page in (await browser.get("/console/erasures"), await browser.get(failed.url)):
        assert ("cannot be run again" in page.text, "tenant remove" in page.text, forms_in(page)) == (True, False, [])
    await send(browser, offered)
    assert (await gateway.admin("GET", "/tenants/acme")).is_success
