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
