"""Reads the console's pages and sends its forms, without a browser."""

import html
import re

from starlette.requests import Request

from kvfence.admin.console.submissions import Submissions

ACTION = "/console/action"


def text_of(reply):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.text)).split())


def forms_in(reply):
    """Returns the hidden fields of each form that acts."""
    forms = re.findall(rf'<form method="post" action="{ACTION}".*?</form>', reply.text, re.DOTALL)
    fields = (re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form) for form in forms)
    return [{name: html.unescape(value) for name, value in form} for form in fields]


async def form_on(browser, path, action):
    return next(form for form in forms_in(await browser.get(path)) if form["action"] == action)


async def send(browser, form):
    return await browser.post(ACTION, data=form, follow_redirects=True)


def token_for(browser, action, name):
    """Returns a good token, even for a form that no page offers to this operator."""
    console = browser.console
    cookie = "; ".join(f"{name}={value}" for name, value in browser.cookies.items())
    request = Request({"type": "http", "headers": [(b"cookie", cookie.encode())]})
    submissions = Submissions(console.sessions, console.actions)
    return submissions.token(request, "erase" if action == "rights" else action, name)


async def act(browser, **fields):
    return await send(browser, {"form_token": token_for(browser, fields["action"], fields["id"]), **fields})
