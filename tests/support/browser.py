"""A real Chromium, which talks to nothing but the pages that it is given."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@asynccontextmanager
async def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), "chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=[*_QUIET, _ONLY_LOOPBACK])
        try:
            yield browser
        finally:
            await browser.close()


async def press(page, *buttons):
    """Presses each button by keyboard. The page that follows must fit the screen, and hold nothing that runs."""
    for name in buttons:
        async with page.expect_navigation():
            await page.get_by_role("button", name=name).first.press("Enter")
        await require_tidy(page)


async def require_tidy(page):
    fits = "document.documentElement.scrollWidth <= innerWidth && !document.querySelector('script, img')"
    assert await page.evaluate(fits), f"{page.url} is wider than the screen, or has a script or an image"
