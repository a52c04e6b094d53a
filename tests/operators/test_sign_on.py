"""Single sign-on against oidc-provider-mock, on `localhost`, which to a browser is another site than 127.0.0.1."""

import base64
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from kvfence.cli.check.operators import check_operators
from kvfence.policy.models import Policy
from kvfence.server.listener import listening
from kvfence.settings import Settings
from tests.support.admin import bearer
from tests.support.browser import chromium
from tests.support.gateway import eventually, key_of

PEOPLE = {
    "lead": {"email": "<b>lead</b>@example.com", "groups": ["staff", "team-manager"]},
    "both": {"groups": ["viewer", "team-manager"]},
    "root": {"groups": "platform"},
    "guest": {"groups": ["staff"]},
    "customer": {"groups": ["platform"], "tenant": "a"},
}
UNUSED = "http://127.0.0.1/unused"


@pytest.fixture(scope="module")
def provider():
    """It needs an older Authlib than the gateway's, so uv gives it an environment of its own."""
    here = Path(__file__).parent
    run = ["uv", "run", "--isolated", "--no-project", "--python", sys.executable, "--with-requirements"]
    command = [sys.executable, "-m", *run, here / "provider.txt", here / "provider.py", json.dumps(PEOPLE)]
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_CONSTRAINT")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        yield f"http://localhost:{int(process.stdout.readline())}"


@pytest.fixture
async def http(provider):
    async with httpx.AsyncClient(base_url=provider, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
async def gateway(staffed, stack, provider, http):
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    callbacks = [f"{url}/console/sign-on/callback", UNUSED]
    client = (await http.post("/oauth2/clients", json={"redirect_uris": callbacks})).json()
    gateway = await staffed(
        oidc_issuer=provider, oidc_client_id=client["client_id"], oidc_client_secret=client["client_secret"]
    )
    await stack.enter_async_context(listening(gateway.app.admin, listener, grace_seconds=1))
    gateway.console, gateway.client = url + "/console", (client["client_id"], client["client_secret"])
    return gateway


async def token_of(http, person, client):
    query = {"client_id": client[0], "redirect_uri": UNUSED, "response_type": "code", "scope": "openid email"}
    back = await http.post("/oauth2/authorize", params={**query, "nonce": secrets.token_hex()}, data={"sub": person})
    code = httpx.URL(back.headers["location"]).params["code"]
    grant = {"grant_type": "authorization_code", "code": code, "redirect_uri": UNUSED}
    return (await http.post("/oauth2/token", data=grant, auth=client)).json()["id_token"]


async def test_a_lead_signs_on_in_a_browser_and_loses_the_role_at_once(gateway, http):
    expect.set_options(timeout=30_000)
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 360, "height": 640})
        await page.route("https://**", lambda route: route.abort())  # The provider's pages link to a stylesheet.
        await page.goto(gateway.console)
        await page.get_by_role("link", name="Use single sign-on").click()
        await page.get_by_role("button", name="guest").first.click()
        await expect(page.get_by_role("alert")).to_contain_text("None of your groups")
        await page.get_by_role("link", name="Back to signing in").click()
        await page.goto(gateway.console + "/tenants?q=search")
        await page.get_by_role("link", name="Use single sign-on").click()
        await page.get_by_role("button", name="lead").first.click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("Tenants 1")
        await expect(page.get_by_label("Search by")).to_have_value("search")
        await expect(page.locator("main")).to_contain_text("Signed in as <b>lead</b>@example.com: manager of search-*")
        await page.get_by_role("link", name="search-web").click()
        await expect(page.get_by_role("button", name="Suspend")).to_have_count(0)
        await page.get_by_role("button", name="Issue a key").click()
        assert (await gateway.post(headers=bearer(await page.get_by_role("textbox").input_value()))).status_code == 200

        await page.get_by_role("link", name="Back to the tenant").click()
        await expect(page.get_by_role("button", name="Issue a key")).to_be_visible()
        await gateway.reload(operators={"team-manager": {"role": "viewer"}})
        await page.get_by_role("button", name="Issue a key").click()
        await expect(page.get_by_role("alert")).to_contain_text("needs the role manager")
        await gateway.reload(operators={"team-manager": {"groups": []}})
        await page.goto(gateway.console + "/tenants")
        await expect(page.get_by_role("alert")).to_contain_text("None of your groups")

    issued = gateway.audit("key_issued")[-1]
    assert (issued["by"], issued["person"], issued["person_id"]) == ("team-manager", PEOPLE["lead"]["email"], "lead")
    sent = (await http.get("/sent")).json()
    challenge = base64.urlsafe_b64encode(hashlib.sha256(sent["code_verifier"].encode()).digest()).rstrip(b"=")
    assert (sent["code_challenge_method"], sent["code_challenge"]) == ("S256", challenge.decode())
    assert sent["code"] not in gateway.settings.audit_log.read_text()


@pytest.mark.parametrize("fault", [None, "state", "nonce", "another browser", "denied", "replayed"])
async def test_only_the_providers_answer_to_this_browsers_attempt_signs_on(gateway, http, fault):
    asked = httpx.URL((await http.get(gateway.console + "/sign-on")).headers["location"])
    if fault in ("state", "nonce"):
        asked = asked.copy_set_param(fault, secrets.token_hex())
    back = await http.post(asked, data={"action": "deny"} if fault == "denied" else {"sub": "root"})
    attempt = httpx.Cookies(http.cookies)
    if fault == "replayed":
        await http.get(back.headers["location"])
    http.cookies = {} if fault == "another browser" else attempt
    statuses = [(await http.get(url)).status_code for url in (back.headers["location"], gateway.console)]
    assert statuses == ([400, 303] if fault else [200, 200])


async def test_the_issuers_tokens_open_the_api_but_no_tenants_token_does(gateway, provider, http):
    async def status_of(token, method="GET", path="/tenants"):
        return (await gateway.admin(method, path, token)).status_code

    tokens = {name: await token_of(http, name, gateway.client) for name in PEOPLE}
    # Each group's role holds only for its own tenants.
    asked = [("POST", "/tenants/search-web/keys"), ("POST", "/tenants/payroll/keys"), ("GET", "/tenants/payroll")]
    assert [await status_of(tokens["both"], *one) for one in asked] == [201, 403, 200]
    assert [await status_of(tokens[name], "PUT", "/tenants/new") for name in ("guest", "lead", "root")] == [
        403,
        403,
        201,
    ]
    created = await eventually(lambda: gateway.audit("tenant_created")[2:])
    assert (created[0]["by"], created[0]["person"]) == ("platform", "root")
    (head, _, signature), claims = tokens["guest"].split("."), tokens["root"].split(".")[1]
    assert await status_of(f"{head}.{claims}.{signature}") == 401

    of_app = await token_of(http, "customer", ("the-app", "any"))
    audiences = ["the-app", gateway.client[0]]
    await gateway.reload(jwt=[{"issuer": provider, "audience": audiences, "jwks_url": provider + "/jwks"}])
    for token, public, admin in [(of_app, 200, 401), (tokens["customer"], 200, 401), (tokens["root"], 401, 200)]:
        assert ((await gateway.post(headers=bearer(token))).status_code, await status_of(token)) == (public, admin)
    assert await status_of(await token_of(http, "root", ("another-app", "any"))) == 401


async def test_keys_work_while_the_provider_is_away(staffed, upstream):
    gateway = await staffed(oidc_issuer=upstream.url, oidc_client_id="kvfence")
    asked = [("/console/sign-on", ""), ("/tenants", "a.b.c"), ("/tenants", key_of("viewer"))]
    assert [(await gateway.admin("GET", *one)).status_code for one in asked] == [503, 503, 200]


async def test_the_callback_is_the_address_that_a_proxy_was_asked_for(gateway):
    headers = {"x-forwarded-proto": "https", "x-forwarded-host": "llm.example.com"}
    reply = await gateway.admin("GET", "/console/sign-on", headers=headers)
    callback = httpx.URL(reply.headers["location"]).params["redirect_uri"]
    assert (callback, "Secure" in reply.headers["set-cookie"]) == (
        "https://llm.example.com/console/sign-on/callback",
        True,
    )


async def test_check_tries_the_provider(provider):
    policy = Policy(operators={"platform": {"role": "admin", "groups": "admins"}})
    for issuer, level in [(provider + "/", "ok"), (provider + "/other", "fault"), (None, "warning")]:
        settings = Settings(oidc_issuer=issuer, oidc_client_id=issuer and "kvfence")
        assert [result.level async for result in check_operators(settings, policy)] == [level]


def test_a_gateway_without_sign_on_does_not_import_its_libraries():
    program = "import sys, kvfence.app; print({'authlib', 'joserfc', 'httpx2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
