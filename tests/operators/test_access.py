"""Every route and every form, with every role. What is expected is written out here, apart from the product's table."""

import html
import re
from typing import get_args

import pytest
from fastapi.routing import iter_route_contexts

from kvfence.admin.access import RULES
from kvfence.admin.console.forms import ActionForm
from kvfence.auth.keys import digest_of
from kvfence.server.listener import listening
from tests.support.admin import bearer, kvfence, sign_up, usage_of
from tests.support.console import ACTION, act, text_of, token_for
from tests.support.gateway import ADMIN_KEY, ANY_PORT, eventually, key_of, merged, write_policy

ADMINS = {"platform", "admin key"}
MANAGERS = {"manager", "team-manager", *ADMINS}
CONFINED = {"team-viewer", "team-manager"}
OPERATORS = {"viewer", *MANAGERS, *CONFINED}
ANYONE = {"nobody", "a", *OPERATORS}
ALLOWED = {
    **dict.fromkeys(["GET /", "GET /openapi.json", "HEAD /openapi.json", "GET /console/console.css"], ANYONE),
    **dict.fromkeys(["GET /console/sign-in", "POST /console/sign-in"], ANYONE),
    **dict.fromkeys(["GET /console/sign-on", "GET /console/sign-on/callback"], ANYONE),
    **dict.fromkeys(["GET /metrics", "GET /policy", "GET /prefixes", "GET /upstreams"], OPERATORS - CONFINED),
    **dict.fromkeys(["GET /problems", "GET /usage", "GET /erasures", "GET /tenants"], OPERATORS),
    **dict.fromkeys(["GET /tenants/{id}", "GET /tenants/{id}/keys"], OPERATORS),
    **dict.fromkeys(["GET /console", "GET /console/tenants", "GET /console/tenant", "GET /console/{rest}"], OPERATORS),
    **dict.fromkeys(["GET /console/usage", "GET /console/erasures", "GET /console/action"], OPERATORS),
    "POST /console/action": OPERATORS,
    "GET /console/key": MANAGERS,
    "POST /console/sign-out": ANYONE,
    **dict.fromkeys(["POST /tenants/{id}/keys", "DELETE /tenants/{id}/cache", "DELETE /keys/{key_id}"], MANAGERS),
    **dict.fromkeys(["PATCH /tenants/{id}/keys/{key_id}", "DELETE /tenants/{id}/keys/{key_id}"], MANAGERS),
    "POST /upstreams/{name}/check": MANAGERS - CONFINED,
    **dict.fromkeys(["PUT /tenants/{id}", "PATCH /tenants/{id}", "DELETE /tenants/{id}"], ADMINS),
}
FORMS = {
    **dict.fromkeys(["issue", "rights", "revoke", "erase"], MANAGERS),
    **dict.fromkeys(["add", "plan", "suspend", "resume", "remove"], ADMINS),
    "check": MANAGERS - CONFINED,
}
BY_TENANT = ("GET /console/tenant", "GET /console/key")


def credential_of(who):
    return {"admin key": ADMIN_KEY, "nobody": ""}.get(who, key_of(who))


def routes_of(app):
    return {f"{method} {route.path_format}" for route in iter_route_contexts(app.routes) for method in route.methods}


async def send(browser, who, route, tenant):
    """Each write has a parameter too many, so that one which is let in gets a 400 and changes nothing."""
    method, path = route.split()
    path = path.format(id=tenant, key_id="0" * 12, rest="", name="main")
    if not path.startswith("/console"):
        query = {} if method in ("GET", "HEAD") else {"surplus": "1"}
        return await browser.request(method, path, params=query, headers=bearer(credential_of(who)))
    if method == "GET":
        return await browser.get(path, params={"id": tenant} if route in BY_TENANT else {})
    if path == ACTION:
        return await browser.post(path, data={"form_token": token_for(browser, "add", ""), "surplus": "1"})
    return await browser.post(path, data={"key": ADMIN_KEY})


def is_refused(reply):
    return reply.status_code in (401, 403) or reply.headers.get("location", "").startswith("/console/sign-in")


async def test_every_route_with_every_role(staffed, visit):
    gateway = await staffed()
    assert routes_of(gateway.app.admin) == ALLOWED.keys() == RULES.keys()
    admitted = {route: set() for route in ALLOWED}
    for who in ANYONE:
        browser = await visit(gateway, credential_of(who))
        # These two end the session, so they come last.
        for route in sorted(ALLOWED, key=lambda route: route.startswith("POST /console/sign-")):
            reply = await send(browser, who, route, "search-web")
            assert reply.status_code < 500, (who, route)
            signed_out = route == "POST /console/sign-out" and "set-cookie" in reply.headers
            admitted[route] |= {who} if signed_out or not is_refused(reply) else set()
    assert admitted == ALLOWED


async def test_a_route_with_no_rule_is_closed_to_all(staffed):
    gateway = await staffed()
    gateway.app.admin.get("/new")(lambda: "open")
    assert {(await gateway.admin("GET", "/new", credential_of(who))).status_code for who in ANYONE} == {403}


async def test_the_console_offers_and_performs_only_what_a_role_may_use(staffed, visit):
    gateway = await staffed(main={"canary": True})
    await eventually(gateway.new_verdicts)
    assert FORMS.keys() == set(get_args(ActionForm.model_fields["action"].annotation))
    for who in OPERATORS:
        browser = await visit(gateway, credential_of(who))
        pages = [(await browser.get(path)).text for path in ("/console/tenants", "/console/tenant?id=search-web")]
        key_pages = re.findall(r'/console/key[^"]*', html.unescape(pages[1]))
        pages += [(await browser.get(path)).text for path in ("/console", *key_pages)]
        allowed = {action for action, roles in FORMS.items() if who in roles}
        assert set(re.findall(r'name="action" value="(\w+)"', "".join(pages))) == allowed - {"resume"}
        assert (">Isolation<" in pages[0]) == (who not in CONFINED)
        for action in FORMS:
            assert is_refused(await act(browser, action=action, id="search-web")) == (action not in allowed)


async def test_a_confined_operator_cannot_tell_another_tenant_from_none(staffed, visit):
    gateway = await staffed()
    key_id = (await gateway.admin("GET", "/tenants/payroll/keys")).json()["keys"][0]["id"]
    for who in CONFINED:
        browser = await visit(gateway, key_of(who))
        for route in [route for route in ALLOWED if "{id}" in route or route in BY_TENANT]:
            replies = [await send(browser, who, route, name) for name in ("payroll", "a", "nobody")]
            assert len({(reply.status_code, reply.text) for reply in replies}) == 1, route
            assert replies[0].status_code in (403, 404)
        for action in FORMS:
            fields = {"action": action, "confirmed": 1, "what": "tenant", "key_id": key_id}
            real, absent = [await act(browser, id=name, **fields) for name in ("payroll", "nobody")]
            assert (real.text, real.status_code in (403, 404)) == (absent.text, True)
        for path in ("/keys/", "/tenants/search-web/keys/"):
            real, absent = [await gateway.admin("DELETE", path + one, key_of(who)) for one in (key_id, "0" * 12)]
            assert (real.text, real.status_code in (403, 404)) == (absent.text, True)
    assert (await gateway.post(headers=gateway.keys["payroll"])).status_code == 200


async def test_a_confined_operators_lists_totals_and_problems_are_its_own(staffed, visit, database_url):
    gateway = await staffed(database_url=database_url)
    await gateway.post(headers=await sign_up(gateway, "search-app"))
    await gateway.post(headers=await sign_up(gateway, "search-gone"))
    for name in ("search-app", "search-gone"):
        await gateway.admin("DELETE", f"/tenants/{name}")
    for headers in (await sign_up(gateway, "search-app"), *gateway.keys.values()):
        await gateway.post(headers=headers)

    async def is_counted():
        return sum(row["requests"] for row in await usage_of(gateway)) == 5

    await eventually(is_counted)
    write_policy(gateway.settings.policy, {**gateway.policy, "cache_policy": {"payroll": {}}})
    await eventually(lambda: gateway.audit("policy_rejected"))
    assert "payroll" in (await gateway.admin("GET", "/problems", key_of("viewer"))).text

    async def read(path, **query):
        return (await gateway.admin("GET", path, key_of("team-viewer"), params=query)).json()

    assert await read("/problems") == {"problems": []}
    # The first holder of search-app was another customer, while search-gone still has to be billed.
    assert [row["tenant"] for row in (await read("/usage"))["data"]] == ["search-app", "search-gone", "search-web"]
    assert [row["requests"] for row in (await read("/usage", group_by="month"))["data"]] == [3]
    assert await read("/usage", tenant="payroll") == await read("/usage", tenant="nobody") == {"data": []}
    first = await read("/tenants", limit=1)
    second = await read("/tenants", limit=1, after=first["next"])
    assert [page["tenants"][0]["tenant"] for page in (first, second)] + [second["next"]] == [
        "search-app",
        "search-web",
        None,
    ]
    browser = await visit(gateway, key_of("team-viewer"))
    for name in ("payroll", "search-web"):
        await gateway.admin("DELETE", f"/tenants/{name}/cache")
    assert [one["tenant"] for one in (await read("/erasures"))["erasures"]] == ["search-web", "search-gone"]
    assert await read("/erasures", tenant="payroll") == await read("/erasures", tenant="nobody")
    others = "/erasures", "/usage", "/usage?by=key_id&format=csv", "/x"
    for path in ("", "/tenants?sort=tokens", "/tenants?sort=plan", "/tenants?q=pay", "/tenant?id=search-web", *others):
        reply = await browser.get("/console" + path, follow_redirects=True)
        assert [word for word in ("payroll", "127.0.0.1") if word in reply.text] == []
    assert "Tenants 2 " in text_of(await browser.get("/console/tenants"))
    receipt = await gateway.admin("DELETE", "/tenants/search-web/cache", key_of("team-manager"))
    assert receipt.json()["engines"] == [{"has_plugin": False, "confirmed": False}]


async def test_a_confined_operator_is_warned_of_its_own_budgets_only(staffed):
    gateway = await staffed()
    for name, headers in gateway.keys.items():
        await gateway.admin("PATCH", f"/tenants/{name}", json={"limit_policy": {"tokens_per_month": 1}})
        assert (await gateway.post(headers=headers)).status_code == 429

    async def warned(who):
        problems = (await gateway.admin("GET", "/problems", key_of(who))).json()["problems"]
        return {problem["tenant"] for problem in problems}

    async def are_both_low():
        return await warned("viewer") >= gateway.keys.keys()

    await eventually(are_both_low)
    assert await warned("team-viewer") == {"search-web"}


async def test_metrics_are_open_until_an_operator_is_confined(start):
    gateway = await start({"operators": {"finance": {"role": "viewer", "keys": [digest_of(key_of("finance"))]}}})
    assert [(await gateway.admin("GET", path, "")).status_code for path in ("/metrics", "/tenants")] == [200, 401]
    await gateway.reload(operators={"leads": {"role": "viewer", "tenants": "a"}})
    assert [(await gateway.admin("GET", "/metrics", key)).status_code for key in ("", key_of("finance"))] == [401, 200]


@pytest.mark.parametrize("left", [{"leads": {"group": "x"}}, {"leads": None, "other": {"rol": "viewer"}}], ids=str)
async def test_a_rejected_policy_never_opens_the_metrics(start, left):
    gateway = await start(
        {"operators": {"leads": {"role": "viewer", "tenants": "a", "groups": "x"}}}, admin_key=ADMIN_KEY
    )
    await gateway.reload(operators=left)
    assert (await eventually(lambda: gateway.app.policy.rejection)).withdrawn == ["operator leads removed"]
    assert (await gateway.admin("GET", "/metrics", "")).status_code == 401


@pytest.mark.parametrize("mistake", [{}, {"limit_polcy": {}}], ids=["adopted", "rejected"])
async def test_an_edit_takes_access_away_at_once_even_from_a_session(staffed, visit, mistake):
    gateway = await staffed()
    names = ("viewer", "manager", "platform", "team-viewer", "team-manager")
    browsers = {name: await visit(gateway, key_of(name)) for name in names}
    changes = {
        "manager": {"role": "viewer"},
        "platform": {"role": "manager", "tenants": "search-web"},
        "team-viewer": {"keys": []},
        "team-manager": {"keys": [{"digest": digest_of(key_of("team-manager")), "expires": "2020-01-01"}]},
    }
    policy = merged(gateway.policy, {"operators": changes, **mistake})
    del policy["operators"]["viewer"]
    write_policy(gateway.settings.policy, policy)
    await eventually(lambda: len(gateway.audit("operator_changed")) == 4)
    api = [(await gateway.admin("POST", "/tenants/payroll/keys", key_of(name))).status_code for name in names]
    replies = [await act(browsers[name], action="issue", id="payroll") for name in names]
    console = [401 if reply.url.path == "/console/sign-in" else reply.status_code for reply in replies]
    assert api == console == [401, 403, 404, 401, 401]
    assert [event["operator"] for event in gateway.audit("operator_removed")] == ["viewer"]


async def test_a_rejected_policy_grants_an_operator_nothing(staffed):
    gateway = await staffed()
    changes = {
        "viewer": {"role": "admin"},
        "team-viewer": {"tenants": ["search-*", "payroll"]},
        "manager": {"role": "x"},
    }
    write_policy(gateway.settings.policy, merged(gateway.policy, {"operators": changes}))
    assert (await eventually(lambda: gateway.audit("policy_rejected")))[0]["withdrawn"] == ["operator manager removed"]
    asked = [("PUT", "viewer"), ("GET", "team-viewer"), ("GET", "manager"), ("GET", "platform")]
    replies = [await gateway.admin(method, "/tenants/payroll", key_of(who)) for method, who in asked]
    assert [reply.status_code for reply in replies] == [403, 404, 401, 200]


async def test_a_section_that_is_not_yaml_locks_nobody_out_but_still_revokes_a_key(staffed):
    gateway = await staffed()
    path = gateway.settings.policy
    path.write_text(path.read_text().replace(digest_of(key_of("viewer")), "[unclosed"))
    await eventually(lambda: gateway.audit("policy_rejected"))
    replies = [await gateway.admin("GET", "/tenants", key_of(who)) for who in ("viewer", "platform")]
    assert [reply.status_code for reply in replies] == [401, 200]


async def test_audit_events_name_the_operator(staffed, visit):
    gateway, lead = await staffed(), key_of("team-manager")
    key_id = (await gateway.admin("POST", "/tenants/search-web/keys", lead)).json()["id"]
    await gateway.admin("DELETE", f"/keys/{key_id}", lead)
    await act(await visit(gateway, lead), action="erase", id="search-web", what="tenant", confirmed=1)
    await gateway.admin("PATCH", "/tenants/payroll", key_of("platform"), json={"disabled": True})
    for key in (key_of("viewer"), "wrong"):
        await gateway.admin("DELETE", "/tenants/payroll", key)
    await eventually(lambda: [event for event in gateway.audit("admin") if event["status"] == 401])
    named = [gateway.audit(event)[-1]["by"] for event in ("key_issued", "key_revoked", "erase", "tenant_changed")]
    assert named == ["team-manager"] * 3 + ["platform"]
    assert [(event["by"], event["status"]) for event in gateway.audit("admin")[-2:]] == [("viewer", 403), (None, 401)]
    assert (await gateway.post(headers=bearer(key_of("platform")))).status_code == 401


async def test_a_key_made_by_the_command_works_in_the_commands(start, stack):
    gateway = await start()
    url = await stack.enter_async_context(listening(gateway.app.admin, ANY_PORT, grace_seconds=1))
    made = await kvfence("operator", "key", "lead", "--role", "viewer", "--tenant", "b", policy=gateway.settings.policy)
    await eventually(lambda: gateway.audit("operator_changed"))
    shown = (await kvfence("status", "--url", url, admin_key=made.stdout.strip())).stdout
    assert (re.findall(r"(?m)^ +([ab]) ", shown), "Upstream" in shown) == (["b"], False)
