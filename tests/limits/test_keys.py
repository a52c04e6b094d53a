"""Keys with rights of their own, prices, and budgets, through a whole gateway."""

import asyncio
from decimal import Decimal

import pytest
import yaml

from kvfence.admin import budgets
from kvfence.apis.base import Usage
from kvfence.auth.keys import digest_of
from kvfence.errors import ConfigError
from kvfence.policy.loader import load_policy
from kvfence.policy.models import Policy
from tests.support.admin import bearer, kvfence, sign_up, usage_of
from tests.support.gateway import ADMIN_KEY, HIT, MISS, base_policy, chat, eventually, key_of, write_policy
from tests.support.upstream import held_answer

PRICES = {"m": {"prompt": "0.000007", "completion": 1000}}


def keyed(**keys):
    """Gives tenant `a` these keys beside its own. `tenant=NAME` then sends one."""
    more = [{"digest": digest_of(key_of(name)), "name": name, **rights} for name, rights in keys.items()]
    return {"a": {"keys": [digest_of(key_of("a")), *more]}}


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.fixture(params=["memory", "redis"])
def stored(request, redis_url):
    return {"redis_url": redis_url} if request.param == "redis" else {}


@pytest.fixture
def database(tmp_path):
    return {"database_url": f"sqlite:///{tmp_path}/kvfence.db", "admin_key": ADMIN_KEY}


@pytest.fixture
def _no_timed_looks(monkeypatch):
    """A look returns at once if another has taken the changes, and that one may not have finished."""
    monkeypatch.setattr(budgets, "LOOK_SECONDS", 600)


@pytest.fixture
def launch(start, upstream):
    async def launch(settings=None, **policy):
        return await start(base_policy(upstream.url) | policy, **settings or {})

    return launch


async def test_a_key_narrows_its_tenants_models_and_never_widens_them(launch):
    tenants = keyed(ci={"models": ["other"]}, wide={"models": "*"})
    tenants["a"]["models"] = ["m"]
    gateway = await launch(tenants=tenants)
    assert await gateway.status_of() == MISS
    for key, model in (("ci", "m"), ("ci", "other"), ("wide", "other")):
        assert error_of(await gateway.post(chat(model=model), key)) == (403, "model_not_allowed")
    assert await gateway.status_of(tenant="wide") == HIT
    assert (await gateway.request("GET", "/v1/models", "ci")).json()["data"] == []
    assert (await gateway.request("GET", "/v1/models/m", "ci")).status_code == 403


async def test_a_request_counts_against_its_key_and_its_tenant(launch, stored):
    keys = keyed(ci={"limit_policy": {"requests_per_minute": 2}}, wide={"limit_policy": {"requests_per_minute": 99}})
    gateway = await launch(stored, tenants=keys, limit_policy={"a": {"requests_per_minute": 4}})
    replies = [await gateway.post(tenant=key) for key in ("ci", "ci", "ci", "ci", "a", "wide", "wide")]
    assert [reply.status_code for reply in replies] == [200, 200, 429, 429, 200, 200, 429]
    assert [reply.headers["x-ratelimit-limit-requests"] for reply in replies] == list("2222444")
    assert "This key's limit is 2" in replies[2].text
    assert "This tenant's limit is 4" in replies[6].text


async def test_a_keys_user_has_a_cache_and_usage_of_their_own_and_erases_no_more(launch, database):
    keys = keyed(ann={"user": "ann"}, phone={"user": "ann"}, bob={"user": "bob"}, ci={"role": "member"})
    gateway = await launch(database, tenants=keys)
    seen = [await gateway.status_of(chat(user="ann"), key) for key in ("ann", "phone", "bob", "ci", "a")]
    assert seen == [MISS, HIT, MISS, MISS, HIT]

    async def names(key):
        return {row["key_name"] for row in (await gateway.request("GET", "/v1/usage", key)).json()["data"]}

    async def is_saved():
        return len(await names("a")) == 5

    await eventually(is_saved)
    assert [await names(key) for key in ("ann", "bob", "ci")] == [{"ann", "phone"}, {"bob"}, {"ci"}]
    for key, query in (("bob", ""), ("bob", "?user=ann"), ("bob", "?request_id=req_" + "0" * 24), ("ci", "?user=ci")):
        assert error_of(await gateway.request("DELETE", "/v1/cache" + query, key)) == (403, "member_key")
    assert error_of(await gateway.request("GET", "/v1/cache", "ci")) == (403, "member_key")
    assert await gateway.status_of(tenant="ann") == HIT
    assert (await gateway.request("DELETE", "/v1/cache?user=ann", "phone")).status_code == 200
    assert await gateway.status_of(tenant="ann") == MISS


async def test_a_keys_budget_stops_its_misses_and_shows_while_its_team_goes_on(launch, stored, database):
    keys = keyed(ci={"limit_policy": {"cost_per_month": "0.05"}})
    leads = {name: {"role": "viewer", "tenants": name, "keys": digest_of(key_of(f"lead-{name}"))} for name in "ab"}
    gateway = await launch(stored | database, tenants=keys, prices=PRICES, operators=leads)
    cost, turn = Decimal(0), 0
    while (reply := await gateway.post(chat(f"Turn {turn}", max_tokens=9), "ci")).status_code == 200:
        usage, turn = reply.json()["usage"], turn + 1
        cost += (usage["prompt_tokens"] * Decimal("0.000007") + usage["completion_tokens"] * 1000) / 10**6
    assert error_of(reply) == (429, "insufficient_quota")
    assert Decimal("0.04") < cost <= Decimal("0.05")
    assert f"This key has {(Decimal('0.05') - cost).normalize()} left of its budget of 0.05" in reply.text
    assert await gateway.status_of(chat("Turn 0", max_tokens=9), "ci") == HIT

    async def is_billed():
        return [Decimal(str(row["cost"])) for row in await usage_of(gateway, group_by="tenant")] == [cost]

    await eventually(is_billed)
    assert await gateway.status_of(chat("The team's")) == MISS
    await gateway.app._budgets.look()
    [problem] = (await gateway.admin("GET", "/problems")).json()["problems"]
    assert f"({cost.normalize()} of 0.05), and its last miss did not fit" in problem["what"]
    for name, seen in (("a", [problem]), ("b", [])):
        assert (await gateway.admin("GET", "/problems", key_of(f"lead-{name}"))).json()["problems"] == seen
    series = f'kvfence_budget_spent{{budget="cost_per_month",key_id="{digest_of(key_of("ci"))[7:19]}",tenant="a"}} 1'
    assert series in (await gateway.admin("GET", "/metrics")).text

    await gateway.reload(tenants=keyed(ci={"limit_policy": {"cost_per_month": 5}}))
    await gateway.app._budgets.look()
    assert (await gateway.admin("GET", "/problems")).json()["problems"] == []


@pytest.mark.usefixtures("_no_timed_looks")
async def test_each_stage_of_a_budget_is_sent_once_by_all_gateways(launch, redis_url, monkeypatch):
    policy = {"limit_policy": {"a": {"tokens_per_month": 100}}, "alerts": {"webhook_url": "http://127.0.0.1:9/"}}
    sent = []
    monkeypatch.setattr("kvfence.telemetry.alerts.Alerts.add", lambda _, kind, *rest: sent.append(kind))
    settings = {"redis_url": redis_url, "secret": "the-secret-that-these-two-gateways-share"}
    gateways = [await launch(settings, **policy) for _ in range(2)]
    for turn in range(50):
        reply = await gateways[turn % 2].post(chat(f"{turn}", max_tokens=1))
        await gateways[turn % 2].app._budgets.look()
    assert error_of(reply) == (429, "insufficient_quota")
    assert sent == ["budget_low", "budget_spent"]


@pytest.mark.usefixtures("_no_timed_looks")
async def test_an_outsize_request_shows_as_a_problem_and_uses_up_no_notice(launch, stored, monkeypatch):
    policy = {"limit_policy": {"a": {"tokens_per_month": 100}}, "alerts": {"webhook_url": "http://127.0.0.1:9/"}}
    sent = []
    monkeypatch.setattr("kvfence.telemetry.alerts.Alerts.add", lambda _, kind, *rest: sent.append(kind))
    gateway = await launch(stored | {"admin_key": ADMIN_KEY}, **policy)

    async def ask(question, max_tokens):
        reply = await gateway.post(chat(question, max_tokens=max_tokens))
        await gateway.app._budgets.look()
        return reply.status_code

    assert (await ask("Outsize", 500), sent) == (429, [])
    [problem] = (await gateway.admin("GET", "/problems")).json()["problems"]
    assert "its last miss did not fit" in problem["what"]
    turn = 0
    while await ask(f"{turn}", 1) == 200:
        turn += 1
        assert await ask("Outsize", 500) == 429
    # The outsize request is announced from 80% on, and the last token all the same.
    assert sent == ["budget_low", "budget_spent", "budget_spent"]


@pytest.mark.parametrize("team", [{"cost_per_month": "0.1"}, {"tokens_per_month": 9000}])
@pytest.mark.parametrize("own", [{"cost_per_month": "0.015"}, {"tokens_per_month": 1000}])
async def test_a_key_with_a_small_budget_cannot_hold_its_teams(launch, upstream, own, team):
    prices = {"m": {"prompt": "0.10", "completion": 15}}
    gateway = await launch(prices=prices, limit_policy={"a": team}, tenants=keyed(ci={"limit_policy": own}))
    reply = await gateway.post(chat("Many", n=16, temperature=1), "ci")
    assert error_of(reply) == (429, "insufficient_quota")
    assert "This key has" in reply.text
    upstream.will(held := held_answer())
    running = asyncio.create_task(gateway.post(chat("One"), "ci"))
    await eventually(held.reached.is_set)
    assert error_of(await gateway.post(chat("Two"), "ci")) == (429, "rate_limit_exceeded")
    assert await gateway.status_of(chat("The team's")) == MISS
    held.release.set()
    assert (await running).status_code == 200


async def test_a_price_that_is_removed_under_a_budget_of_the_database_shows_and_spares_hits(launch, database):
    gateway = await launch(database, prices=PRICES)
    headers = await sign_up(gateway, "acme", models=["m"], limit_policy={"cost_per_month": 5})
    assert await gateway.status_of(headers=headers) == MISS
    gateway.policy["prices"] = {"renamed": PRICES["m"]}
    await gateway.reload()
    assert await gateway.status_of(headers=headers) == HIT
    assert error_of(await gateway.post(chat("New"), headers=headers)) == (403, "model_not_priced")
    await gateway.app._budgets.look()
    [problem] = (await gateway.admin("GET", "/problems")).json()["problems"]
    assert ("acme" in problem["what"], "the model m, which has no price" in str(problem)) == (True, True)


LEAD = {"lead": {"role": "manager", "tenants": "acme", "keys": digest_of(key_of("lead"))}}


async def test_a_confined_operator_reads_no_models_name_that_they_did_not_send(launch, database, upstream):
    upstreams = {"main": {"url": upstream.url, "canary": False, "models": ["m", "layoffs"]}}
    gateway = await launch(database, prices=PRICES, upstreams=upstreams, operators=LEAD)
    await sign_up(gateway, "acme")
    for key, models, is_named in (
        (ADMIN_KEY, "*", True),
        (key_of("lead"), "*", False),
        (key_of("lead"), "layoffs", True),
    ):
        reply = await gateway.admin("POST", "/tenants/acme/keys", key, json={"models": [models], **BUDGET})
        assert "has no price" in reply.text
        assert ("layoffs" in reply.text) == is_named


async def test_an_idempotency_key_gives_a_key_again_only_to_its_operator(launch, database):
    other = {"other": LEAD["lead"] | {"keys": digest_of(key_of("other"))}}
    gateway = await launch(database, operators=LEAD | other)
    await sign_up(gateway, "acme")
    order = {"headers": {"idempotency-key": "order-1042"}, "json": {"user": "bo"}}
    senders = [ADMIN_KEY, key_of("lead"), key_of("other")] * 2
    keys = [(await gateway.admin("POST", "/tenants/acme/keys", key, **order)).json()["key"] for key in senders]
    assert keys[:3] == keys[3:]
    assert len(set(keys)) == 3


async def test_a_new_budget_counts_what_the_ledger_has_of_the_keys_month(launch, database):
    gateway = await launch(database, prices=PRICES)
    headers = await sign_up(gateway, "acme")
    assert await gateway.status_of(headers=headers) == MISS
    [key] = (await gateway.admin("GET", "/tenants/acme/keys")).json()["keys"]
    [row] = await eventually(lambda: usage_of(gateway))
    budget = {"limit_policy": {"cost_per_month": round(float(row["cost"]), 6)}}
    assert (await gateway.admin("PATCH", f"/tenants/acme/keys/{key['id']}", json=budget)).status_code == 200

    async def problems():
        return (await gateway.admin("GET", "/problems")).json()["problems"]

    assert f"key {key['id']} of acme has used 100%" in (await eventually(problems))[0]["what"]
    assert error_of(await gateway.post(chat("More"), headers=headers)) == (429, "insufficient_quota")


async def test_a_key_is_changed_through_the_api(launch, database):
    gateway = await launch(database, prices=PRICES)
    await sign_up(gateway, "acme")
    body = {"name": "ci", "models": ["other"], "user": "ann", "limit_policy": {"max_concurrency": 2}}
    issued = (await gateway.admin("POST", "/tenants/acme/keys", json=body)).json()
    path, headers = f"/tenants/acme/keys/{issued['id']}", bearer(issued.pop("key"))
    assert issued == {"id": issued["id"], "expires": None, "role": "member", **body}
    assert (await gateway.post(headers=headers)).status_code == 403
    for wrong in (
        {"role": "boss"},
        {"limit_policy": {"weight": 9}},
        {"limit_policy": {"cost_per_month": 1}},
        {"digest": digest_of("mine")},
        {"expires": "2001-01-01"},
    ):
        assert (await gateway.admin("PATCH", path, json=wrong)).status_code == 400
    changes = {"models": None, "user": None, "limit_policy": {"cost_per_month": 0.1}}
    changed = (await gateway.admin("PATCH", path, json=changes)).json()
    limits = {"max_concurrency": 2, "cost_per_month": "0.1"}
    assert changed == issued | {"models": None, "user": None, "limit_policy": limits}
    assert await gateway.status_of(headers=headers) == MISS
    assert error_of(await gateway.post(chat(model="other"), headers=headers)) == (403, "model_not_priced")
    await gateway.admin("DELETE", path)
    assert error_of(await gateway.admin("PATCH", path, json={})) == (404, "key_not_found")
    assert [event["fields"] for event in gateway.audit("key_changed")] == [
        ["models", "user", "limit_policy.cost_per_month"]
    ]


async def test_a_request_costs_the_price_in_force_when_it_ends(launch, database, monkeypatch):
    gateway = await launch(database, prices={"m": {"prompt": 1}})
    call = gateway.app._pool.call

    async def reprice_first(*arguments):
        await gateway.reload(prices={"m": {"prompt": 3}})
        return await call(*arguments)

    monkeypatch.setattr(gateway.app._pool, "call", reprice_first)
    tokens = (await gateway.post()).json()["usage"]["total_tokens"]
    [row] = await eventually(lambda: usage_of(gateway))
    assert Decimal(str(row["cost"])) == Decimal(3 * tokens) / 10**6


async def test_requests_at_once_cannot_spend_the_same_money(launch, stored):
    gateway = await launch(stored, prices=PRICES, limit_policy={"a": {"cost_per_month": "0.05"}})
    replies = await asyncio.gather(*(gateway.post(chat(f"{turn}", max_tokens=9)) for turn in range(40)))
    assert {reply.status_code for reply in replies} == {200, 429}
    assert sum(reply.json()["usage"]["completion_tokens"] for reply in replies if reply.is_success) <= 50


def test_the_most_specific_price_holds_and_cached_tokens_are_a_part_of_the_prompt():
    prices = {"*": {"prompt": 9}, "Q/*": {"prompt": 2}, "Q/8B": {"prompt": 0.1, "cached": 0.01, "completion": "0.40"}}
    policy = Policy.model_validate({"prices": prices})
    assert policy.price_of("alias", "Q/8B").cost_of(Usage(1000, 10, 900)) == 23 * 10**6
    assert (policy.price_of("Q/1B"), policy.price_of("x")) == ((2 * 10**6,) * 3, (9 * 10**6,) * 3)


BUDGET = {"limit_policy": {"cost_per_month": 5}}


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"limit_policy": {"default": {"cost_per_month": 5}}}, "limit_policy.default.cost_per_month needs prices"),
        ({"prices": PRICES, "plans": {"pro": {"models": ["big"], **BUDGET}}}, "plans.pro.*the model big"),
        ({"prices": PRICES, "tenants": keyed(ci={"models": "big", **BUDGET})}, r"keys\[1\].*the model big"),
        ({"prices": {"m": {"prompt": "0.0000001"}}}, "prices.m.prompt must be an amount"),
        ({"prices": {"m": {"prompt": "0,10"}}}, "prices.m.prompt must be an amount"),
        ({"prices": PRICES, "limit_policy": {"a": {"cost_per_month": 0}}}, "greater than 0"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_a_mistake(tmp_path, sections, complaint):
    write_policy(tmp_path / "policy.yaml", base_policy("http://127.0.0.1:9") | sections)
    with pytest.raises(ConfigError, match=complaint):
        load_policy(tmp_path / "policy.yaml")


async def test_the_command_writes_a_keys_rights_into_the_files(tmp_path):
    write_policy(path := tmp_path / "policy.yaml", base_policy("http://127.0.0.1:9") | {"prices": PRICES})
    flags = "--user", "Müller", "--model", "m", "--model", "m*", "limit_policy.cost_per_month=2.50"
    made = await kvfence("key", "new", "a", *flags, policy=path, secret="s" * 64)
    assert made.returncode == 0, made.stderr
    rights = {"models": ["m", "m*"], "user": "Müller", "limit_policy": {"cost_per_month": "2.50"}}
    key = yaml.load(path.read_text(), yaml.BaseLoader)["tenants"]["a"]["keys"][1]
    assert key == {"digest": digest_of(made.stdout.strip()), **rights}
