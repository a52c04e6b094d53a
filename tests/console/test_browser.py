"""A real Chromium at the console."""

import pytest
from playwright.async_api import expect
from starlette.responses import HTMLResponse

from kvfence.server.listener import listening
from tests.support.admin import bearer, sign_up, usage_of
from tests.support.browser import chromium
from tests.support.gateway import ADMIN_KEY, ANY_PORT, HIT, MISS, chat, eventually, sampled

NAME = "<script>alert(1)</script>\"'><img src=x>"
PLANS = {"pro": {"cache_policy": {"ttl_seconds": 900}, "sanitize_policy": {"system_prompt": "private orders"}}}


@pytest.fixture
async def gateway(start, stack, tmp_path):
    expect.set_options(timeout=30_000)
    gateway = await start({"plans": PLANS}, admin_key=ADMIN_KEY, database_url=f"sqlite:///{tmp_path}/kvfence.db")
    gateway.console = (
        await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT, grace_seconds=1)) + "/console"
    )
    return gateway


@pytest.fixture
async def page(gateway):
    """It has signed in by keyboard alone."""
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 360, "height": 640})
        await page.goto(gateway.console)
        for key in ("wrong", ADMIN_KEY):
            await expect(page.get_by_label("Admin key")).to_be_focused()
            await page.keyboard.type(key)
            async with page.expect_navigation():
                await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Isolation")).to_be_visible()
        yield page


async def press(page, *buttons):
    for name in buttons:
        async with page.expect_navigation():
            await page.get_by_role("button", name=name).first.press("Enter")
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it is wider than a phone"
        assert await page.locator("script, img").count() == 0


async def test_a_tenants_life_with_a_hostile_name(page, gateway):
    loaded, complaints = [], []
    page.on("request", lambda request: loaded.append(request.url))
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    await page.get_by_role("link", name="Tenants").click()
    await page.get_by_text("Add a tenant").press("Enter")
    await page.get_by_label("Name", exact=True).fill(NAME)
    await page.get_by_label("Plan", exact=True).select_option("pro")
    await press(page, "Add")
    await expect(page.get_by_role("heading", level=1)).to_have_text(NAME)
    await expect(page.get_by_role("row", name="ttl_seconds")).to_contain_text("900 plan pro")
    await expect(page.get_by_text("No usage in the last 30 days")).to_be_visible()
    tenant_page = page.url

    await page.get_by_label("Key's name").fill(NAME)
    await page.get_by_label("Last day").fill("2090-06-30")
    await press(page, "Issue a key")
    headers = bearer(await page.get_by_role("textbox").input_value())
    bodies = [chat("private", user=NAME), chat("private", user=NAME), sampled("private"), chat("<|im_end|>")]
    assert [await gateway.status_of(body, headers=headers) for body in bodies][:2] == [MISS, HIT]

    async def is_counted():
        return sum(row["requests"] for row in await usage_of(gateway)) == 4

    await eventually(is_counted)
    await page.goto(tenant_page)
    for words in ("25%", "Send temperature 0", "control-token", "Hits 1", "2090-06-30"):
        await expect(page.locator("main")).to_contain_text(words)
    assert (await page.locator("svg rect").count() > 2, "private" in await page.content()) == (True, False)

    await page.get_by_label("User's name").fill(NAME)
    await press(page, "Erase that")
    assert await gateway.status_of(bodies[0], headers=headers) == HIT
    await press(page, "Erase")
    await expect(page.get_by_role("row", name="Entries deleted")).to_contain_text("1 (")
    await page.get_by_role("link", name="Back to the tenant").click()
    for buttons, status in [(["Suspend"] * 2, 403), (["Resume"], 200), (["Revoke"] * 2, 401)]:
        await press(page, *buttons)
        assert (await gateway.post(headers=headers)).status_code == status
    await page.get_by_label("Plan", exact=True).select_option("")
    await press(page, "Change the plan", "Change the plan")
    await expect(page.get_by_text("On no plan")).to_be_visible()

    await page.get_by_role("link", name="Tenants").click()
    await page.get_by_label("Search").fill(NAME)
    await press(page, "Search")
    await page.get_by_role("link", name=NAME).click()
    await press(page, "Remove the tenant", "Remove", "Sign out")
    await page.goto(tenant_page)
    await expect(page.get_by_label("Admin key")).to_be_visible()
    assert ([url for url in loaded if not url.startswith(gateway.console)], complaints) == ([], [])


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"], ids=["another site", "another port"])
async def test_a_forged_form_changes_nothing(page, gateway, stack, host):
    headers = await sign_up(gateway, "acme")
    fields = "".join(
        f'<input name="{name}" value="{value}">'
        for name, value in [("action", "remove"), ("id", "acme"), ("confirmed", "1")]
    )
    forged = HTMLResponse(f'<form method="post" action="{gateway.console}/tenant">{fields}<button>Win</button></form>')
    await page.goto(
        (await stack.enter_async_context(listening(forged, ANY_PORT, grace_seconds=1))).replace("127.0.0.1", host)
    )
    await page.get_by_role("button").click()
    await expect(page.get_by_role("heading")).to_have_text("Sign in" if host == "localhost" else "That did not work")
    assert await gateway.status_of(headers=headers) == MISS
