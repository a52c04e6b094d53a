"""A receipt says what becomes of the copies that a KV connector has made."""

import json

import httpx
import pytest

from kvfence.server.listener import listening
from tests.plugin.installed import Plugin, replica_of
from tests.support.admin import kvfence
from tests.support.console import form_on, send
from tests.support.gateway import ADMIN_KEY, ANY_PORT, base_policy, running_gateway
from tests.support.upstream import JSONResponse

UNREACHABLE = "Copies that a KV connector has offloaded become unreachable, and are not wiped."
REACHABLE = "Copies that a KV connector has offloaded are not wiped, and stay reachable, since "


async def erased_in_console(gateway):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway.app.admin), base_url="http://admin") as browser:
        await browser.post("/console/sign-in", data={"key": ADMIN_KEY})
        form = await form_on(browser, "/console/tenant?id=a", "erase") | {"what": "tenant", "confirmed": "yes"}
        return (await send(browser, form)).text.partition("<details><summary>The receipt")[0]


@pytest.mark.parametrize(
    ("connector", "words"),
    [("OffloadingConnector", UNREACHABLE), ("ExampleConnector", REACHABLE + "it ignores the salt.")],
)
async def test_it_is_said_wherever_the_receipt_is_shown(upstream, tmp_path, connector, words):
    Plugin(upstream, connectors=[connector])
    async with (
        running_gateway(tmp_path, base_policy(upstream.url), secret="s" * 32, admin_key=ADMIN_KEY) as gateway,
        listening(gateway.app.admin, ANY_PORT) as url,
    ):
        assert (await gateway.request("DELETE", "/v1/cache")).json()["offloaded_copies"] == words
        command = await kvfence("erase", "a", "--url", url)
        assert (json.loads(command.stdout)["engines"][0]["connectors"], words in command.stderr) == ([connector], True)
        assert words in await erased_in_console(gateway)
    page = tmp_path / "report.html"
    await kvfence("audit", "report", gateway.settings.audit_log, "--html", page, secret="s" * 32)
    assert page.read_text().count(words) == 3


async def test_an_erase_that_reaches_no_plugin_goes_by_what_it_last_said(start, upstream):
    Plugin(upstream, connectors=["NixlConnector"])
    gateway = await start(admin_key=ADMIN_KEY)
    await replica_of(gateway)
    request_id = (await gateway.post()).headers["x-request-id"]
    upstream.engine = JSONResponse({}, 503)
    expected = {
        "": UNREACHABLE,
        "user=ann": UNREACHABLE,
        f"request_id={request_id}": REACHABLE + "the salt is unchanged.",
    }
    for query, words in expected.items():
        assert (await gateway.admin("DELETE", f"/tenants/a/cache?{query}")).json()["offloaded_copies"] == words


async def test_without_a_connector_nothing_is_said(gateway, upstream):
    Plugin(upstream)
    assert (await gateway.request("DELETE", "/v1/cache")).json()["offloaded_copies"] is None
