"""An erased person's name leaves the database, and stays out of it. What they used is still billed."""

from datetime import UTC, datetime, timedelta

from kvfence.registry import ledger
from kvfence.telemetry import reporter
from tests.registry.test_restore import backup_of, restore
from tests.support.admin import issue, rows_once, sign_up, usage_of
from tests.support.gateway import MISS, chat, eventually
from tests.support.holders import token_for

ANN = "annika@example.com"


async def erase(gateway, tenant, user=ANN):
    return (await gateway.admin("DELETE", f"/tenants/{tenant}/cache", params={"user": user})).json()["user_tag"]


def is_named_in(url):
    return "annika" in str(backup_of(url)).lower()


async def requests_by_user(gateway, requests, **query):
    return {row["user"]: row["requests"] for row in await rows_once(gateway, requests, group_by="user", **query)}


async def test_the_tag_takes_the_names_place_in_rows_and_keys_and_the_sums_stay(launch, database_url):
    gateway = await launch({"prices": {"m": {"prompt": "0.7", "completion": "0.3"}}})
    await sign_up(gateway, "acme")
    laptop_id, laptop = await issue(gateway, "acme", name="Annika's laptop")
    await gateway.post(chat("Before it was hers"), headers=laptop)
    await gateway.admin("PATCH", f"/tenants/acme/keys/{laptop_id}", json={"user": ANN})
    codex_id, codex = await issue(gateway, "acme", name="codex", user=ANN)
    _, bob = await issue(gateway, "acme", user="bob")
    for key in (laptop, codex, bob):
        await gateway.post(headers=key)
    await gateway.admin("DELETE", f"/keys/{codex_id}")
    before = await rows_once(gateway, 4, group_by="tenant,model")
    assert is_named_in(database_url)

    tag = await erase(gateway, "acme")
    assert not is_named_in(database_url)
    assert await usage_of(gateway, group_by="tenant,model") == before
    rows = {(row["user"], row["key_name"]) for row in await usage_of(gateway)}
    assert rows == {(None, tag), (tag, tag), (tag, "codex"), ("bob", None)}
    keys = (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"]
    assert [(key["name"], key["user"]) for key in keys if key["id"] == laptop_id] == [(tag, tag)]
    assert await gateway.status_of(headers=laptop) == MISS
    assert await requests_by_user(gateway, 5) == {None: 1, tag: 3, "bob": 1}
    assert "annika@" not in gateway.settings.audit_log.read_text()


async def test_a_late_flush_is_tagged_and_only_a_later_day_has_the_name_again(site, database_url, monkeypatch):
    monkeypatch.setattr(ledger, "FLUSH_SECONDS", 3600)

    async def use(gateway, tenant="a", days_later=0):
        class Later(datetime):
            now = staticmethod(lambda zone: datetime.now(UTC) + timedelta(days_later))

        monkeypatch.setattr(reporter, "datetime", Later)
        await gateway.record_of(await gateway.post(headers=token_for(tenant, sub=ANN)))

    async with site.gateway(database_url=database_url) as first:
        async with site.gateway(database_url=database_url) as slow:
            await use(first)
            first.app.registry.ledger.flush()
            await use(slow)
            tag = await erase(first, "a")
        assert await requests_by_user(first, 2) == {tag: 2}
        assert not is_named_in(database_url)
        own = await first.request("GET", "/v1/usage", headers=token_for("a", sub=ANN))
        assert [(row["user"], row["requests"]) for row in own.json()["data"]] == [(tag, 2)]

        await use(first, "b")
        await use(first, days_later=3)
        first.app.registry.ledger.flush()
        assert await requests_by_user(first, 3, tenant="a") == {tag: 2, ANN: 1}
        assert await erase(first, "a") == tag
        assert await requests_by_user(first, 3, tenant="a") == {tag: 3}
        assert await requests_by_user(first, 1, tenant="b") == {ANN: 1}


async def test_a_restore_does_not_bring_the_name_back(launch, database_url):
    gateway = await launch()
    await sign_up(gateway, "acme")
    await gateway.post(headers=(await issue(gateway, "acme", user=ANN))[1])
    await rows_once(gateway, 1)
    backup, tag = backup_of(database_url), await erase(gateway, "acme")
    restore(database_url, backup)
    await eventually(lambda: gateway.audit("database_restored"))
    assert not is_named_in(database_url)
    assert await requests_by_user(gateway, 1) == {tag: 1}


async def test_a_name_that_does_not_fit_is_billed_by_its_tag(site, postgres):
    async with site.gateway(database_url=postgres.new_database()) as gateway:
        names = ["a\0b", "".join(chr(0x4E00 + at * 7) for at in range(200))]
        for name in names:
            assert await gateway.status_of(headers=token_for("a", sub=name)) == MISS
        billed = await requests_by_user(gateway, 2)
        for name in names:
            own = await gateway.request("GET", "/v1/usage", headers=token_for("a", sub=name))
            assert [row["requests"] for row in own.json()["data"]] == [1]
        assert billed == {await erase(gateway, "a", name): 1 for name in names}


async def test_usage_that_goes_to_the_audit_log_names_nobody(site, sqlite_url, monkeypatch):
    monkeypatch.setattr(ledger.Ledger, "_flush_all", lambda self: True)
    async with site.gateway(database_url=sqlite_url) as gateway:
        await gateway.post(headers=token_for("a", sub=ANN))
        tag = await erase(gateway, "a")
    (event,) = gateway.audit("usage_unsaved")
    assert (event["user"], event["requests"], event["cost"]) == (tag, 1, None)
