"""A real Chromium at the console of a gateway with two workers, on a desktop and on a phone."""

import asyncio
import csv
import re
import secrets
import shlex
import socket
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse

from kvfence.cli.demo.engine import MODEL
from kvfence.registry.database import Database
from kvfence.registry.tenants import TenantTable
from kvfence.server.listener import listening
from tests.support.admin import bearer, kvfence
from tests.support.browser import press, require_tidy
from tests.support.gateway import (
    ADMIN_KEY,
    ANY_PORT,
    CHAT,
    HIT,
    MISS,
    chat,
    eventually,
    key_of,
    merged,
    running_gateway,
    sampled,
)
from tests.support.upstream import Upstream

pytestmark = pytest.mark.asyncio(loop_scope="module")
HOSTILE = "<script>alert(1)</script>\"'><img src=x>"


@pytest.fixture
def dead_urls():
    """The ports are held, so nothing else can come to listen on them."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(5)]
        for one in held:
            one.bind(("127.0.0.1", 0))
        yield [f"http://127.0.0.1:{one.getsockname()[1]}" for one in held]


async def ask(site, headers, body=None):
    """Returns the cache's status, or that of a refusal."""
    reply = await site.public.post(CHAT, json=body or chat(), headers=headers)
    return reply.headers["cache-status"] if reply.is_success else reply.status_code


async def becomes(site, headers, *wanted):
    """Each worker learns of a change by itself."""

    async def is_so():
        return await ask(site, headers) in wanted

    await eventually(is_so)


async def new_tenant(site, name=None, key=None, **settings):
    """Returns its name and its key's headers, once it has one stored answer."""
    name = name or secrets.token_hex(4)
    assert (await site.admin.put(f"/tenants/{name}", json=settings)).status_code == 201
    headers = bearer((await site.admin.post(f"/tenants/{name}/keys", json=key or {})).json()["key"])
    await becomes(site, headers, HIT)
    return name, headers


async def cost_of(site, name, user=None):
    """Waits until the ledger has it."""

    async def billed():
        rows = (await site.admin.get("/usage", params={"tenant": name})).json()["data"]
        return next((row["cost"] for row in rows if row["user"] == user and row["prompt_tokens"]), None)

    return await eventually(billed)


async def open_tenant(page, site, name):
    await page.goto(f"{site.console}/tenant?id={name}")
    await require_tidy(page)


async def shown_soon(page, *phrases):
    """Reloads until one view has them all. A worker adds its counts to the store and the ledger within seconds."""
    deadline = time.monotonic() + 60
    while True:
        text = " ".join((await page.locator("main").inner_text()).split())
        if not (missing := [words for words in phrases if words not in text]):
            return
        assert time.monotonic() < deadline, f"{missing!r} is not in {text!r}"
        await asyncio.sleep(0.2)
        await page.reload()


async def explained_states(page):
    shown = set(await page.locator("summary .badge, table .badge").all_text_contents())
    assert shown == set(await page.locator("dt").all_text_contents())
    assert all(await page.locator("dd").all_text_contents())
    return shown


async def require_signed_out(page, console, cookies):
    for cookie in cookies:
        await page.context.add_cookies([cookie])
        await page.goto(console + "/tenant?id=b")
        await expect(page.get_by_role("heading")).to_have_text("Sign in")


async def another_sites_page(scope, receive, send):
    await HTMLResponse(f'<a href="{scope["query_string"].decode()}">Open</a>')(scope, receive, send)


async def fields_of(page, button):
    form = page.locator("form", has=page.get_by_role("button", name=button, exact=True))
    return await form.evaluate("form => Object.fromEntries(new FormData(form))")


async def resend(page, fields):
    """As a browser does that is told to resubmit."""
    build = """fields => {
        const form = Object.assign(document.createElement("form"), {method: "post", action: "/console/action"});
        for (const [name, value] of Object.entries(fields))
            form.append(Object.assign(document.createElement("input"), {name, value}));
        document.body.appendChild(form).submit();
    }"""
    async with page.expect_navigation():
        await page.evaluate(build, fields)


async def double_click(page, site, button):
    """The first click's request is on its way when the second takes its place."""
    first = page.context.request.post(site.console + "/action", form=await fields_of(page, button), max_redirects=0)
    await asyncio.gather(first, page.get_by_role("button", name=button, exact=True).dblclick())


async def test_a_tenants_life_with_a_hostile_name(page, site, width):
    loaded, complaints, name = [], [], f"{HOSTILE}{width}"
    page.on("request", lambda request: loaded.append(request.url))
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    await page.goto(site.console + "/tenants")
    await page.get_by_text("Add a tenant").press("Enter")
    await page.get_by_label("Name", exact=True).fill(f" {name}\t")
    await page.get_by_label("Plan", exact=True).select_option("pro")
    await press(page, "Add")
    await expect(page.get_by_role("heading", level=1)).to_have_text(name)
    await expect(page.get_by_role("row", name="ttl_seconds")).to_contain_text("900 plan pro")
    await expect(page.get_by_text("No usage in the last 30 days")).to_be_visible()
    tenant_page = page.url

    await page.get_by_label("Key's name").fill(HOSTILE)
    await page.get_by_label("Last day").fill("2090-06-30")
    await press(page, "Issue a key")
    headers = bearer(key := await page.get_by_role("textbox").input_value())
    await page.reload()
    await expect(page.get_by_role("textbox")).to_have_value(key)
    await becomes(site, headers, HIT)
    bodies = [chat("private", user=HOSTILE), chat("private", user=HOSTILE), sampled("private"), chat("<|im_end|>")]
    assert [await ask(site, headers, body) for body in bodies][:2] == [MISS, HIT]
    await page.goto(tenant_page)
    for words in ("Send temperature 0", "control-token", "2090-06-30", "Requests a day"):
        await shown_soon(page, words)
    assert (await page.locator("svg rect").count() > 2, "private" in await page.content()) == (True, False)

    await page.get_by_label("User's name").fill(HOSTILE)
    await press(page, "Erase that")
    assert await ask(site, headers, bodies[0]) == HIT
    await press(page, "Erase")
    await expect(page.get_by_role("row", name="Entries deleted")).to_contain_text("1 (")
    await page.get_by_role("link", name="Back to the tenant").click()
    for buttons, statuses in [(["Suspend"] * 2, [403]), (["Resume"], [HIT, MISS])]:
        await press(page, *buttons)
        await becomes(site, headers, *statuses)
    await press(page, "Revoke")
    await expect(page.get_by_role("heading")).to_contain_text(f"Revoke the key “{HOSTILE}”")
    await press(page, "Revoke")
    await becomes(site, headers, 401)
    await page.get_by_label("Plan", exact=True).select_option("")
    await press(page, "Change the plan", "Change the plan")
    await expect(page.get_by_text("On no plan")).to_be_visible()

    await page.get_by_role("link", name="Tenants").click()
    await page.get_by_label("Search").fill(name)
    await press(page, "Search")
    await page.get_by_role("link", name=name).click()
    await press(page, "Remove the tenant", "Remove")
    await page.get_by_role("link", name="Erasures").click()
    await expect(page.locator(".receipt", has_text=name)).to_have_count(2)
    assert ([url for url in loaded if not url.startswith(site.console)], complaints) == ([], [])


async def test_an_old_form_does_not_reach_the_next_holder_of_the_name(page, site):
    name, _ = await new_tenant(site)
    await open_tenant(other_tab := await page.context.new_page(), site, name)
    await press(other_tab, "Remove the tenant")
    await open_tenant(page, site, name)
    await press(page, "Remove the tenant")
    sent = await fields_of(page, "Remove")
    await press(page, "Remove")
    await page.get_by_role("link", name="Back to the tenants").click()
    _, headers = await new_tenant(site, name)

    await page.go_back()
    await expect(page.get_by_role("heading")).to_have_text(f"Removed {name}")
    await resend(page, sent)
    await expect(page.get_by_role("row", name="Entries deleted")).to_contain_text("1 (")
    await press(other_tab, "Remove")
    await expect(other_tab.get_by_role("alert")).to_contain_text("Another tenant has taken this name")
    assert await ask(site, headers) == HIT


async def test_a_double_click_acts_once_and_the_receipt_stays(page, site):
    await page.goto(site.console + "/tenants")
    await page.get_by_text("Add a tenant").click()
    await page.get_by_label("Name", exact=True).fill(added := secrets.token_hex(4))
    await double_click(page, site, "Add")
    await expect(page.get_by_role("heading", level=1)).to_have_text(added)
    await expect(page.get_by_role("status")).to_contain_text("Added at")

    name, headers = await new_tenant(site)
    await open_tenant(page, site, name)
    await press(page, "Erase everything")
    sent = await fields_of(page, "Erase")
    await double_click(page, site, "Erase")
    await expect(deleted := page.get_by_role("row", name="Entries deleted")).to_contain_text("1 (")
    await becomes(site, headers, HIT)
    for again in (page.reload, lambda: resend(page, sent)):
        await again()
        await expect(deleted).to_contain_text("1 (")
    assert await ask(site, headers) == HIT
    assert [one["entries"] for one in (await site.admin.get(f"/erasures?tenant={name}")).json()["erasures"]] == [1]
    await open_tenant(page, site, name)
    await page.get_by_text("The whole tenant · entries: 1 · by admin").click()
    await expect(deleted).to_be_visible()
    await require_tidy(page)


async def test_the_page_after_a_write_shows_it_and_an_old_banner_does_not_lie(page, site):
    name, _ = await new_tenant(site)
    await open_tenant(page, site, name)
    for _ in range(3):
        await press(page, "Suspend", "Suspend")
        assert await page.locator("h1 .suspended").count() == 1
        await expect(page.get_by_role("status")).to_contain_text("Suspended at")
        await press(page, "Resume")
        assert await page.locator("h1 .suspended").count() == 0
    await page.go_back()
    await expect(page.get_by_role("status")).to_contain_text("has been changed again")
    await page.goto(f"{site.console}/tenant?id={name}&done=suspend&form=0")
    await expect(page.get_by_role("status")).to_have_count(0)


async def test_signing_out_in_an_older_tab_ends_every_cookie_and_a_deep_link_is_kept(page, site):
    await site.admin.put(f"/tenants/{(name := secrets.token_hex(4))}")
    await page.goto(site.console + "/tenants")
    cookies, newer = await page.context.cookies(), await page.context.new_page()
    await newer.goto(site.console + "/sign-in?next=/console/tenants")
    await newer.get_by_label("Admin key").fill(ADMIN_KEY)
    await press(newer, "Sign in")
    cookies += await page.context.cookies()
    if page.viewport_size["width"] < 400:
        assert (await page.get_by_role("button", name="Sign out").bounding_box())["height"] >= 44
    await newer.get_by_text("Add a tenant").click()
    adding = await fields_of(newer, "Add") | {"id": f"{name}-2"}
    await open_tenant(newer, site, name)
    issuing = await fields_of(newer, "Issue a key")
    await press(page, "Sign out")
    for fields in (issuing, adding):
        await page.context.add_cookies(cookies[-1:])
        await resend(page, fields)
        await expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert (await site.admin.get(f"/tenants/{name}/keys")).json()["keys"] == []
    assert (await site.admin.get(f"/tenants/{name}-2")).status_code == 404
    await require_signed_out(page, site.console, cookies * 2)
    for key in ("wrong", ADMIN_KEY):
        await expect(page.get_by_label("Admin key")).to_be_focused()
        await page.keyboard.type(key)
        await press(page, "Sign in")
    await expect(page.get_by_role("heading", level=1)).to_have_text("b")


@pytest.mark.parametrize(("host", "width"), [("localhost", 360), ("127.0.0.1", 1280)], ids=["site", "port"])
async def test_another_page_can_link_to_the_console_but_not_act_in_it(page, site, host):
    name, headers = await new_tenant(site)
    await open_tenant(page, site, name)
    await press(page, "Remove the tenant")
    fields = "".join(
        f'<input name="{one}" value="{value}">' for one, value in (await fields_of(page, "Remove")).items()
    )
    forged = HTMLResponse(
        f'<form method="post" action="{site.console}/action">{fields}<button>Win</button></form>'
        f'<form method="post" action="{site.console}/sign-out"><button>Out</button></form>'
        f'<a href="{site.console}/tenant?id={name}">Look</a>'
    )
    async with listening(forged, ANY_PORT, grace_seconds=1) as url:
        for words in ("Win", "Out", "Look"):
            await page.goto(url.replace("127.0.0.1", host))
            await page.get_by_text(words).click()
            await expect(page.locator(".brand")).to_be_visible()
            await expect(page).not_to_have_title(re.compile("One moment"))
    await expect(page.get_by_role("heading", level=1)).to_have_text(name)
    assert await ask(site, headers) == HIT


async def test_the_first_page_answers_first_says_its_age_and_checks_now(page, site):
    await page.goto(site.console + "?paused=1")
    await shown_soon(page, "Prompts proven", "Tenants are isolated now", "Next in")
    await expect(page.locator("main > :first-child")).to_contain_text("isolated")
    await expect(page.locator("main")).to_contain_text(re.compile(r"saw it at \d\d:\d\d:\d\d UTC"))
    await expect(prompts := page.get_by_role("row", name="Prompts").first).to_contain_text("Checked")
    assert await explained_states(page) >= {"proven", "fenced"}
    before = await prompts.locator("time").first.get_attribute("datetime")
    await eventually(lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}" > before)  # The times are in whole seconds.
    await press(page, "Check now")
    await expect(page.get_by_role("status")).to_contain_text("A check of main was asked for")
    await page.get_by_role("link", name="Pause").click()

    async def is_checked_anew():
        await page.reload()
        return await prompts.locator("time").first.get_attribute("datetime") > before

    await eventually(is_checked_anew)
    await shown_soon(page, "Next in")


async def test_a_mistake_keeps_what_was_typed_and_is_shown_beside_its_field(page, site):
    name, _ = await new_tenant(site)

    async def expect_fault(label, typed, words):
        await expect(field := page.get_by_label(label, exact=True)).to_be_focused()
        await expect(field).to_have_value(typed)
        await expect(field).to_have_accessible_description(re.compile(words))

    await page.goto(site.console + "/tenants")
    await page.get_by_text("Add a tenant").click()
    await page.get_by_label("Plan", exact=True).select_option("pro")
    for typed, words in [(name, "^A tenant has this name already"), ("default", "^This is reserved")]:
        await page.get_by_label("Name", exact=True).fill(typed)
        await press(page, "Add")
        await expect_fault("Name", typed, words)
        await expect(page.get_by_label("Plan", exact=True)).to_have_value("pro")

    await open_tenant(page, site, name)
    await page.get_by_label("What").select_option("request_id")
    await page.get_by_label("User's name").fill("42")
    await press(page, "Erase that")
    await expect_fault("User's name or request's id", "42", "^This must be the X-Request-Id")
    await page.get_by_label("Key's name").fill("ci")
    await page.get_by_text("Narrow the new key's rights").click()
    await page.get_by_label("Cost a month").fill("5 EUR")
    await press(page, "Issue a key")
    await expect_fault("Cost a month", "5 EUR", "^This must be an amount")
    await expect(page.get_by_label("Key's name")).to_have_value("ci")


async def test_keys_show_their_rights_budgets_and_expiry_and_refusals_their_reasons(page, site):
    name, _ = await new_tenant(site, plan="enterprise-annual")

    async def has_brief_key():
        soon = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
        return (await site.admin.post(f"/tenants/{name}/keys", json={"name": "x" * 128, "expires": soon})).is_success

    await eventually(has_brief_key)
    await open_tenant(page, site, name)
    await page.get_by_text("Narrow the new key's rights").click()
    for label, typed in {
        "Key's name": "laptop",
        "The person": "Müller",
        "Models": "m, n",
        "Cost a month": "50",
    }.items():
        await page.get_by_label(label).fill(typed)
    await press(page, "Issue a key")
    await becomes(site, headers := bearer(await page.get_by_role("textbox").input_value()), MISS, HIT)
    await page.get_by_role("link", name="Back to the tenant").click()
    await page.get_by_role("link", name="Change laptop").click()
    await page.get_by_label("Models").fill("n")
    await press(page, "Save")
    await becomes(site, headers, 403)
    cost = await cost_of(site, name, "Müller")
    total = (2 * Decimal(cost)).normalize()
    for words in (f"Member, for Müller Models: n Cost this month: {cost} of 50", f"{total} of 250", "x expired"):
        await shown_soon(page, words)
    await shown_soon(page, "The model is not among the tenant's, or its key's.")
    await require_tidy(page)
    assert max([(await one.bounding_box())["height"] for one in await page.locator("code.id").all()]) < 25

    await page.get_by_role("link", name="Usage by key").click()
    await page.get_by_label("Then by").select_option("user")
    await press(page, "Show")
    await shown_soon(page, "Müller")
    await expect(page.get_by_role("row", name="laptop")).to_contain_text(cost)
    await expect(page.get_by_role("row", name="Total")).to_contain_text(str(total))
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download CSV", exact=True).click()
    rows = csv.DictReader((await asyncio.to_thread(Path(await (await download.value).path()).read_text)).splitlines())
    assert sorted((row["user"], row["cost"]) for row in rows) == [("", cost), ("Müller", cost)]
    (earlier,) = await page.get_by_label("Month").select_option(index=1)
    await press(page, "Show")
    await expect(page.get_by_text(f"There is no such usage in {earlier}")).to_be_visible()


async def test_the_list_finds_a_part_of_a_plan_and_sorts_idle_tenants_lowest(page, site):
    busy, _ = await new_tenant(site, f"{(team := secrets.token_hex(4))}-a", plan="enterprise-annual")
    await site.admin.put(f"/tenants/{team}-idle")
    await page.goto(f"{site.console}/tenants?q=Enterprise")
    await expect(page.get_by_role("link", name=busy)).to_be_visible()
    await cost_of(site, busy)
    await page.goto(f"{site.console}/tenants?q={team}")
    for _ in range(2):
        await page.get_by_role("link", name="Tokens, 30 days").click()
    await expect(page.locator("[aria-sort=ascending]")).to_contain_text("Tokens")
    await expect(page.locator("tbody a")).to_have_text([f"{team}-idle", busy])


async def test_a_plan_that_has_left_the_policy_is_named(page, site, width):
    plan = f"old-{width}"
    with closing(Database(site.settings["database_url"])) as database:
        TenantTable(database).save(plan, lambda _: {"plan": plan})  # As a gateway with other files would.
    await open_tenant(page, site, plan)
    await shown_soon(page, f"On the plan {plan}, which is not in the policy")
    await expect(page.get_by_label("Plan", exact=True)).to_have_value(plan)
    await site.admin.delete(f"/tenants/{plan}")


async def test_each_role_is_offered_only_what_it_may_use(page, site):
    name, _ = await new_tenant(site, f"search-{secrets.token_hex(4)}")
    await page.context.request.post(site.console + "/sign-in", form={"key": key_of("finance")})
    for path, buttons in [("", []), ("/tenants", ["Search"]), (f"/tenant?id={name}", []), ("/usage", ["Show"])]:
        await page.goto(site.console + (path or "?paused=1"))
        await expect(page.get_by_role("button")).to_have_text(["Sign out", *buttons])
        await require_tidy(page)

    await page.context.request.post(site.console + "/sign-in", form={"key": key_of("leads")})
    await page.goto(site.console)
    await expect(page.locator("header a")).to_have_text(["Tenants", "Usage", "Erasures"])
    assert {one[:7] for one in await page.locator("tbody a").all_inner_texts()} == {"search-"}
    await page.get_by_role("link", name=name).click()
    offered = ["Sign out", "Revoke", "Issue a key", "Erase that", "Erase everything"]
    await expect(page.get_by_role("button")).to_have_text(offered)


async def test_a_public_prefix_and_a_tenants_share_of_the_kv_cache_are_shown(page, site):
    await page.goto(site.console + "?paused=1")
    await shown_soon(page, "held by a (128)", f"agent {CHAT} public")
    row = page.locator(".card", has_text="Public prefixes").get_by_role("row", name="agent")
    await expect(row).to_contain_text(f"{MODEL} on main {site.engine.url}")
    await expect(row.locator("[data-label=Tokens]")).to_have_text("96")
    assert "public" in await explained_states(page)
    await require_tidy(page)
    await page.get_by_role("link", name="a", exact=True).click()
    await shown_soon(page, "In the engines' KV cache 128 of 768 tokens")


async def require_mistake_named(page, site, setting):
    await page.goto(site.console + "?paused=1")
    banner = page.get_by_role("alert").filter(has_text="The previous policy still serves")
    await expect(banner).to_contain_text(re.compile(rf"{re.escape(str(site.policy_file))}:\d+: .*{setting}"))
    await require_tidy(page)


async def require_leak_first(page, leaky, dead_urls):
    await shown_soon(page, "Tenants are not isolated", "Lesser problems", *(f"{url} down" for url in dead_urls))
    await expect(page.locator("h1.fault")).to_contain_text("mend the engine that leaks")
    await expect(page.get_by_role("alert").first).to_contain_text(f"{leaky} leaks between tenants")
    await expect(page.locator("details.fault summary")).to_contain_text("Lesser problems")
    assert await explained_states(page) >= {"leaking", "down", "shared"}
    await require_tidy(page)


async def test_the_first_page_refreshes_names_each_mistakes_file_and_puts_a_leak_first(pages, site, dead_urls):
    """The tabs that are left alone wait for their refresh while the others are read."""
    issuer = {"issuer": "https://id.example", "audience": "kvfence", "jwks_file": "/no/such.json"}
    secure = {"url": site.engine.url.replace("http", "https"), "tls": {"ca_file": "/no/such.pem"}}
    mistakes = {
        "api_key_env": {"upstreams": {"main": {"api_key_env": "NOT_SET"}}},
        "ca_file": {"upstreams": {"main": secure}},
        "tokenizer": {"upstreams": {"main": {"tokenizer": "/no/such/folder"}}},
        "jwks_file": {"jwt": [issuer]},
    }
    left_alone = [await page.context.new_page() for page in pages]
    await asyncio.gather(*(tab.goto(site.console) for tab in left_alone))
    async with listening(Upstream(honours_salt=False), ANY_PORT, grace_seconds=1) as leaky:
        try:
            for setting, changes in mistakes.items():
                await site.edit_policy(changes, "policy_rejected")
                await asyncio.gather(*(require_mistake_named(page, site, setting) for page in pages))
            await site.edit_policy({"upstreams": {"main": {"url": [*dead_urls, site.engine.url, leaky]}}})
            await asyncio.gather(*(require_leak_first(page, leaky, dead_urls) for page in pages))
            for tab in left_alone:
                await expect(tab.locator("main")).to_contain_text(re.compile("is stale|leaks between"), timeout=60_000)
        finally:
            await site.edit_policy({})


async def test_a_removal_with_redis_away_says_so_and_its_erase_stays_owed_until_it_is_finished(pages, site):
    names = {page: (await new_tenant(site))[0] for page in pages}
    async with site.without_redis():
        for page, name in names.items():
            await open_tenant(page, site, name)
            await press(page, "Remove the tenant", "Remove")
            await expect(page.get_by_role("heading")).to_have_text(f"{name} has been removed")
            await expect(page.locator(".card").get_by_role("alert")).to_contain_text(
                "erase is not finished, since Redis"
            )
            await expect(page.locator(".card code")).to_have_text(f"kvfence tenant remove -- {name}")
            await expect(page.get_by_role("button", name="Finish the erase")).to_be_visible()
    desktop, phone = pages
    command = shlex.split(await desktop.locator(".card code").inner_text())

    for page, name in names.items():
        await page.get_by_role("link", name="Erasures").click()
        await expect(page.locator(".receipt", has_text=name)).to_contain_text("erase owed")
        await require_tidy(page)
    ran = await kvfence(*command[1:], admin_listen=site.admin.base_url.netloc.decode())
    assert ran.returncode == 0, ran.stderr
    await phone.locator(".receipt", has_text=names[phone]).get_by_role("button", name="Finish the erase").click()
    await expect(phone.get_by_role("heading")).to_have_text(f"Removed {names[phone]}")

    for page, name in names.items():
        await page.goto(f"{site.console}/erasures?tenant={name}")
        await expect(page.locator(".receipt")).to_contain_text(["The whole tenant", "a later one has finished it"])
        await expect(page.get_by_text("erase owed")).to_have_count(0)
        assert [one.get("owed") for one in (await site.admin.get(f"/erasures?tenant={name}")).json()["erasures"]] == [
            None,
            False,
        ]


async def test_a_sign_out_holds_on_another_gateway_and_after_a_restart_which_denies_no_request(pages, site, tmp_path):
    async def follow(page, link):
        await page.goto(f"{elsewhere.replace('127.0.0.1', 'localhost')}/?{link}")
        await page.get_by_role("link").click()

    async def sign_in_and_out(page):
        """Only the demo prints a link, and it has one worker. So the other gateway makes it."""
        link = site.console.removesuffix("/console") + gateway.app.console.sign_in.link()
        await page.context.clear_cookies()
        await follow(page, link)
        await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        cookies = await page.context.cookies()
        assert (await page.context.request.get(other + "/console/tenants", max_redirects=0)).status == 200
        await page.goto(site.console + "/tenants")
        await press(page, "Sign out")
        await require_signed_out(page, other + "/console", cookies)
        await page.context.request.post(site.console + "/sign-in", form={"key": ADMIN_KEY}, max_redirects=0)
        return link, cookies

    async def come_back(page, link, cookies):
        await open_tenant(page, site, name)
        await expect(page.locator("main")).to_contain_text("store restarts. The charts below come from the ledger")
        await expect(page.get_by_text("Requests a day").first).to_be_visible()
        await require_signed_out(page, site.console, cookies)
        await follow(page, link)
        await expect(page.get_by_role("alert")).to_contain_text("That link has been signed out of")

    name, _ = await new_tenant(site)
    policy = merged(site.policy, {"upstreams": {"main": {"canary": False}}})
    async with listening(another_sites_page, ANY_PORT, grace_seconds=1) as elsewhere:
        async with (
            running_gateway(tmp_path, policy, **site.settings) as gateway,
            listening(gateway.app.admin, ANY_PORT, grace_seconds=1) as other,
        ):
            ended = await asyncio.gather(*map(sign_in_and_out, pages))
        await cost_of(site, name)
        await site.restart()
        await asyncio.gather(*(come_back(page, *session) for page, session in zip(pages, ended, strict=True)))
