"""Reads the console's pages and sends its forms, without a browser."""

import html
import re


def text_of(reply):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.text)).split())


async def form_token_of(browser):
    found = re.search(r'name="form_token" value="(\w+)"', (await browser.get("/console/none")).text)
    return found[1] if found else ""


async def act(browser, **fields):
    return await browser.post("/console/tenant", data={"form_token": await form_token_of(browser), **fields})
