"""The console in a browser, before a vLLM with the plugin."""

import pytest
from playwright.async_api import expect

from kvfence.server.listener import listening
from tests.real_engine.test_plugin import resident, status, url_of
from tests.support.browser import chromium, press
from tests.support.flood import Tenant, new_prompt
from tests.support.gateway import ADMIN_KEY, ANY_PORT, eventually

pytestmark = pytest.mark.timeout(1800)


async def test_a_receipt_tells_what_the_engine_has_freed(start, stack, tmp_path):
    engine, database = url_of("PLUGIN"), f"sqlite:///{tmp_path}/kvfence.db"
    main, cache = {"url": engine, "canary": True}, {"ttl_seconds": 10**8}
    gateway = await start(main=main, cache=cache, admin_key=ADMIN_KEY, database_url=database)
    await eventually(gateway.new_verdicts, 600)
    model = (await gateway.http.get(engine + "/v1/models")).json()["data"][0]["id"]
    for name in "ab":
        await Tenant(gateway.http, gateway.url, model, name).ask(new_prompt(3 * status()["block_tokens"]))
    held = {name: resident(gateway, name) for name in "ab"}
    assert min(held.values()) > 0

    console = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT, grace_seconds=1)) + "/console"
    page = await (await stack.enter_async_context(chromium())).new_page()
    await page.goto(console + "/tenant?id=a")
    await page.get_by_label("Admin key").fill(ADMIN_KEY)
    await press(page, "Sign in")

    async def shows_its_share():
        await page.reload()
        return f"{held['a']:,} of {status()['pool_tokens']:,} tokens" in await page.content()

    await eventually(shows_its_share, 60)
    await press(page, "Erase everything", "Erase")
    await page.reload()
    freed = page.get_by_role("row", name="Engines that freed its blocks")
    await expect(freed).to_contain_text(f"1 of 1 {engine} freed {held['a']:,} tokens, and zeroed them.")
    assert {name: resident(gateway, name) for name in "ab"} == {"a": 0, "b": held["b"]}
    await page.get_by_role("link", name="Isolation").click()
    await expect(page.get_by_role("heading", level=1)).to_contain_text("Tenants are isolated now, as the canary")
