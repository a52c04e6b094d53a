"""A platform team's month, on PostgreSQL, Redis and two gateways."""

import csv
import io
import random
from collections import Counter
from fractions import Fraction
from itertools import count

from kvfence.auth.keys import digest_of
from tests.registry.test_restore import backup_of
from tests.support.admin import bearer, rows_once
from tests.support.gateway import CHAT, HIT, MISS, chat, eventually, key_of
from tests.support.upstream import completion

PRICES = {
    "3.10": {"prompt": "0.1", "cached": "0.013", "completion": "0.7"},
    "large": {"prompt": "2.999999", "cached": "0.3", "completion": "15"},
}
OPERATORS = {
    "platform": {"role": "admin"},
    "finance": {"role": "viewer"},
    "search-leads": {"role": "manager", "tenants": ["search-*"]},
}
PLATFORM, FINANCE, LEAD = map(key_of, OPERATORS)
TEAMS, LEAVER = ("search-web", "search-ads", "payroll"), "jürgen.müller"


class MeteredEngine:
    """It makes up each answer's counts, and keeps its own bill by the team that the prompt names."""

    def __init__(self, upstream):
        self.bill, self._draws = Counter(), random.Random(0)
        upstream.pages[CHAT] = lambda received: self._answer(received.body)

    def _answer(self, body):
        counts = {kind: self._draws.randint(1, 200) for kind in ("prompt", "cached", "completion")}
        cost = sum(tokens * Fraction(PRICES[body["model"]][kind]) for kind, tokens in counts.items()) / 10**6
        self.bill[body["messages"][0]["content"].split()[0], body["model"]] += cost
        usage = {"prompt_tokens": counts["prompt"] + counts["cached"], "completion_tokens": counts["completion"]}
        return completion(usage=usage | {"prompt_tokens_details": {"cached_tokens": counts["cached"]}})


class Company:
    """Its calls go to each gateway in turn."""

    def __init__(self, gateways):
        self.gateways, self.served, self._turns = gateways, 0, count()

    async def admin(self, operator, method, path, **options):
        return await self.gateways[next(self._turns) % 2].admin(method, path, operator, **options)

    async def issue(self, operator, team, **rights):
        """Returns the key's id, and a caller that both gateways know."""

        async def issued():
            reply = await self.admin(operator, "POST", f"/tenants/{team}/keys", json=rights)
            return reply.status_code != 404 and reply.raise_for_status().json()

        key = await eventually(issued)
        await self.all_answer(key["key"], 200)
        return key["id"], (team, key["key"])

    async def all_answer(self, key, status):
        async def statuses():
            return {(await one.request("GET", "/v1/models", headers=bearer(key))).status_code for one in self.gateways}

        async def agree():
            return await statuses() == {status}

        await eventually(agree)

    async def ask(self, caller, text, model="3.10"):
        (team, key), gateway = caller, self.gateways[next(self._turns) % 2]
        reply = await gateway.post(chat(f"{team} {text}", model=model, max_tokens=200), headers=bearer(key))
        self.served += reply.is_success
        return reply.headers["cache-status"] if reply.is_success else reply.json()["error"]["code"]

    async def bill(self):
        await rows_once(self.gateways[0], self.served)
        reply = await self.admin(FINANCE, "GET", "/usage", params={"group_by": "tenant,model", "format": "csv"})
        return {(row["tenant"], row["model"]): Fraction(row["cost"]) for row in csv.DictReader(io.StringIO(reply.text))}


async def test_a_platform_teams_month(launch, postgres, redis_url, upstream):
    engine, database_url = MeteredEngine(upstream), postgres.new_database()
    operators = {name: {**rights, "keys": [digest_of(key_of(name))]} for name, rights in OPERATORS.items()}
    policy = {"prices": PRICES, "operators": operators}
    company = Company([await launch(policy, database_url=database_url, redis_url=redis_url) for _ in range(2)])

    for team in TEAMS:
        assert (await company.admin(PLATFORM, "PUT", f"/tenants/{team}", json={})).status_code == 201
    people = [(await company.issue(PLATFORM, team, name="laptop", user=f"lead-of-{team}"))[1] for team in TEAMS]
    leavers_id, leaver = await company.issue(PLATFORM, "search-web", name="codex", user=LEAVER)
    for caller in (*people, leaver):
        asked = [await company.ask(caller, "Hello", model) for model in PRICES for _ in range(2)]
        assert asked == [MISS, HIT] * 2

    # A lead gives CI a budget of its own, and sees no other team.
    _, ci = await company.issue(LEAD, "search-web", name="ci", role="member", limit_policy={"cost_per_month": "0.02"})
    assert (await company.admin(LEAD, "POST", "/tenants/payroll/keys")).status_code == 404
    before = engine.bill["search-web", "large"]
    builds = [await company.ask(ci, f"Build {number}", "large") for number in range(25)]
    assert (builds[0], builds[-1], await company.ask(people[0], "Go on")) == (MISS, "insufficient_quota", MISS)
    assert Fraction("0.015") < engine.bill["search-web", "large"] - before <= Fraction("0.02")

    assert await company.bill() == engine.bill
    assert (await company.admin(FINANCE, "DELETE", "/tenants/payroll/cache")).status_code == 403
    for path in ("/tenants", "/usage", "/problems"):
        seen = (await company.admin(LEAD, "GET", path)).raise_for_status().text
        assert ("payroll" in seen, path == "/problems" or "search-ads" in seen) == (False, True)

    # A leaver's answers and name go, and what they spent is still billed.
    await company.admin(LEAD, "DELETE", f"/tenants/search-web/keys/{leavers_id}")
    await company.all_answer(leaver[1], 401)
    receipt = (await company.admin(LEAD, "DELETE", "/tenants/search-web/cache", params={"user": LEAVER})).json()
    users = {row["user"] for row in await rows_once(company.gateways[1], company.served, group_by="user")}
    assert (receipt["entries"], receipt["user_tag"] in users, LEAVER in str(backup_of(database_url))) == (2, 1, 0)
    assert (await company.ask(people[0], "Hello"), await company.bill()) == (HIT, engine.bill)
    erases = await eventually(lambda: [one for gateway in company.gateways for one in gateway.audit("erase")])
    assert [one["by"] for one in erases] == ["search-leads"]
